"""Where no `losscheck` command repeats a finding, its test does."""

import shlex
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from losscheck.report import Report


def replayed_by(test: str, report: "Report") -> "Report":
    """A Python call would name the test's own variables, so it gives way too."""
    replay = shlex.join(["pytest", test, f"--losscheck-seed={report.options.get('seed', 0)}"])
    findings = [
        each
        if each.verdict == "pass" or (each.replay or "").startswith("losscheck ")
        else each.model_copy(update={"replay": replay})
        for each in report.findings
    ]
    return report.model_copy(update={"findings": findings})
