"""The serving scenarios in an audit: what load it sends, and what that finds."""

import shlex

import pytest
from typer.testing import CliRunner

from losscheck import audit
from losscheck.cli.main import app
from losscheck.faults.servers import SERVER_FAULTS
from losscheck.reference.engine import Parts, serve
from losscheck.reference.engine.api import Api
from losscheck.subjects import traffic


def run(url, probe, **options):
    return audit(url, model=probe.copies(), dtype="float32", **options)


def watched(probe, **options):
    """An audit's report, with the length of each prompt and output, and the most at once."""
    lengths, open_now, peaks = [], set(), []

    class Watching(Api):
        def whole(self, sequences):
            open_now.add(sequences[0])
            peaks.append(len(open_now))
            reply = super().whole(sequences)
            open_now.remove(sequences[0])
            lengths.append((reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]))
            return reply

    with serve(probe.paths["target"], parts=Parts(api=Watching)) as url:
        return run(url, probe, **options), lengths, max(peaks)


def test_the_load_is_announced_and_keeps_to_its_limits(probe, caplog, monkeypatch):
    # How many requests overtake a slow one depends on the clock. `traffic` has its own limit.
    monkeypatch.setattr(traffic, "_LOOKAHEAD", 1)
    report, lengths, at_once = watched(probe, max_context=600, concurrency=12)
    assert report.verdict == "pass", report
    assert "up to 12 requests at once, of up to 600 tokens" in caplog.text
    assert 4 < at_once <= 12
    assert 512 < max(map(sum, lengths)) <= 600
    prompts, outputs = map(sum, zip(*lengths, strict=True))
    in_flight = 2 * 12 * 48  # at the end of each of the two streams of light traffic
    assert prompts <= 80_000 and 4000 < outputs <= 8000 + in_flight
    names = [each.scenario for each in report.coverage if each.judged]
    assert {"presence_penalty", "mixed batch", "shared prefixes", "prompt lengths"} < set(names)
    assert names[-1] == "pressure"
    assert any("beyond --max-context" in line for line in report.untested)


def test_no_stress_sends_only_light_traffic_and_says_what_it_left_out(probe, caplog):
    report, lengths, at_once = watched(probe, stress=False)
    assert report.verdict == "pass"
    assert at_once <= 4 and max(output for _, output in lengths) <= 48
    assert "crash" not in caplog.text
    assert any("--no-stress" in line for line in report.untested)


@pytest.mark.parametrize(
    ("name", "trigger"),
    [("penalties_never_applied", "_penalty"), ("first_chunk_lost", "prompt tokens")],
)
def test_a_fault_that_light_traffic_misses_is_caught_and_can_be_resent(probe, name, trigger):
    with SERVER_FAULTS[name].serve(probe) as url:
        report = run(url, probe)
        told = next(each for each in report.findings if trigger in (each.cause or ""))
        assert (told.verdict, "--resend" in told.replay) == ("fail", True)
        if trigger == "_penalty":  # the line scores with transformers: slow on long prompts
            assert CliRunner().invoke(app, shlex.split(told.replay)[1:]).exit_code == 1
        else:
            assert run(url, probe, resend=told.details["resend"]).verdict == "fail"
