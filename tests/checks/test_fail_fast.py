"""`fail_fast` ends a check at its first fail, and at nothing less."""

import json
import sys

import pytest
from typer.testing import CliRunner

from losscheck import UsageError, check_sampler, reference
from losscheck.cli.main import app

THREE = ["all[plain]", "all[temperature]", "all[two tokens]"]
STOPPED = "since the run stopped at its first fail"


def sharpened(logits, temperature):
    return reference.sample(2 * logits, temperature)


def broken_when_cool(logits, temperature):
    assert temperature != 1
    return reference.sample(logits, 1.0)


def scenarios_of(report):
    return [each.scenario for each in report.coverage]


@pytest.mark.parametrize("workers", [0, 1] if sys.platform == "linux" else [0])
def test_it_gives_the_first_findings_of_the_whole_run_and_counts_the_rest_as_untested(workers):
    whole = check_sampler(sharpened, only=THREE)
    short = check_sampler(sharpened, only=THREE, fail_fast=True, workers=workers)
    assert short.verdict == "fail"
    assert scenarios_of(short) == scenarios_of(whole)[:1]
    assert short.findings == [each for each in whole.findings if each.scenario == "plain"]
    assert any(line.startswith("2 of") and STOPPED in line for line in short.untested)


def test_an_error_does_not_hide_a_later_fail():
    report = check_sampler(broken_when_cool, only=THREE, fail_fast=True)
    assert [each.verdict for each in report.findings if each.scenario == "plain"] == ["error"]
    assert report.verdict == "fail"


def test_a_correct_subject_runs_every_scenario():
    report = check_sampler(reference.sample, only=THREE, fail_fast=True)
    assert (report.verdict, len(report.coverage)) == ("pass", 3)


def test_the_flag():
    only = [f"--only={name}" for name in THREE]
    words = ["check", f"{__file__}:sharpened", "--fail-fast", "--workers=0", "--json=-", *only]
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 1
    assert len(json.loads(result.stdout)["coverage"]) == 1


def test_a_shard_cannot_stop_early():
    with pytest.raises(UsageError, match="none can fail fast"):
        check_sampler(reference.sample, fail_fast=True, shard=(0, 2), max_samples=100)
