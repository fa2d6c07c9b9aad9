"""Each planted fault is caught by the scenario named for it, at its default strength."""

import pytest

from losscheck.checks.kinds import check
from losscheck.faults import CATALOGUE

CAUSES = {
    "verifiers.resample_from_p": "drawn from p",
    "verifiers.resample_from_next_row": "next position",
    "verifiers.bonus_from_previous_row": "previous position",
    "verifiers.leak_of_1e_4": "q leaks",
    "loops.resample_from_p": "drawn from p",
    "loops.argmax_drafts": "chosen by argmax, but verified against the soft q",
    "loops.unfiltered_q": "unprocessed q",
    "loops.shared_gumbel": "share their noise",
    "loops.temperature_ignored": "temperature is ignored",
    "loops.padding_counted": "right when it is decoded alone",
}


@pytest.mark.parametrize("name", CATALOGUE)
def test_fault_is_caught(name):
    fault = CATALOGUE[name]
    report = check(fault.subject, only=fault.caught_by, **fault.options)
    found = [finding for finding in report.findings if finding.verdict == fault.verdict]
    assert found, str(report)
    assert found[0].label == fault.caught_by
    assert found[0].replay
    assert (report.verdict == "fail") == (fault.verdict == "fail")
    assert CAUSES.get(name, "") in (found[0].cause or "")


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
        check(fault.subject, only="support", skip="all[131,073 tokens]", max_samples=64).verdict
        == "pass"
    )
    assert check(fault.subject, only=fault.caught_by, strict=True).verdict == "fail"
