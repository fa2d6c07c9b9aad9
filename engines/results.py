"""What the tests of every engine ask of a server and of a report. pytest shows what is printed."""

from typing import Any

import losscheck
from losscheck.probes import Probe
from losscheck.report import Finding, Report

SMALL = 35_000  # tokens: a tenth of the whole suite
SMALL_CONTEXT = 2048  # prompts of 8,192 tokens would take a third of such a run's time
PROMPTS = ["abcd", "ponm", "aabbccd", "kjhg"]


def checked(url: str | None = None, **options: Any) -> Report:
    print(report := losscheck.check_server(url, **options))
    return report


def audited(url: str, probe: Probe, **options: Any) -> Report:
    """An audit in which the probe's target stands for a user's model."""
    model = str(probe.paths["target"])
    print(report := losscheck.audit(url, model=model, prompts=PROMPTS, **options))
    return report


def scenarios(*names: str) -> list[str]:
    """A value for `only`."""
    return [f"all[{name}]" for name in names]


def findings(report: Report, verdict: str) -> list[Finding]:
    return [finding for finding in report.findings if finding.verdict == verdict]


def failed(report: Report) -> set[str]:
    return {finding.check for finding in findings(report, "fail")}


def noted(report: Report, text: str) -> bool:
    return any(text in note for note in report.notes)
