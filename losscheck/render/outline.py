"""How the long forms of a report arrange what follows its answer."""

from losscheck.report import CHECK_NAMES, Finding, Report, answer
from losscheck.report.problems import WORST_FIRST, problems_of
from losscheck.report.text import Line, some

PASSES_IN_FULL = 3
_NAMED = 4  # problems beside the worst


def opening(report: Report) -> list[Line]:
    """The answer to the worst problem, or what a pass covered."""
    problems = problems_of(report)
    if report.verdict == "pass":
        parts = (answer.harmless, answer.passed, answer.covered, answer.bounds)
        lines = [line for part in parts for line in part(report)]
    elif not problems:
        lines = [Line("Unsettled", answer.NOTHING_JUDGED)]
    else:
        worst, *problems = problems
        subject = [Line("Subject", str(worst.first.details.get("subject")))]
        lines = subject * (report.kind == "pytest") + answer.answer_to(worst, report)
    if problems:
        names = (f"{each.verdict} in {answer.name_of(each, report)}" for each in problems)
        lines.append(Line("Also", f"{some(names, _NAMED, '; ')}."))
    return lines + answer.engine(report)


def by_subject(report: Report) -> list[Report]:
    """A pytest run's report as one for each subject, worst first. Any other stays whole."""
    if report.kind != "pytest":
        return [report]
    found: dict[str, list[Finding]] = {}
    for finding in report.findings:
        found.setdefault(str(finding.details.get("subject", "")), []).append(finding)
    parts = [
        report.model_copy(
            update={
                "subject": subject,
                "findings": findings,
                "coverage": [each for each in report.coverage if each.subject == subject],
            }
        )
        for subject, findings in found.items()
    ]
    return sorted(parts, key=lambda part: WORST_FIRST.index(part.verdict))


def passes(report: Report) -> dict[str, list[Finding]]:
    """The passes of each check, the one with the weakest bound first."""
    by_check: dict[str, list[Finding]] = {check: [] for check in CHECK_NAMES}
    for finding in report.findings:
        if finding.verdict == "pass":
            by_check.setdefault(finding.check, []).append(finding)
    return {
        check: sorted(found, key=_bound, reverse=True) for check, found in by_check.items() if found
    }


def list_passes(findings: list[Finding]) -> list[str]:
    """One entry of `passes`. A sentence stands once, after all the scenarios that gave it."""
    alike: dict[str, list[str]] = {}
    for finding in findings:
        alike.setdefault(finding.message, []).append(finding.scenario)
    return [
        "".join(f"[{name}] " for name in scenarios if name) + message
        for message, scenarios in alike.items()
    ]


def summarise_passes(findings: list[Finding]) -> str:
    """One entry of `passes`, in a few lines."""
    if len(findings) <= PASSES_IN_FULL:
        return "\n".join(list_passes(findings))
    which = "The weakest bound" if _bound(findings[0]) >= 0 else "For example"
    return f"{len(findings)} pass. {which}: {list_passes(findings[:1])[0]}"


def to_draw(findings: list[Finding]) -> list[Finding]:
    """Of one entry of `passes`, those whose exhibits are shown: of each method, the largest."""
    if len(findings) <= PASSES_IN_FULL:
        return findings
    by_size = sorted((each for each in findings if each.charts or each.tables), key=_size)
    return list({finding.method: finding for finding in by_size}.values())


def _size(finding: Finding) -> tuple[int, float]:
    counts = (finding.details.get(name) for name in ("tokens", "samples", "paths"))
    return len(finding.charts), next((n for n in counts if isinstance(n, int | float)), 0)


def _bound(finding: Finding) -> float:
    bound = finding.details.get("bound")
    return float(bound) if isinstance(bound, int | float) else -1.0
