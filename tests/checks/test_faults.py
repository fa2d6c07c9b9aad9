"""Each planted fault is caught by the scenario named for it, and gets the cause that it states."""

from functools import partial

import pytest

from losscheck.checks.harness.run import LEAST_TOKENS
from losscheck.checks.kinds import check
from losscheck.faults import CATALOGUE

# These only take inputs or samples away, to save time. benchmarks/causes.py runs the defaults.
TWO_TOKENS = {"max_new_tokens": 2}
BOUND = {
    "loops.resample_from_p": TWO_TOKENS,
    "loops.temperature_ignored": TWO_TOKENS,
    "loops.penalty_ignored": TWO_TOKENS,
    "loops.ring_of_coins": {"max_new_tokens": 6},
    "loops.top_k_capped": {"top_p": 1.0},
    "loops.penalty_window": {"presence_penalty": 0.0, "frequency_penalty": 0.0},
}
MOST_SAMPLES = {
    "samplers.float16_noise": 1500,
    **{
        name: 600
        for name, fault in CATALOGUE.items()
        if "batching[" in fault.caught_by and name.startswith("batches")
    },
}


@pytest.mark.parametrize("name", CATALOGUE)
def test_fault_is_caught(name):
    fault = CATALOGUE[name]
    subject = partial(fault.subject, **BOUND[name]) if name in BOUND else fault.subject
    options = {"max_samples": MOST_SAMPLES.get(name), **fault.options}
    report = check(subject, only=fault.caught_by, **options)
    found = [finding for finding in report.findings if finding.verdict == fault.verdict]
    assert found, str(report)
    assert found[0].label == fault.caught_by
    assert found[0].replay
    assert (report.verdict == "fail") == (fault.verdict == "fail")
    assert fault.cause
    assert fault.is_explained_by(found[0]), found[0].cause


@pytest.mark.parametrize(
    "name",
    [
        n
        for n, f in CATALOGUE.items()
        if f.caught_by.startswith("distribution") and n[0] in "vt"
        if "1e_4" not in n and "wrong_path" not in n  # only enumeration finds these
    ],
)
def test_sampling_catches_it_too(name):
    fault = CATALOGUE[name]
    report = check(fault.subject, only=fault.caught_by, method="sample", **fault.options)
    assert report.verdict == "fail"
    assert report.findings[0].method == "sample"


def test_of_mistakes_that_fit_equally_none_is_named_alone():
    fault = CATALOGUE["loops.unfiltered_q"]  # over two tokens, it equals resampling from p
    (found,) = check(partial(fault.subject, **TWO_TOKENS), only=fault.caught_by).findings
    assert found.verdict == "fail"
    assert ("drawn from p" in found.cause) == ("unprocessed q" in found.cause)


def test_a_warning_fails_only_under_strict():
    fault = CATALOGUE["verifiers.accepts_at_equality"]
    assert (
        check(
            fault.subject, only="support", skip="all[131,073 tokens]", max_samples=LEAST_TOKENS
        ).verdict
        == "pass"
    )
    assert check(fault.subject, only=fault.caught_by, strict=True).verdict == "fail"
