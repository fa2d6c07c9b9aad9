"""After a fail: the conditions without which it goes away, in the words used for servers."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from losscheck.checks.harness.calls import Calls, Declined
from losscheck.checks.harness.run import Run, Scenario
from losscheck.errors import SubjectError
from losscheck.generators import preserved_generators
from losscheck.report import Finding

# The fault is proven already. One that a change has only made fainter must still show, so a trial
# that is to prove its absence fails far more readily than one that is to show it again.
SHOWN, ABSENT = 1e-6, 1e-3
# A bias is absent if so many times the sample that showed it is clean, at the laxer level. One
# that is a quarter of its size still shows.
SAMPLE_MARGIN = 8


class Unsettled(Exception):
    """The trials cannot tell, or cannot afford to."""


@contextlib.contextmanager
def searching() -> Iterator[None]:
    """A trial with no answer ends the search. No later draw of the scenario is changed."""
    with preserved_generators(), contextlib.suppress(Unsettled, Declined, SubjectError):
        yield


def with_trials(
    findings: Iterable[Finding],
    run: Run,
    needed: Callable[[Finding], Iterable[str]],
    observed: Callable[[Finding], str | None],
) -> Iterator[Finding]:
    """A fail gets the cause that `observed` sees, and the conditions that `needed` finds.

    Wrong frequencies and impossible tokens on one input are explained together.
    """
    findings = list(findings)
    failed = [each for each in findings if any_fails([each])]
    if not any(run.wants(each.check) for each in failed):
        yield from findings
        return
    cause, conditions = failed[0].cause, list[str]()
    with searching():
        cause = observed(failed[0]) or cause
    with searching():
        conditions.extend(needed(failed[0].model_copy(update={"cause": cause})))
    for each in findings:
        yield with_cause(each, cause, conditions) if any_fails([each]) else each


def is_gone(failed: Finding, run: Run, judge: Callable[[Run], Iterable[Finding]]) -> bool:
    """Whether the input that `judge` tries lacks the bias that `failed` shows."""
    findings = list(judge(trial_run(run, run.scenario.checks, ABSENT)))
    if any_fails(findings):
        return False
    ours: Any = findings[0].details.get("samples", 0)
    theirs: Any = failed.details.get("samples") or run.calls.tokens
    if findings[0].method == "exact" or (theirs and ours >= SAMPLE_MARGIN * theirs):
        return True
    raise Unsettled


def trial_run(run: Run, checks: tuple[str, ...], alpha: float = SHOWN, **options: Any) -> Run:
    """For calls that count towards no verdict. They have a random stream of their own."""
    seed = int(run.options.seed) + 1
    changed: dict[str, Any] = {
        "only": None,
        "skip": None,
        "max_samples": None,
        "seed": seed,
    } | options
    scenario = Scenario(run.scenario.name, checks, run.scenario.run)
    inner = dataclasses.replace(run.options, **changed)
    return Run(scenario, inner, alpha, run.device, Calls(run.calls.watch))


def any_fails(findings: Iterable[Finding]) -> bool:
    return any(f.verdict == "fail" and f.check in ("distribution", "support") for f in findings)


def with_setting(name: str) -> str:
    return "with a temperature other than 1" if name == "temperature" else f"with {name}"


def with_rows(count: int) -> str:
    return f"with {count} or more requests at once"


def least_failing(least: int, top: int, fails: Callable[[int], bool]) -> int:
    """By bisection, given that `top` fails. Most faults need no size, so `least` comes first."""
    if top <= least or fails(least):
        return least
    clean = least
    while top - clean > 1:
        middle = (clean + top) // 2
        clean, top = (clean, middle) if fails(middle) else (middle, top)
    return top


def with_cause(
    finding: Finding, cause: str | None, conditions: Sequence[str] = (), told: str | None = None
) -> Finding:
    """Each of `conditions` completes "The fault shows only". `told` is a line for the message."""
    if conditions:
        shows = "only " + ", and only ".join(conditions)
        cause = f"{cause.removesuffix('.')}; {shows}." if cause else f"{shows}."
    update: dict[str, Any] = {"cause": cause}
    if conditions:
        update["details"] = finding.details | {"triggers": [*conditions]}
    if told:
        update["message"] = f"{finding.message}\n{told}"
    return finding.model_copy(update=update)
