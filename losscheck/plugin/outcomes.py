"""What one scenario's report means for its test."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from losscheck.report import Finding, Report

Outcome = Literal["passed", "failed", "skipped", "xfailed"]


def outcome_of(report: "Report", label: str, expected: Mapping[str, str]) -> tuple[Outcome, str]:
    """The outcome of the test for `label`, and the text to show with it."""
    from losscheck.report import with_shortfalls

    findings = with_shortfalls(report.findings, report.coverage)
    if not findings:
        return "skipped", report.untested[-1] if report.untested else f"{label} does not apply"
    scenario = label[label.find("[") :] if "[" in label else ""

    def reason_for(finding: "Finding") -> str | None:
        names = (finding.label, f"all{scenario}", finding.check)
        return next((expected[name] for name in names if name in expected), None)

    harmless = ("pass",) if report.strict else ("pass", "warning")
    reasons = [reason_for(f) for f in findings if f.verdict not in harmless]
    if None in reasons:
        return "failed", str(report)
    if reasons:
        return "xfailed", "; ".join(dict.fromkeys(map(str, reasons)))
    # A bare check name may hold for some scenarios only. One that names this scenario must fail.
    for name, reason in expected.items():
        if scenario and name.endswith(scenario) and label in (name, f"all{scenario}"):
            return "failed", f"{name} passed, but is expected to fail: {reason}"
    return "passed", ""
