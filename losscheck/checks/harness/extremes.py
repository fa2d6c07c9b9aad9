"""Forcing the random values that sampling never meets. What goes wrong there is a warning."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from losscheck.checks.harness.calls import Declined
from losscheck.checks.harness.outputs import Violation, violation_findings
from losscheck.checks.harness.run import Run
from losscheck.errors import SubjectError
from losscheck.exact import NotEnumerable, forced
from losscheck.judges.options import FLOAT32_TOLERANCE
from losscheck.report import Finding
from losscheck.subjects.function import Subject

_WORDS = {
    "zero_coin": ("a uniform of exactly 0", "`u <= p` or a search from the left admits p = 0."),
    "top_coin": ("a uniform just under 1", "a cumulative sum or a ratio falls short of 1."),
    "zero_noise": ("exponential noise of exactly 0", "0 / 0 is NaN, and NaN wins an argmax."),
}
_UNTOUCHED = 4  # calls, before any draw is forced
_DRAWS = 3  # the subject's first few draws are forced, one at a time, as chance would


def why_not_forced(subject: Subject, attempt: Callable[[], object]) -> str | None:
    """What keeps draws from being forced, in a subject that has answered `attempt` untouched."""
    try:
        with forced("zero_coin", call=-1, subject=subject.function):  # watches, and forces none
            attempt()
    except NotEnumerable as reason:
        return f"no draw can be forced: {reason}"
    except (SubjectError, Declined):
        return "no draw can be forced: the subject raises when its draws are watched"
    return None


def judge_extremes(
    run: Run, subject: Subject, attempt: Callable[[], Sequence[Violation]], columns: Sequence[int]
) -> Iterator[Finding]:
    """`attempt` calls the subject, and returns what it got wrong. `columns` are forced in turn."""
    if wrong := [violations for _ in range(_UNTOUCHED) if (violations := attempt())]:
        if (run.options.tolerance or 0) <= FLOAT32_TOLERANCE:  # no bias is allowed for
            yield from violation_findings(run, wrong[0], f"{_UNTOUCHED} calls")
        else:
            run.untested.append("the subject goes wrong even when nothing is forced")
        return
    if reason := why_not_forced(subject, attempt):
        run.untested.append(reason)
        return
    reached, warned = False, False
    for extreme, (what, cause) in _WORDS.items():
        for call, column in itertools.product(range(_DRAWS), columns):
            with forced(extreme, column=column, call=call, subject=subject.function) as record:  # type: ignore[arg-type]
                try:
                    problems = [violation.message for violation in attempt()]
                except SubjectError as error:
                    problems = [f"{error}."]
            reached |= bool(record.count)
            if record.count and problems:
                message = (
                    f"Given {what}, which about {record.rate:.1g} of {record.dtype} draws are: "
                    f"{problems[0]}"
                )
                details = {"extreme": extreme, "rate": record.rate}
                yield run.finding("support", "warning", message, cause=cause, details=details)
                warned = True
                break
    if reached and not warned:
        yield run.finding("support", "pass", "No extreme draw gave an impossible token.")
    elif not reached:
        run.untested.append("the subject makes no uniform or exponential draw that can be forced")
