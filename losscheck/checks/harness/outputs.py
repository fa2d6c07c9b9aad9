"""What one call of a subject gave, and the rules that it can break whatever its distribution."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from losscheck.checks.harness.run import Run
from losscheck.judges.options import FLOAT32_TOLERANCE
from losscheck.report import Finding, Witness
from losscheck.stats.counts import binomial_at_least

_KEPT = {
    "support": "No output held a token that the target rules out",
    "length": "Every output had a valid length",
    "stopping": "Every output ended at its first stop",
}


@dataclass(frozen=True)
class Violation:
    """One output that no correct subject gives. Violations of one check count as equal."""

    check: str
    message: str = field(compare=False)
    cause: str | None = field(default=None, compare=False)
    witness: Witness | None = field(default=None, compare=False)


class CheckedOutput(NamedTuple):
    tokens: tuple[int, ...]  # cut where the output should have ended
    violations: tuple[Violation, ...] = ()


def after(prompt: Sequence[int], prefix: Sequence[int]) -> str:
    """The place in an output, to begin a sentence."""
    parts = [
        f"{name} {brief(ids)}" for name, ids in (("prompt", prompt), ("output", prefix)) if ids
    ]
    return f"After {' and '.join(parts)}" if parts else "At the first position"


def brief(ids: Sequence[int]) -> str:
    if len(ids) <= 16:
        return str(list(ids))
    return f"[..., {', '.join(map(str, ids[-8:]))}] ({len(ids)} tokens)"


def impossible_token(
    prompt: Sequence[int], prefix: Sequence[int], token: int, where: str = ""
) -> Violation:
    return Violation(
        "support",
        f"{after(prompt, prefix)}{where}, token {token} was emitted; the target gives it 0.",
        witness=Witness(prompt=list(prompt), prefix=list(prefix), token=token, expected=0.0),
    )


def too_many(run: Run, impossible: int, total: int) -> bool:
    """One impossible output is a fault, unless the user has allowed for some bias."""
    allowed = run.options.tolerance or 0
    if allowed <= FLOAT32_TOLERANCE or not impossible:
        return impossible > 0
    return float(binomial_at_least(impossible, total, allowed)) <= run.alpha / 2


def violation_findings(
    run: Run,
    seen: Iterable[Violation],
    covered: str,
    masses: Mapping[Violation, float] | None = None,
    tolerance: float = 0.0,
) -> Iterator[Finding]:
    """A finding for each rule that the scenario watches.

    A violation `seen` in a real run fails at once. One found by enumeration counts by its mass.
    """
    masses = masses or {}
    found = [*seen, *(violation for violation, mass in masses.items() if mass > tolerance)]
    for check in (check for check in run.scenario.checks if check in _KEPT):
        violation = next((violation for violation in found if violation.check == check), None)
        if violation is None and (faint := next((b for b in masses if b.check == check), None)):
            message = (
                f"{_KEPT[check]}, but for a probability of {masses[faint]:.2g} ({covered}). "
                f"That is within the tolerance of {tolerance:.2g}; a lower one would fail it."
            )
            yield run.finding(check, "pass", message, details={"probability": masses[faint]})
            continue
        if violation is None:
            allowed = check == "support" and run.options.tolerance
            beyond = ", beyond the tolerance" if allowed else ""
            yield run.finding(check, "pass", f"{_KEPT[check]}{beyond} ({covered}).")
            continue
        chance = (
            f" This happens with probability {masses[violation]:.3g}."
            if violation in masses
            else ""
        )
        yield run.finding(
            check,
            "fail",
            violation.message + chance,
            cause=violation.cause,
            witness=violation.witness,
            details={"probability": masses[violation]} if chance else {},
        )
