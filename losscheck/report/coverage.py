"""What each scenario planned, sent, got back and judged, and the verdict that this allows."""

from collections.abc import Iterable, Sequence
from typing import Literal

from losscheck.report.exhibits import Record
from losscheck.report.findings import Finding, Verdict, worst

# An honest server loses a request now and then: llama.cpp answers 500 to invalid UTF-8, in about
# one sampled output in a hundred. The judges allow for such losses. Ten times that is a pattern,
# and the requests that were lost may be just those that would have shown a fault.
MOST_LOST = 0.1


class Coverage(Record):
    """One scenario's counts of requests (for a function, of its calls; for a file, of lines)."""

    scenario: str
    check: str  # under which a shortfall is reported
    subject: str = ""  # only in a report of several, as from pytest
    planned: int = 0  # a scenario that stops once it is settled plans no more than it sent
    sent: int = 0
    answered: int = 0
    judged: int = 0
    tokens: int = 0  # those judged
    tokens_needed: int = 0  # for a pass
    declined: str | None = None  # how the subject's own code declined it, or the server refused it
    problem: str | None = None  # why the first request that is missing was lost

    # How far it reached.
    longest_prompt: int = 0
    longest_output: int = 0
    rows_at_once: int = 0
    settings: list[str] = []


def verdict_of(findings: Sequence[Finding], coverage: Sequence[Coverage], strict: bool) -> Verdict:
    """The verdict of every command. Less coverage never makes it better."""
    warning = "fail" if strict else "warning"
    every = (*findings, *shortfalls(coverage))
    return worst(warning if each.verdict == "warning" else each.verdict for each in every)


def with_shortfalls(findings: Sequence[Finding], coverage: Sequence[Coverage]) -> list[Finding]:
    """`findings`, and each shortfall that they do not already account for."""
    told = {each.scenario for each in findings if each.verdict in ("fail", "error")}
    return [*findings, *(each for each in shortfalls(coverage) if each.scenario not in told)]


def shortfalls(coverage: Sequence[Coverage]) -> list[Finding]:
    """A finding for each scenario that tested too little to count."""
    found = []
    for each in coverage:
        if shortfall := _shortfall(each):
            verdict, message = shortfall
            message += f" The first problem: {each.problem}" if each.problem else ""
            found.append(
                Finding(check=each.check, scenario=each.scenario, verdict=verdict, message=message)
            )
    return found


def _shortfall(each: Coverage) -> tuple[Literal["error", "inconclusive"], str] | None:
    if each.declined and not each.answered:
        return None
    if _too_few(each.answered, each.sent) and not each.declined:
        return "error", f"{each.sent - each.answered:,} of {each.sent:,} requests got no answer."
    if not each.sent:
        return "inconclusive", "This scenario was planned, and did not run."
    if each.declined:
        message = f"After {each.answered:,} answers the subject declined the rest: {each.declined}"
        return "inconclusive", message
    if each.sent < each.planned:
        return "inconclusive", f"Only {each.sent:,} of {each.planned:,} requests were sent."
    if _too_few(each.judged, each.sent):
        return "inconclusive", f"Only {each.judged:,} of {each.sent:,} outputs could be judged."
    if each.tokens < each.tokens_needed:
        needs = f"A pass needs {each.tokens_needed:,} tokens of this kind"
        return "inconclusive", f"{needs}, and {each.tokens:,} were judged."
    return None


def _too_few(kept: int, sent: int) -> bool:
    """Among five requests, one loss is no pattern."""
    return sent - kept > max(MOST_LOST * sent, min(kept, 1))


def describe_reach(coverage: Iterable[Coverage]) -> str | None:
    """How far the scenarios that were judged reached, in one sentence for each subject."""
    by_subject: dict[str, list[Coverage]] = {}
    for each in coverage:
        if each.judged:
            by_subject.setdefault(each.subject, []).append(each)
    several = len(by_subject) > 1
    lines = (f"{subject}: " * several + _reach(ran) for subject, ran in by_subject.items())
    return "\n".join(lines) or None


def _reach(ran: Sequence[Coverage]) -> str:
    figures = {
        "prompts of up to {:,} tokens": max(each.longest_prompt for each in ran),
        "outputs of up to {:,} tokens": max(each.longest_output for each in ran),
        "rows at once: up to {:,}": max(each.rows_at_once for each in ran),
    }
    reached = [words.format(figure) for words, figure in figures.items() if figure]
    settings = dict.fromkeys(name for each in ran for name in each.settings)
    reached.append(f"settings: {', '.join(settings) or 'none'}")
    count = f"{len(ran)} scenario{'s' * (len(ran) > 1)}"
    return f"Judged {sum(each.tokens for each in ran):,} tokens in {count}; {'; '.join(reached)}."
