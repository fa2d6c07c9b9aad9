"""The exact distribution of a subject, trusted only once a real sample agrees with it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from losscheck.checks.harness.outputs import CheckedOutput, Violation
from losscheck.checks.harness.run import Run
from losscheck.errors import SubjectError
from losscheck.exact import Enumeration, NotEnumerable, enumerate_distribution
from losscheck.report import Finding
from losscheck.stats.counts import fit_p_value

# A path costs about as much as a sample, and a scenario takes some 4,000 samples. Past this many
# paths sampling is the quicker way, unless the user asked for an exact answer.
_PATHS = {"auto": 3000, "exact": 100_000}

# Disagreement only sends the scenario to sampling, so it can be judged at a generous level.
_AGREEMENT = 1e-4


@dataclass(frozen=True)
class Experiment:
    """One input for the subject, to be sampled or enumerated."""

    sample: Callable[[int], Counter[CheckedOutput]]
    once: Callable[[], CheckedOutput]  # one output, with any draw of ours made inside the call
    confirmation: int  # the size of the real sample that an enumerated distribution must fit


@dataclass(frozen=True)
class Enumerated:
    distribution: Mapping[CheckedOutput, float]
    paths: int
    crashed: float  # the mass of paths, open only through rounding, on which the subject raised


def enumerate_confirmed(
    run: Run, experiment: Experiment, sample: Counter[CheckedOutput]
) -> Enumerated:
    """The outputs' distribution, or NotEnumerable. `sample` comes from the untouched subject."""
    if run.options.method == "sample" or run.options.shard:
        raise NotEnumerable("sampling was asked for")
    exact = _enumerate(experiment.once, _PATHS[run.options.method])
    distribution: Any = exact.distribution
    counts = [sample[output] for output in distribution]
    if (
        sum(counts) < sample.total()
        or fit_p_value(counts, list(distribution.values()), 1e-6) < _AGREEMENT
    ):
        raise NotEnumerable(
            "the enumerated distribution does not fit a sample from the untouched subject"
        )
    return Enumerated(distribution, exact.paths, exact.crashed)


def violation_masses(distribution: Mapping[CheckedOutput, float]) -> dict[Violation, float]:
    masses: dict[Violation, float] = {}
    for output, mass in sorted(distribution.items(), key=lambda item: -item[1]):
        for violation in output.violations:
            masses[violation] = masses.get(violation, 0.0) + mass
    return masses


def crash_warning(run: Run, exact: Enumerated) -> Iterator[Finding]:
    if exact.crashed:
        message = (
            f"The subject raises with probability about {exact.crashed:.1g}, on a path that only "
            "rounding opens, such as a rejection where p equals q, or a coin above the last "
            "cumulative sum."
        )
        yield run.finding("distribution", "warning", message, method="exact")


def _enumerate(call: Callable[[], CheckedOutput], max_paths: int) -> Enumeration:
    """The enumerator must see the subject's own exception, to tell whether it caused it."""
    crashes: list[SubjectError] = []

    def unwrapped() -> CheckedOutput:
        try:
            return call()
        except SubjectError as error:
            crashes[:] = [error]
            raise error.__cause__ or error from None

    try:
        return enumerate_distribution(unwrapped, max_paths=max_paths)
    except Exception as error:
        if crashes and error in (crashes[0], crashes[0].__cause__):
            raise SubjectError(f"On one of its random paths, {crashes[0]}") from error
        raise
