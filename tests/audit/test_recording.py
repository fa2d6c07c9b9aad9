"""Recording, resuming and sending requests again, also after a server dies."""

import json
import re
import shlex
import threading
from dataclasses import MISSING, fields, replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import losscheck
from losscheck import Generation, Request, Settings, UsageError, audit
from losscheck.cli.main import app
from losscheck.grammars import Choice, Pattern
from losscheck.subjects.recording import Recorded
from losscheck.subjects.server import ServerOptions
from losscheck.subjects.source import Capabilities
from losscheck.subjects.waves import Wave, load_waves, save_waves
from losscheck.transcript import read_transcript
from tests.audit.test_servers import labels, said
from tests.subjects.stand_in import StandIn, serving, skip_pauses
from tests.subjects.toy_language import pair

PLAIN = Request([3, 4], Settings(), 4, seed=1)
FULL = Request(
    [3, 4],
    Settings(
        logit_bias={5: -float("inf"), 6: 0.5},
        repetition_penalty=1.1,
        presence_penalty=0.2,
        frequency_penalty=0.3,
        min_new_tokens=2,
        temperature=0,
        top_k=3,
        top_p=0.5,
        min_p=0.1,
        eos_token_ids=[1],
        stop_sequences=[[7, 8]],
        order="llama.cpp",
        penalty_window=8,
        grammar=Pattern(["ab", "c"], [1]),
    ),
    9,
    prompt="a é\n",
    seed=0,
    top_logprobs=0,
    prompt_logprobs=True,
    stop=("x",),
    omit=("top_k",),
    stream=True,
    n=3,
    cache=True,
    delay=0.5,
    cancel=True,
    arrival=2,
)


@pytest.fixture(autouse=True)
def in_a_folder(monkeypatch, tmp_path):
    skip_pauses(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def run(source, **keywords):
    return audit(source, **{"model": pair(), "dtype": "float32", "stress": False} | keywords)


class Counter:
    """Its outputs count up, so that none is ever given twice."""

    name, capabilities, options = "counter", Capabilities(served=True), ServerOptions()

    def __init__(self, start=0):
        self.next = start

    def generate(self, requests, *, concurrency=None):
        for request in requests:
            for _ in range(request.n):
                self.next += 1
                yield Generation(prompt_token_ids=request.prompt_token_ids, token_ids=[self.next])


def record(requests, start=0, **keywords):
    with Recorded(Counter(start), "run.jsonl", **keywords) as recorded:
        return [line.token_ids[0] for line in recorded.generate(requests)]


def test_every_field_of_a_request_survives_the_file():
    for value in (FULL, FULL.settings):
        usual = {each.name: each.default for each in fields(value) if each.default is not MISSING}
        assert [name for name in usual if getattr(value, name) == usual[name]] == []
    chosen = replace(PLAIN, settings=Settings(grammar=Choice(["ab", "c"], [1])))
    text = replace(PLAIN, prompt_token_ids=None, prompt="a")
    waves = [Wave([FULL, PLAIN], 2), Wave([chosen], 2), Wave([text])]
    save_waves("waves.jsonl", *waves)
    assert load_waves("waves.jsonl") == waves


def test_a_recording_holds_its_requests_and_their_overlap():
    with Recorded(Counter(), "run.jsonl") as recorded:
        list(recorded.generate([FULL, PLAIN]))
        list(recorded.generate([PLAIN], concurrency=7))
    assert load_waves("run.jsonl") == [Wave([FULL, PLAIN], 4), Wave([PLAIN], 7)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"prompt": "a", "text": "b"}, "line 1: field settings.temperature is missing"),
        ({"text": "b", "settings": {"temperature": 1, "max_new_tokens": 2}}, "no prompt"),
        ({"prompt": "a", "text": "b", "sent": {"request": {"later": 1}}}, "line 1: field request"),
        ({"text": "b", "settings": {"temperature": 1, "max_new_tokens": 2, "xtc": 1}}, "xtc"),
        (None, "holds no"),
    ],
)
def test_a_file_that_does_not_tell_its_requests_is_refused(line, cause):
    Path("bad.jsonl").write_text(json.dumps(line) if line else "")
    with pytest.raises(UsageError, match=cause):
        load_waves("bad.jsonl")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [(3, [1, 2, 3, 11, 12, 13]), (5, [1, 2, 3, 11, 12, 13]), (6, [1, 2, 3, 4, 5, 6])],
)
def test_a_request_with_several_outputs_resumes_whole(lines, expected):
    requests = [replace(PLAIN, n=3), replace(PLAIN, n=3, seed=2)]
    assert record(requests) == [1, 2, 3, 4, 5, 6]
    path = Path("run.jsonl")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:lines]))
    assert record(requests, 10, resume=True) == expected
    assert [line.token_ids[0] for line in read_transcript(path)] == expected


@pytest.mark.parametrize(("cut", "expected"), [(1, [1, 2, 11]), (9, [1, 11, 12])])
def test_a_refused_resume_changes_nothing_and_a_whole_last_line_is_kept(cut, expected):
    record([PLAIN] * 2)
    path = Path("run.jsonl")
    path.write_bytes(before := path.read_bytes()[:-cut])
    with pytest.raises(UsageError, match="another source"):
        record([FULL], resume=True)
    assert path.read_bytes() == before
    assert record([PLAIN] * 3, 10, resume=True) == expected
    assert [line.token_ids[0] for line in read_transcript(path)] == expected


@pytest.mark.parametrize("resume", [False, True])
def test_two_audits_cannot_share_a_recording(resume):
    with Recorded(Counter(), "run.jsonl"), pytest.raises(UsageError, match="another run"):
        run("plain", record="run.jsonl", resume=resume)
    assert not Path("run.jsonl").exists()


def test_a_resumed_audit_says_which_tokens_are_old():
    keywords = {"record": "run.jsonl", "resume": True, "max_new_tokens": 4}
    assert " old" not in said(run("plain", max_tokens=8, **keywords))
    assert "generations are old" in said(run("plain", max_tokens=16, **keywords))
    assert "The tokens are old: all" in said(run("plain", max_tokens=16, **keywords))


def test_a_finished_audit_of_a_server_resumes_with_a_larger_budget():
    keywords = {"record": "run.jsonl", "resume": True, "max_new_tokens": 4, "stress": False}
    with serving(StandIn()) as url:
        run(url, max_tokens=24, **keywords)
        before = Path("run.jsonl").read_text()
        assert len(load_waves("run.jsonl")) > 1
        assert "generations are old" in said(run(url, max_tokens=48, **keywords))
        after = Path("run.jsonl").read_text()
        assert "The tokens are old: all" in said(run(url, max_tokens=48, **keywords))
    assert after.startswith(before) and Path("run.jsonl").read_text() == after != before
    assert len(set(after.splitlines())) == len(after.splitlines())


def overlapping(stand_in, width):
    """Hold each long request until `width` have come. Returns how many were open at each."""
    barrier, post, counts, held = threading.Barrier(width), stand_in.post, [], set()

    def counting(path, body):
        if body.get("max_tokens", 0) > 1:
            held.add(body["seed"])
            counts.append(len(held))
            barrier.wait(30)
        try:
            return post(path, body)
        finally:
            held.discard(body.get("seed"))

    stand_in.post = counting
    return counts


@pytest.mark.parametrize(("limit", "width"), [(None, 6), (9, 6), (2, 2)])
def test_resending_keeps_the_overlap_within_the_users_limit(limit, width):
    save_waves("waves.jsonl", Wave([replace(PLAIN, seed=seed) for seed in range(12)], 6))
    counts = overlapping(stand_in := StandIn(), width)
    with serving(stand_in) as url:
        report = run(url, resend="waves.jsonl", concurrency=limit)
    assert (len(counts), max(counts), report.verdict) == (12, width, "inconclusive")
    assert ("--concurrency allows 2" in said(report)) == (limit == 2)


def test_the_answers_to_resent_requests_are_judged():
    with serving(StandIn()) as url:
        run(url, record="first.jsonl", max_tokens=100, max_new_tokens=8)
        honest = run(url, resend="first.jsonl", record="second.jsonl")
    with serving(StandIn(ignores=("temperature",))) as url:
        faulty = run(url, resend="first.jsonl")
    assert load_waves("second.jsonl") == load_waves("first.jsonl")
    assert not labels(honest, "fail") | labels(honest, "error")
    assert "greedy" in labels(faulty, "fail")


def test_a_resent_request_that_fails_is_an_error():
    save_waves("waves.jsonl", Wave([replace(PLAIN, seed=seed) for seed in range(30)]))
    stand_in = StandIn()
    post = stand_in.post
    stand_in.post = lambda path, body: (500, {}) if body.get("seed") == 7 else post(path, body)
    with serving(stand_in) as url:
        report = run(url, resend="waves.jsonl")
    assert (report.verdict, "29 of the 30" in said(report)) == ("error", True)


def dying(stand_in, deadly):
    """From the first request that is `deadly`, it drops every connection."""
    post, killers = stand_in.post, []

    def answer(path, body):
        if killers or deadly(body):
            killers.append(body)
            raise ConnectionError
        return post(path, body)

    stand_in.post = answer
    return killers


@pytest.mark.parametrize(
    ("command", "deadly"),
    [
        ("audit {} --set top_k=7", lambda body: body.get("max_tokens") == 48),
        ("audit {}", lambda body: body.get("top_k", 0) > 0),
        (
            "diagnose --baseline {0} --candidate {0} --prompt a",
            lambda body: body.get("max_tokens") == 64,
        ),
    ],
    ids=["drawing", "trial", "diagnose"],
)
def test_the_requests_that_a_server_died_on_are_saved_and_kill_it_again(command, deadly):
    for _ in range(2):
        killers = dying(stand_in := StandIn(), deadly)
        with serving(stand_in) as url:
            result = CliRunner().invoke(app, [*shlex.split(command.format(url)), "--json", "-"])
        report = json.loads(result.stdout)
        assert (result.exit_code, report["verdict"]) == (2, "error")
        assert deadly(killers[0])
        messages = "\n".join(finding["message"] for finding in report["findings"])
        command = re.search("resend with: losscheck (.*)", messages)[1].replace(url, "{}")


@pytest.mark.parametrize("speculation", [None, "on"])
def test_a_baseline_that_speculates_is_a_warning(speculation):
    with serving(StandIn(speculation="on")) as url:
        losscheck.audit(url, record="run.jsonl", max_tokens=40, max_new_tokens=8)
    with serving(StandIn(speculation=speculation)) as url:
        report = losscheck.audit("run.jsonl", baseline=url)
    assert ("distribution[baseline]" in labels(report, "warning")) == bool(speculation)
