"""One fault fails many scenarios. Here the findings that share a cause become one problem."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from losscheck.report.coverage import with_shortfalls
from losscheck.report.data import Report
from losscheck.report.findings import Finding

WORST_FIRST = ("fail", "error", "inconclusive", "warning", "pass")

_CALL = re.compile(r"^\S+\(.*?\) (?=raised |returned )")  # its arguments differ in each scenario
_OPENING_WORDS = 3  # they tell one kind of doubt from another; the rest describes the scenario


@dataclass(frozen=True)
class Problem:
    findings: list[Finding]  # the first tells the story
    unexplained: list[Finding]  # fails of the same checks, to which no cause was fitted

    @property
    def first(self) -> Finding:
        return self.findings[0]

    @property
    def verdict(self) -> str:
        return self.first.verdict

    @property
    def others(self) -> list[Finding]:
        return [*self.findings[1:], *self.unexplained]


def cause_and_trigger(finding: Finding) -> tuple[str, str]:
    """The two halves of "too high; only with top_k". Either may be empty."""
    text = (finding.cause or "").removesuffix(".")
    cause, found, rest = text.partition("; only ")
    if found:
        return cause, f"only {rest}"
    return ("", text) if finding.details.get("triggers") else (text, "")


def every_finding(report: Report) -> list[Finding]:
    """Also those that the verdict takes from the coverage."""
    listed = {(each.label, each.message) for each in report.findings}
    short = with_shortfalls(report.findings, report.coverage)[len(report.findings) :]
    return [*report.findings, *(each for each in short if (each.label, each.message) not in listed)]


def problems_of(report: Report) -> list[Problem]:
    """What is not a pass: the worst verdict first, and within it what is best explained."""
    alike: dict[tuple[object, str, str], Problem] = {}
    by_check: dict[tuple[object, str], Problem] = {}
    found = [each for each in every_finding(report) if each.verdict != "pass"]
    causes = list(dict.fromkeys(cause_and_trigger(each)[0] for each in found))
    for finding in sorted(found, key=_rank):
        subject = str(finding.details.get("subject")) if report.kind == "pytest" else None
        host = by_check.get((subject, finding.check))
        if host and finding.verdict == "fail" and not finding.cause:
            host.unexplained.append(finding)
            continue
        key = subject, finding.verdict, _kind_of(finding, causes)
        problem = alike.setdefault(key, Problem([], []))
        problem.findings.append(finding)
        if finding.verdict == "fail" and finding.cause:
            by_check.setdefault((subject, finding.check), problem)
    return list(alike.values())


def wording(text: str) -> str:
    """The words of `text` without its figures."""
    return " ".join(re.findall(r"\b[^\W\d]\w*", text))


def _rank(finding: Finding) -> tuple[int, bool, bool, int]:
    cause, trigger = cause_and_trigger(finding)
    return WORST_FIRST.index(finding.verdict), not trigger, not cause, -cause.count(": ")


def _kind_of(finding: Finding, causes: Iterable[str]) -> str:
    cause, trigger = cause_and_trigger(finding)
    if cause:  # another finding may have seen more of it: "the token is wrong: it comes from ..."
        return wording(next((each for each in causes if each.startswith(f"{cause}: ")), cause))
    if finding.verdict == "fail":
        return wording(trigger) or finding.check
    words = wording(_CALL.sub("", finding.message.partition("\n")[0]))
    return " ".join(words.split()[:_OPENING_WORDS]) if finding.verdict == "inconclusive" else words
