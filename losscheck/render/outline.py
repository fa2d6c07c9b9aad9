"""What a rendering says, and in what order. Every format draws from here."""

from collections import Counter
from dataclasses import dataclass

from losscheck.report import (
    CHECK_NAMES,
    Divergence,
    Finding,
    Report,
    Side,
    describe_reach,
    printable,
)

MEANINGS = {
    "pass": "No fault was found, within the bounds given below.",
    "fail": "A fault was found.",
    "error": "The subject crashed or broke its contract, so it could not be judged in full.",
    "inconclusive": "No fault was shown, but there is too little evidence to rule one out.",
}
_RANKED = ("fail", "error", "inconclusive", "warning", "pass")
_VERDICT_OF_CAUSE = {"fault": "fail", "unknown": "inconclusive", "rounding": "pass", "tie": "pass"}
PASSES_IN_FULL = 3
_ALIKE_IN_FULL = 2  # one fault fails many scenarios; the first two tell its story


@dataclass(frozen=True)
class Group:
    """Findings of one check with one verdict and one cause."""

    verdict: str
    shown: list[Finding]
    folded: list[Finding]


def tally(report: Report) -> str:
    """For example "2 fail, 40 pass"."""
    counts = Counter[str](finding.verdict for finding in report.findings)
    parts = [f"{counts[verdict]} {verdict}" for verdict in _RANKED if counts[verdict]]
    return ", ".join(parts) or "nothing was checked"


def reach(report: Report) -> str | None:
    """How far a pass reached."""
    return describe_reach(report.coverage) if report.verdict == "pass" else None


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
    return sorted(parts, key=lambda part: _RANKED.index(part.verdict))


def problems(report: Report) -> list[Group]:
    """The findings that are not passes, worst first."""
    alike: dict[tuple[str, str, str | None], list[Finding]] = {}
    for finding in sorted(report.findings, key=lambda finding: _RANKED.index(finding.verdict)):
        if finding.verdict != "pass":
            alike.setdefault((finding.verdict, finding.check, finding.cause), []).append(finding)
    groups = []
    for (verdict, _, _), findings in alike.items():
        count = 1 if len({finding.message for finding in findings}) == 1 else _ALIKE_IN_FULL
        groups.append(Group(verdict, findings[:count], findings[count:]))
    return groups


def passes(report: Report) -> dict[str, list[Finding]]:
    """The passes of each check, the one with the weakest bound first."""
    by_check: dict[str, list[Finding]] = {check: [] for check in CHECK_NAMES}
    for finding in report.findings:
        if finding.verdict == "pass":
            by_check.setdefault(finding.check, []).append(finding)
    return {
        check: sorted(found, key=_bound, reverse=True) for check, found in by_check.items() if found
    }


def summarise_passes(findings: list[Finding]) -> str:
    """One entry of `passes`, in a few lines."""
    lines = [f"[{f.scenario}] {f.message}" if f.scenario else f.message for f in findings]
    if len(lines) <= PASSES_IN_FULL:
        return "\n".join(lines)
    which = "The weakest bound" if _bound(findings[0]) >= 0 else "For example"
    return f"{len(lines)} pass. {which}: {lines[0]}"


def divergences(report: Report) -> list[Divergence]:
    """Worst first."""
    return sorted(report.divergences, key=lambda found: _RANKED.index(verdict_of(found)))


def verdict_of(divergence: Divergence) -> str:
    return _VERDICT_OF_CAUSE[divergence.cause]


def heading_of(divergence: Divergence) -> str:
    facts = [f"prompt {divergence.prompt_index} diverges at token {divergence.index}"]
    if divergence.margin is not None:
        facts.append(f"margin {divergence.margin:.3g} nats")
    if divergence.side_at_fault:
        facts.append(f"at fault: {divergence.side_at_fault}")
    return ", ".join(facts)


def sides_of(divergence: Divergence) -> list[tuple[str, Side, str]]:
    """For each output: its role, its side, and its token in words."""
    return [
        (role, side, _token_in_words(token, side))
        for role, side, token in (
            ("baseline", divergence.baseline, divergence.baseline_token),
            ("candidate", divergence.candidate, divergence.candidate_token),
        )
    ]


def excerpt(divergence: Divergence, side: Side, context: int) -> tuple[str, str, str]:
    """One output on one line: before the divergence, the token in brackets, and after it."""
    if not (divergence.shared_text or side.token_text or side.rest_text):
        return "", "", ""
    after = one_line(side.rest_text[:context]) + "..." * (len(side.rest_text) > context)
    return tail(divergence.shared_text, context), f"[{one_line(side.token_text or '')}]", after


def tail(text: str, length: int) -> str:
    return "..." * (len(text) > length) + one_line(text[-length:])


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _token_in_words(token: int | None, side: Side) -> str:
    if token is None:
        return "the output ends" if side.token_text is None else repr(side.token_text)
    return f"token {token}" + ("" if side.token_text is None else f" {side.token_text!r}")


def _bound(finding: Finding) -> float:
    bound = finding.details.get("bound")
    return float(bound) if isinstance(bound, int | float) else -1.0
