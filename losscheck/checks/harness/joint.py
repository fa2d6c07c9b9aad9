"""Judging the joint distribution of short outputs: exactly, or else by sampling."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from losscheck.checks.harness.distribution import SequenceDistribution
from losscheck.checks.harness.enumeration import (
    Enumerated,
    Experiment,
    crash_warning,
    enumerate_confirmed,
    violation_masses,
)
from losscheck.checks.harness.explain import Mistakes, explain
from losscheck.checks.harness.outputs import (
    CheckedOutput,
    Violation,
    impossible_token,
    too_many,
    violation_findings,
)
from losscheck.checks.harness.power import LOOPS, loops_over_rows, samples_for_power
from losscheck.checks.harness.run import LEAST_TOKENS, Run
from losscheck.checks.harness.sampling import order_details, plan_looks, settle
from losscheck.exact import NotEnumerable
from losscheck.judges.options import FLOAT32_TOLERANCE, names_in
from losscheck.report import Finding
from losscheck.report.exhibits import against_the_target
from losscheck.stats.distance import total_variation
from losscheck.stats.sequential import Tally


@dataclass(frozen=True)
class Trial:
    experiment: Experiment
    distributions: Mapping[
        str, SequenceDistribution
    ]  # one for each order of the settings that may be in use
    orders: Mapping[str, list[str]]  # the engines behind each distribution
    rounding: float  # the TV that rounding in this dtype can cause
    inputs: str  # the models and settings, in words
    mistakes: Callable[[str], Mistakes]
    prompt: Sequence[int] = ()
    least_samples: int = 0
    # What to do if it cannot be enumerated, where there are too many sequences to count.
    instead: Callable[[], Iterator[Finding]] | None = None

    @property
    def widest(self) -> SequenceDistribution:
        """The distribution whose sample is noisiest."""
        return max(self.distributions.values(), key=lambda each: np.sqrt(each.joint).sum())


def judge_joint(run: Run, trial: Trial) -> Iterator[Finding]:
    most = run.options.budget or trial.experiment.confirmation
    sample = trial.experiment.sample(min(trial.experiment.confirmation, most))
    tolerance = run.tolerance(
        trial.rounding, max(distribution.slack for distribution in trial.distributions.values())
    )
    try:
        exact = enumerate_confirmed(run, trial.experiment, sample)
    except NotEnumerable as reason:
        if trial.instead:
            for each in trial.instead():
                yield with_fallback(run, each, reason) if each.check == "distribution" else each
            return
        yield from _sampled(run, trial, sample, tolerance, reason)
        return
    run.calls.tokens += tokens_in(sample)
    yield with_inputs(_exactly(run, trial, exact, tolerance), trial.inputs)
    yield from crash_warning(run, exact)
    masses, covered = _masses(trial, exact.distribution), f"all {exact.paths:,} paths"
    yield from violation_findings(run, _violations(run, trial, sample), covered, masses, tolerance)


def tokens_in(sample: Counter[CheckedOutput]) -> int:
    return sum(len(output.tokens) * count for output, count in sample.items())


def with_fallback(run: Run, finding: Finding, reason: NotEnumerable) -> Finding:
    """Say why the scenario was sampled. If only an exact answer would do, a pass is none."""
    if run.options.method == "sample" or run.options.shard:
        return finding
    update: dict[str, Any] = {
        "message": f"{finding.message} Sampled, because it cannot be enumerated: {reason}.",
        "details": finding.details | {"not_enumerable": str(reason)},
    }
    if run.options.method == "exact" and finding.verdict == "pass":
        update["verdict"] = "inconclusive"
        update["message"] += ' It would pass with method="auto".'
    return finding.model_copy(update=update)


def with_inputs(finding: Finding, inputs: str) -> Finding:
    return finding.model_copy(update={"message": f"{finding.message}\nInputs: {inputs}."})


def _exactly(run: Run, trial: Trial, exact: Enumerated, tolerance: float) -> Finding:
    distances = {
        name: total_variation(
            _whole_sequences(distribution, exact.distribution), distribution.joint
        )
        for name, distribution in trial.distributions.items()
    }
    best = min(distances, key=distances.__getitem__)
    distance, distribution = distances[best], trial.distributions[best]
    message = (
        f"Total variation over {_cells(distribution)}: {distance:.3g} "
        f"(exact, {exact.paths:,} paths; allowed {tolerance:.2g})."
    )
    details: dict[str, Any] = {"tv": distance, "tolerance": tolerance, "paths": exact.paths}
    if distance > tolerance:
        located = explain(
            distribution, exact.distribution, trial.prompt, trial.mistakes(best), sampled=False
        )
        message = f"{located.pop('message')}\n{message}"
        return run.finding(
            "distribution", "fail", message, method="exact", details=details, **located
        )
    fitting = [name for name in distances if distances[name] <= tolerance]
    details |= {"bound": distance} | order_details(trial.orders, fitting)
    verdict = "pass"
    if distance > run.resolution:
        verdict = "inconclusive"
        message += " Rounding could do that, but a fault could too; float32 would settle it."
    chart = against_the_target(
        "Whole outputs against the target",
        "output",
        distribution.joint,
        _whole_sequences(distribution, exact.distribution),
        lambda cell: " ".join(map(str, distribution.prefix_of(len(distribution.steps), cell))),
    )
    return run.finding(
        "distribution", verdict, message, method="exact", details=details, charts=[chart]
    )


def _sampled(
    run: Run, trial: Trial, sample: Counter[CheckedOutput], tolerance: float, reason: NotEnumerable
) -> Iterator[Finding]:
    # A rare impossible token needs the full sample too, or its replay would not meet it.
    for_support = run.wants("support") and "distribution" not in names_in(run.options.skip)
    further = 0
    if run.wants("distribution") or for_support:
        further = _further(run, trial, sample, tolerance)
        finding = _by_sampling(run, trial, sample, tolerance, further)
        yield with_inputs(with_fallback(run, finding, reason), trial.inputs)
    run.calls.tokens += tokens_in(sample)
    most, total = run.options.max_samples, sample.total()
    if most and most < trial.experiment.confirmation and not run.wants("distribution"):
        run.calls.tokens_needed = LEAST_TOKENS
    seen, masses = _violations(run, trial, sample), {}
    if further:
        # Millions of rows meet the ends of a float32 uniform, which `extremes` only warns of. So a
        # broken rule counts by its share, as it counts by its mass in an enumeration.
        shares = _masses(trial, {output: count / total for output, count in sample.items()})
        seen, masses = [], {each: share for each, share in shares.items() if each in seen}
    allowed = min(tolerance, FLOAT32_TOLERANCE)
    yield from violation_findings(run, seen, f"{total:,} outputs", masses, allowed)


def _further(run: Run, trial: Trial, sample: Counter[CheckedOutput], tolerance: float) -> int:
    """The samples that would find a faint bias; 0 unless they are both cheap and still to draw."""
    widest = trial.widest
    cells, tallies = int(np.count_nonzero(widest.joint)), 1 + len(widest.steps)
    further = samples_for_power(run, cells, tallies, tolerance)
    if not further or further <= plan_looks(run, widest.joint, trial.least_samples)[0]:
        return 0
    if loops_over_rows(run, lambda rows: sample.update(trial.experiment.sample(rows))):
        run.calls.notes[LOOPS] = None
        return 0
    return further


def _by_sampling(
    run: Run, trial: Trial, sample: Counter[CheckedOutput], tolerance: float, further: int
) -> Finding:
    """`sample` gains the new outputs. Those in it are judged last, once the budget is spent."""
    held, budget = sample.copy(), run.options.budget
    fresh: Counter[CheckedOutput] = Counter()
    counts = {
        name: np.zeros(len(distribution.joint), dtype=int)
        for name, distribution in trial.distributions.items()
    }

    def tallies_at(size: int) -> dict[str, list[Tally]]:
        wanted = max(0, size - fresh.total())
        batch = trial.experiment.sample(min(wanted, budget - sample.total()) if budget else wanted)
        sample.update(batch)
        if batch.total() < wanted:
            batch.update(held)
            held.clear()
        fresh.update(batch)
        for name, distribution in trial.distributions.items():
            counts[name] = counts[name] + _whole_sequences(distribution, batch, run.rng).astype(int)
        return {
            name: _tallies(distribution, counts[name], tolerance)
            for name, distribution in trial.distributions.items()
        }

    return settle(
        run,
        tallies_at,
        trial.widest.joint,
        least=trial.least_samples,
        further=further,
        explain=lambda decision: explain(
            trial.distributions[decision.distribution],
            fresh,
            trial.prompt,
            trial.mistakes(decision.distribution),
            True,
        ),
        orders=trial.orders,
    )


def _whole_sequences(
    distribution: SequenceDistribution,
    outputs: Mapping[CheckedOutput, float],
    rng: np.random.Generator | None = None,
) -> NDArray:
    """The weight on each whole sequence, with short outputs continued by the target.

    A verifier's output is right if it has the target's distribution once so continued. With `rng`,
    the weights are counts, and each is continued by a draw.
    """
    total = np.zeros(len(distribution.joint))
    for output, weight in outputs.items():
        rest = distribution.completed(output.tokens)
        first = distribution.row_of(output.tokens) * len(rest)
        spread = rng.multinomial(int(weight), rest / rest.sum()) if rng else weight * rest
        total[first : first + len(rest)] += spread
    return total


def _tallies(distribution: SequenceDistribution, counts: NDArray, tolerance: float) -> list[Tally]:
    tallies = [Tally(_cells(distribution), counts, distribution.joint, tolerance, bounds=True)]
    for depth in range(len(distribution.steps) if len(distribution.steps) > 1 else 0):
        shape = (distribution.vocabulary**depth, distribution.vocabulary, -1)
        observed, expected = (
            whole.reshape(shape).sum((0, 2)) for whole in (counts, distribution.joint)
        )
        tallies.append(Tally(f"the tokens at position {depth}", observed, expected, tolerance))
    return tallies


def _cells(distribution: SequenceDistribution) -> str:
    cells = "sequences" if len(distribution.steps) > 1 else "tokens"
    return f"{np.count_nonzero(distribution.joint)} {cells}"


def _masses(trial: Trial, outputs: Mapping[CheckedOutput, float]) -> dict[Violation, float]:
    masses = violation_masses(outputs)
    for output, mass in outputs.items():
        if violation := _impossible(trial, output):
            masses[violation] = masses.get(violation, 0.0) + mass
    return masses


def _violations(run: Run, trial: Trial, sample: Counter[CheckedOutput]) -> list[Violation]:
    impossible = {output: b for output in sample if (b := _impossible(trial, output))}
    counted = too_many(run, sum(sample[output] for output in impossible), sample.total())
    broken = [violation for output in sample for violation in output.violations]
    return [*broken, *(impossible.values() if counted else ())]


def _impossible(trial: Trial, output: CheckedOutput) -> Violation | None:
    """The output's first token that the target rules out, whichever the order of the settings."""
    depths = [
        distribution.first_impossible(output.tokens)
        for distribution in trial.distributions.values()
    ]
    if None in depths:
        return None
    depth = max(depth or 0 for depth in depths)
    return impossible_token(trial.prompt, output.tokens[:depth], output.tokens[depth])
