"""Each planted fault is caught by the scenario named for it, at its default strength."""

import pytest

from losscheck.checks.harness.run import LEAST_TOKENS
from losscheck.checks.kinds import check
from losscheck.faults import CATALOGUE


@pytest.mark.parametrize("name", CATALOGUE)
def test_fault_is_caught(name):
    fault = CATALOGUE[name]
    report = check(fault.subject, only=fault.caught_by, **fault.options)
    found = [finding for finding in report.findings if finding.verdict == fault.verdict]
    assert found, str(report)
    assert found[0].label == fault.caught_by
    assert found[0].replay
    assert (report.verdict == "fail") == (fault.verdict == "fail")
    if fault.cause is None:
        assert found[0].cause is None
    else:
        assert fault.cause and fault.cause in (found[0].cause or "")


@pytest.mark.parametrize(
    "name",
    [
        n
        for n, f in CATALOGUE.items()
        if f.caught_by.startswith("distribution") and n[0] in "vt" and "1e_4" not in n
    ],
)
def test_sampling_catches_it_too(name):
    fault = CATALOGUE[name]
    report = check(fault.subject, only=fault.caught_by, method="sample", **fault.options)
    assert report.verdict == "fail"
    assert report.findings[0].method == "sample"


def test_a_warning_fails_only_under_strict():
    fault = CATALOGUE["verifiers.accepts_at_equality"]
    assert (
        check(
            fault.subject, only="support", skip="all[131,073 tokens]", max_samples=LEAST_TOKENS
        ).verdict
        == "pass"
    )
    assert check(fault.subject, only=fault.caught_by, strict=True).verdict == "fail"
