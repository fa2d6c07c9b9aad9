"""A report as plain text."""

import textwrap
import unicodedata
from typing import TYPE_CHECKING

from losscheck.report.coverage import describe_reach

if TYPE_CHECKING:
    from losscheck.report.data import Report
    from losscheck.report.findings import Finding

_SHOWN = 5  # one fault fails many scenarios; the first few tell the story
_LABELS = 20


def printable(text: str) -> str:
    """`text` with control characters, other than newlines, spelled out as escapes."""
    return "".join(
        ascii(char)[1:-1] if char != "\n" and unicodedata.category(char)[0] == "C" else char
        for char in text
    )


def describe_finding(finding: "Finding") -> str:
    lines = [finding.message]
    if finding.cause:
        lines.append(f"Fits: {finding.cause}")
    if finding.replay:
        lines.append(f"Replay: {finding.replay}")
    body = textwrap.indent("\n".join(lines), "  ")
    return printable(f"{finding.verdict.upper()}  {finding.label}\n{body}")


def describe(report: "Report") -> str:
    passed = sum(finding.verdict == "pass" for finding in report.findings)
    lines = [
        f"{report.verdict.upper()}  {report.subject}: "
        f"{passed} of {len(report.findings)} findings pass"
    ]
    if report.verdict == "pass":
        lines += _weakest_bound(report)
        lines += [f"  {reach}"] if (reach := describe_reach(report.coverage)) else []
    for verdict in ("fail", "error", "inconclusive", "warning"):
        findings = [finding for finding in report.findings if finding.verdict == verdict]
        lines += [describe_finding(finding) for finding in findings[:_SHOWN]]
        if rest := findings[_SHOWN:]:
            labels = list(dict.fromkeys(finding.label for finding in rest))
            more = f", and {len(labels) - _LABELS} more" * (len(labels) > _LABELS)
            lines.append(f"{verdict.upper()}  also {', '.join(labels[:_LABELS])}{more}")
    lines += [f"Note: {note}" for note in report.notes]
    lines += [f"Not tested: {item}" for item in report.untested]
    return printable("\n".join(lines))


def _weakest_bound(report: "Report") -> list[str]:
    bounds = [
        (bound, finding.label)
        for finding in report.findings
        if finding.check in ("distribution", "batching")
        and isinstance(bound := finding.details.get("bound"), int | float)
    ]
    if not bounds:
        return []
    bound, label = max(bounds)
    return [f"  The weakest bound on total variation is {bound:.3g}, in {label}."]
