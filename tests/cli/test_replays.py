"""Each kind of replay line, taken from the printed report and run as it stands.

Lines that resend saved requests are run in tests/serving and tests/audit, beside their faults.
"""

import shlex
import sys
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

import losscheck
from losscheck.cli.main import app
from losscheck.faults.logprobs import rank_at_least, rank_greater
from losscheck.faults.servers import SERVER_FAULTS
from losscheck.probes import write_probe
from tests.diagnose import lab

SOURCE = """
from losscheck import reference

def rank_greater(logprobs, token_ids):
    return (logprobs > logprobs.gather(-1, token_ids[:, None])).sum(-1)

def rank_at_least(logprobs, token_ids):
    return (logprobs >= logprobs.gather(-1, token_ids[:, None])).sum(-1)

def cold(logits, temperature):
    return reference.sample(logits)

def overruns(target, requests):
    return [[0] * (request.max_new_tokens + 1) for request in requests]

def crashes(target, prompt, max_new_tokens):
    return look_up(prompt)

def look_up(ids):
    return ids[999]
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my $code.py").write_text(SOURCE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return lab.save(lab.target(), tmp_path_factory.mktemp("model"))


def said(lead, output):
    return next(line.partition(lead)[2] for line in output.splitlines() if lead in line)


def run_and_replay(*words, code=1, here=()):
    """`here` holds flags that keep both runs in this process."""
    first = CliRunner().invoke(app, [*map(str, words), *here])
    assert first.exit_code == code, first.output
    program, *replay = shlex.split(said("  Replay: ", first.stdout))
    again = CliRunner().invoke(app, [*replay, *here])
    assert (program, again.exit_code) == ("losscheck", code), again.output
    assert first.stdout.splitlines()[1] == again.stdout.splitlines()[1]
    return again.stdout


@pytest.mark.parametrize(
    "flags",
    [
        "cold --only all[temperature] --seed 3 --dtype bfloat16",
        "overruns --settings '' --reserved-ids 1,2 --families window --only length --fail-fast",
        "rank_greater --against 'my $code.py:rank_at_least' --strict",
    ],
    ids=["sampler", "decoder", "ranks"],
)
def test_of_a_function(flags):
    name, *rest = shlex.split(flags)
    run_and_replay("check", f"my $code.py:{name}", *rest, here=["--workers", "0"])


def test_of_a_crash_which_shows_its_own_traceback():
    words = ["check", "my $code.py:crashes", "--fail-fast", "--only", "all[plain]"]
    assert "return ids[999]" in run_and_replay(*words, code=2, here=["--workers", "0"])


@pytest.mark.parametrize("command", [["audit"], ["diagnose", "--candidate"]], ids=" ".join)
def test_a_crash_on_a_real_model_shows_its_traceback_too(command, model):
    lab.write(Path("a.jsonl"), lab.decode(lab.target(), lab.prompts(1), 2))
    flags = ["--resend", "a.jsonl"] if command == ["audit"] else ["--baseline", "a.jsonl"]
    result = CliRunner().invoke(app, [*command, "my $code.py:crashes", "--model", model, *flags])
    assert result.exit_code == 2
    frames = [line.split()[-1] for line in result.output.splitlines() if 'File "' in line]
    assert frames[:2] == ["crashes", "look_up"]


def test_of_a_function_in_no_file():
    second = partial(rank_at_least)
    replay = said("Replay: ", str(losscheck.check_ranks(rank_greater, second)))
    names = {"losscheck": losscheck, "rank_greater": rank_greater, "second": second}
    assert eval(replay, names).verdict == "fail"


def test_a_function_with_no_name_gets_no_line_that_could_not_run():
    report = losscheck.check_sampler(lambda logits: logits.argmax(-1), only="distribution[plain]")
    assert (report.verdict, "eplay" in str(report)) == ("fail", False)


def test_of_a_test_whose_subject_is_in_no_file(pytester):
    pytester.makepyfile(
        test_mine="""
        def test_other(): pass
        def test_greedy(losscheck_check):
            losscheck_check(lambda logits: logits.argmax(-1), only="distribution[plain]")
        """
    )
    program, *replay = shlex.split(said("  Replay: ", pytester.runpytest().stdout.str()))
    again = pytester.runpytest(*replay)
    assert program == "pytest"
    again.assert_outcomes(failed=1)
    again.stdout.fnmatch_lines(["*= losscheck =*", "FAIL *", "  Wrong: Sampled tokens *"])


def test_of_an_audit_and_a_diagnosis_which_name_the_pattern(model):
    rows = lab.prompts(3)
    lab.write(Path("good one.jsonl"), lab.decode(lab.target(), rows, 8))
    bad = lab.decode(lab.target(), rows, 8, lab.straying({4: 3.0}))
    lab.write(Path("bad.jsonl"), [line | {"drafted": 8, "accepted": 6} for line in bad])
    flags = ["--model", model, "--dtype", "float32", "--strict", "--json", "out.json"]
    for command in (
        ["audit", "bad.jsonl", "--set", "top_k=0", "--no-stress"],
        ["diagnose", "--baseline", "good one.jsonl", "--candidate", "bad.jsonl"],
    ):
        output = run_and_replay(*command, *flags)
        assert "all three at token 4" in said("Pattern: ", output)
        assert said("Engine: ", output).startswith("75% ")


def test_of_a_server_which_records_its_engine():
    probe = write_probe("a probe")
    flags = ["--probe", "a probe", "--only", "all[seeds]", "--max-tokens", "4000", "--strict"]
    with SERVER_FAULTS["seed_ignored"].serve(probe) as url:
        output = run_and_replay("check", url, *flags)
    assert said("Engine: ", output).startswith("vllm reference; ")


def test_of_a_server_that_it_starts():
    engine = f"{shlex.quote(sys.executable)} -m losscheck.reference.engine"
    serve = ["--serve", engine + " {target} --port {port} --dtype bfloat16"]
    flags = ["--dtype", "float32", "--only", "logprobs[logprobs]", "--max-tokens", "4000"]
    assert "--serve" in run_and_replay("check", *serve, *flags)
