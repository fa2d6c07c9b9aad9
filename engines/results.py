"""What the tests of every engine ask of a probe and of a report."""

from typing import Any

import losscheck
from losscheck.probes import Probe
from losscheck.report import Report

PROMPTS = ["abcd", "ponm", "aabbccd", "kjhg"]


def audited(url: str, probe: Probe, **options: Any) -> Report:
    """An audit in which the probe's target stands for a user's model."""
    return losscheck.audit(url, model=str(probe.paths["target"]), prompts=PROMPTS, **options)


def failed(report: Report) -> set[str]:
    return {finding.check for finding in report.findings if finding.verdict == "fail"}


def causes(report: Report) -> str:
    return "\n".join(f"{each.cause}" for each in report.findings if each.verdict == "fail")
