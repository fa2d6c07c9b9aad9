"""What changed between two reports of one kind."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from losscheck.errors import UsageError
from losscheck.report import Finding, Report, shortfalls
from losscheck.report.text import one_line

_BY_GRAVITY = ("pass", "warning", "inconclusive", "error", "fail")
_UNSETTLED = ("inconclusive", "error")
_LEAST_MOVE = 0.01  # of the acceptance rate: about the noise in a few thousand draft tokens

Direction = Literal["worse", "better", "changed"]


@dataclass(frozen=True)
class Change:
    direction: Direction
    what: str
    before: str | None  # None where a report does not have it
    after: str | None
    message: str = ""


def changes(new: Report, old: Report) -> list[Change]:
    """Worst first. Figures differ from run to run, so only verdicts and causes are compared."""
    if new.kind != old.kind:
        raise UsageError(f"the reports are of different kinds: {new.kind} and {old.kind}")
    found = [*_in_verdicts(new, old), *_in_context(new, old)]
    return sorted(found, key=lambda change: ("worse", "better", "changed").index(change.direction))


def describe_changes(new: Report, old: Report) -> str:
    found = changes(new, old)
    worse = any(change.direction == "worse" for change in found)
    headline = "WORSE" if worse else "NO WORSE"
    lines = [f"{headline}  {new.subject}: the verdict was {old.verdict}, and is {new.verdict}"]
    for change in found:
        step = f"{change.before or 'absent'} -> {change.after or 'absent'}"
        lines.append(f"  {change.direction:<8}{change.what}: {step}")
        lines += [f"{'':10}{line}" for line in change.message.splitlines()]
    return "".join(f"{one_line(line)}\n" for line in lines + ["  Nothing changed."] * (not found))


def _in_verdicts(new: Report, old: Report) -> Iterator[Change]:
    if new.verdict != old.verdict:
        yield Change(_direction(old.verdict, new.verdict), "verdict", old.verdict, new.verdict)
    before, after = _gravest(old), _gravest(new)
    for label in after | before:
        then, now = before.get(label), after.get(label)
        verdicts = then.verdict if then else None, now.verdict if now else None
        if verdicts[0] != verdicts[1]:
            message = now.message if now and now.verdict != "pass" else ""
            yield Change(_direction(*verdicts), label, *verdicts, message)
        elif then and now and then.cause != now.cause:
            yield Change("changed", f"the cause of {label}", then.cause, now.cause)
    faults = [{d.prompt_index for d in r.divergences if d.cause == "fault"} for r in (old, new)]
    for index in sorted(faults[1] - faults[0]):
        yield Change("worse", f"prompt {index}", None, "fault")


def _direction(before: str | None, after: str | None) -> Direction:
    if after is None:  # a pass that is gone is a loss, and a fail that is gone may be untested
        return "worse" if before == "pass" else "changed"
    if before is None:
        return "changed" if after == "pass" else "worse"
    if _BY_GRAVITY.index(after) > _BY_GRAVITY.index(before):
        return "worse"
    return "changed" if after in _UNSETTLED else "better"


def _gravest(report: Report) -> dict[str, Finding]:
    every = [*report.findings, *shortfalls(report.coverage)]
    found = {}
    for finding in sorted(every, key=lambda each: _BY_GRAVITY.index(each.verdict)):
        subject = finding.details.get("subject") if report.kind == "pytest" else None
        found[f"{subject} {finding.label}" if subject else finding.label] = finding
    return found


def _in_context(new: Report, old: Report) -> Iterator[Change]:
    before, after = _context(old), _context(new)
    for name in after | before:
        if before.get(name) != after.get(name):
            yield Change("changed", name, before.get(name), after.get(name))
    then, now = old.acceptance_rate, new.acceptance_rate
    if then != now and (then is None or now is None or abs(now - then) >= _LEAST_MOVE):
        was, has = (None if rate is None else f"{rate:.1%}" for rate in (then, now))
        yield Change("changed", "acceptance rate", was, has)  # it costs speed, not correctness


def _context(report: Report) -> dict[str, str]:
    values: Mapping[str, object] = {
        "subject": report.subject,
        "engine": report.engine,
        "engine version": report.engine_version,
        **{f"option {name}": value for name, value in report.options.items()},
        **report.environment,
        **{item.partition(": ")[0]: "not tested" for item in report.untested},
    }
    return {name: str(value) for name, value in values.items() if value is not None}
