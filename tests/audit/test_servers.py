"""The light traffic of an audit, on stand-in servers that are honest or wrong in many ways."""

import numpy as np
import pytest
from typer.testing import CliRunner

from losscheck.auditing import audit
from losscheck.cli.main import app
from losscheck.errors import UsageError
from losscheck.transcript import read_transcript
from tests.subjects.stand_in import StandIn, serving, skip_pauses
from tests.subjects.text_servers import Ollama
from tests.subjects.toy_language import draft_pair, pair

CHAT_ONLY = ("/v1/chat/completions",)
SHORT = {"max_tokens": 60}  # for a test of the trial requests alone


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    skip_pauses(monkeypatch)


BUDGET = 8000


def run(stand_in, **options):
    with serving(stand_in) as url:
        return audit(url, **{"model": pair(), "dtype": "float32", "stress": False} | options)


def tokens_in(path):
    return sum(len(line.token_ids) for line in read_transcript(path))


def labels(report, verdict):
    return {finding.label for finding in report.findings if finding.verdict == verdict}


def said(report):
    return " ".join([*report.notes, *report.untested, *(f.message for f in report.findings)])


def resamples_from_p(p, q):
    accepted = np.minimum(p, q)
    return accepted + (1 - accepted.sum()) * p


def hotter(p, q):
    return p**0.5 / (p**0.5).sum()


@pytest.mark.parametrize(
    "stand_in",
    [
        StandIn("vllm", speculation="on"),
        StandIn("sglang", speculation="on"),
        StandIn("llama.cpp", defaults={"temperature": 0.8, "top_k": 4}),
        StandIn("generic", refuses=("ids", "min_p"), hides_eos=True),
    ],
    ids=lambda stand_in: stand_in.dialect,
)
def test_an_honest_server_passes(stand_in):
    report = run(stand_in, strict=True)
    report.assert_passed()
    assert {"distribution", "greedy", "length", "stopping", "seeding"} <= labels(report, "pass")
    assert ("hidden defaults" in said(report)) == bool(stand_in.defaults)


@pytest.mark.parametrize(
    ("stand_in", "label"),
    [
        (StandIn("generic", forced={"top_k": 20}), "distribution"),
        (StandIn(forgets=("temperature",)), "distribution"),
        (StandIn(forgets=("top_k",)), "support"),
        (StandIn(ignores=("temperature",)), "greedy"),
        (StandIn(ignores=("min_p",)), "support[min_p]"),
        (StandIn(ignores=("stop",)), "stopping"),
        (StandIn(forced={"seed": 1}), "seeding[different seeds]"),
        (StandIn(defaults={"seed": 1}), "seeding[no seed]"),
        (StandIn(forced={"max_tokens": 50}), "length"),
        (StandIn(overrun=3), "stopping"),
        (StandIn(report=lambda row, index: row * (index == 0)), "logprobs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_fails_its_own_check(stand_in, label):
    quick = label.startswith(("support[", "greedy", "seeding", "length", "stopping", "logprobs"))
    report = run(stand_in, **{"max_tokens": 200} if quick else {})
    assert any(failed.startswith(label) for failed in labels(report, "fail")), report


def test_what_a_server_ignores_is_reported_and_is_no_bias():
    report = run(StandIn("generic", ignores=("top_k", "min_p", "seed", "stop", "echo")), **SHORT)
    warned = {"support[top_k]", "support[min_p]", "seeding", "stopping[stop]"}
    assert (labels(report, "warning"), labels(report, "fail")) == (warned, set())
    assert "ignores echo" in said(report)


@pytest.mark.parametrize(
    ("stand_in", "settings"),
    [
        (StandIn("llama.cpp"), {"eos_token_ids": [5]}),
        (StandIn(refuses=("logit_bias",)), {"logit_bias": {5: 1}}),
    ],
)
def test_a_setting_of_the_users_that_the_server_cannot_take_is_refused(stand_in, settings):
    with pytest.raises(UsageError, match=f"does not take the setting {next(iter(settings))}"):
        run(stand_in, settings=settings, model=None)


def test_ollama_is_judged_without_its_defaults_and_they_are_named():
    report = run(Ollama(), max_tokens=200, stress=False)
    assert not labels(report, "fail")
    assert "usually temperature 0.8, top_k 40" in said(report)


def test_speculation_that_never_runs_is_inconclusive():
    report = run(StandIn(speculation="idle", drafted=99))
    assert (report.verdict, labels(report, "inconclusive")) == (
        "inconclusive",
        {"distribution[speculation]"},
    )


def test_too_few_tokens_are_inconclusive():
    report = run(StandIn(), **SHORT)
    assert report.verdict == "inconclusive"
    assert "should settle it" in said(report)


@pytest.mark.parametrize(
    "stand_in",
    [
        StandIn("generic", routes=CHAT_ONLY, preamble="be nice "),
        StandIn("generic", refuses=("ids",), adds_bos=True),
        StandIn("vllm", adds_bos=True, preamble="be nice "),
    ],
)
def test_another_template_or_bos_is_named_and_is_no_bias(stand_in):
    report = run(stand_in, max_tokens=250)
    assert not labels(report, "fail"), report
    assert "differs from the reference's" in said(report)


def test_the_draft_names_a_fault_of_speculation():
    report = run(StandIn(distribution=resamples_from_p), draft=draft_pair())
    assert "distribution" in labels(report, "fail")


def test_a_fault_is_still_proved_through_failed_requests():
    def trouble(number, tokens):
        return {3: (500, {}), 7: (429, {})}.get(number % 10)

    report = run(StandIn(distribution=hotter, ignores=("seed",), trouble=trouble))
    assert "distribution" in labels(report, "fail")


def test_a_server_that_breaks_down_is_an_error_and_the_audit_resumes(tmp_path):
    path = tmp_path / "audit.jsonl"
    stand_in = StandIn(trouble=lambda number, tokens: (400, {}) if number > 40 else None)
    options = {"model": pair(), "dtype": "float32", "record": path, "stress": False}
    # Failed requests stay in the recording. With several in flight, the clock decides which fail.
    options["concurrency"] = 1
    with serving(stand_in) as url:
        assert audit(url, **options).verdict == "error"
        kept = list(read_transcript(path))
        stand_in.trouble = lambda number, tokens: None
        with pytest.raises(UsageError, match="exists"):
            audit(url, **options)
        audit(url, resume=True, **options).assert_passed()
    assert kept and list(read_transcript(path))[: len(kept)] == kept
    audit(path, model=pair(), dtype="float32").assert_passed()


@pytest.mark.parametrize(("distribution", "verdict"), [(None, "pass"), (hotter, "fail")])
def test_with_no_model_a_server_is_held_to_its_own_logprobs(distribution, verdict, tmp_path):
    stand_in = StandIn("generic", distribution=distribution)
    report = run(stand_in, model=None, max_tokens=BUDGET, record=tmp_path / "run.jsonl")
    assert report.verdict == verdict
    # When it stops depends on its unseeded draws. One that never stopped would draw the budget.
    assert tokens_in(tmp_path / "run.jsonl") < BUDGET


def test_a_filled_budget_is_drawn_whole(tmp_path):
    options = {"max_tokens": BUDGET, "fill_budget": True, "record": tmp_path / "run.jsonl"}
    run(StandIn("generic"), model=None, **options)
    assert tokens_in(tmp_path / "run.jsonl") >= BUDGET


def test_with_no_model_and_no_logprobs_nothing_passes():
    stand_in = StandIn("generic", ignores=("logprobs",))
    assert run(stand_in, model=None).verdict == "inconclusive"
    assert len(stand_in.requests) < 60


def test_a_baseline_catches_a_fault_that_agrees_with_its_own_logprobs():
    def retold(row, index):
        return 0.5 * row - np.logaddexp.reduce(0.5 * row)

    with serving(StandIn()) as plain:
        report = run(StandIn(distribution=hotter, report=retold), model=None, baseline=plain)
    assert {"distribution", "logprobs[against the baseline]"} <= labels(report, "fail")


def test_a_baseline_that_cannot_echo_is_asked_position_by_position():
    plain = StandIn("llama.cpp")
    with serving(plain) as url:
        report = run(StandIn("llama.cpp"), model=None, baseline=url, max_tokens=100)
    assert not labels(report, "fail")
    assert "Plain against plain" in said(report)
    assert sum("cache_prompt" not in body for _, body in plain.requests) > 50


def test_a_path_that_only_runs_without_logprobs_is_judged_or_the_audit_is_inconclusive():
    def hidden(dialect):
        return StandIn(dialect, distribution=lambda p, q: q, plain_for_logprobs=True)

    assert "distribution" in labels(run(hidden("vllm"), settings={"temperature": 1}), "fail")
    # Without ids, or without a model, those tokens cannot be judged.
    for report in (run(hidden("generic"), **SHORT), run(hidden("vllm"), model=None, **SHORT)):
        assert "distribution[without logprobs]" in labels(report, "inconclusive")
    assert "same with logprobs and without" in said(run(StandIn("generic"), **SHORT))


def test_diagnose_asks_a_server_without_logprobs_too():
    hidden = StandIn(distribution=lambda p, q: q, plain_for_logprobs=True)
    with serving(StandIn()) as plain, serving(hidden) as url:
        flags = ["--baseline", plain, "--dtype", "float32", "--prompt", "a b", "--candidate"]
        honest, faulty = (CliRunner().invoke(app, ["diagnose", *flags, u]) for u in (plain, url))
    assert (honest.exit_code, faulty.exit_code) == (0, 1)
    assert "when logprobs are not asked for" in " ".join(faulty.stdout.split())
