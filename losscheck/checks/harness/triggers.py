"""After a fail: the conditions without which it goes away, in the words used for servers."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from losscheck.checks.harness.calls import Calls
from losscheck.checks.harness.run import Run, Scenario
from losscheck.report import Finding

# The fault is proven already. One that a change has only made fainter must still show, so a trial
# that is to prove its absence fails far more readily than one that is to show it again.
SHOWN, ABSENT = 1e-6, 1e-3


def trial_run(run: Run, checks: tuple[str, ...], alpha: float = SHOWN, **options: Any) -> Run:
    """For calls that count towards no verdict. They have a random stream of their own."""
    seed = int(run.options.seed) + 1
    changed = {"only": None, "skip": None, "max_samples": None, "seed": seed} | options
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
