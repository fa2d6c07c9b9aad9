"""Judging the joint law of short outputs: exactly where possible, and otherwise by sampling."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from losscheck.checks.harness.enumeration import (
    Enumerated,
    Experiment,
    breach_masses,
    crash_warning,
    enumerate_confirmed,
)
from losscheck.checks.harness.explain import Suspects, explain
from losscheck.checks.harness.law import SequenceLaw
from losscheck.checks.harness.outputs import (
    Breach,
    Output,
    breach_findings,
    impossible_token,
    too_many,
)
from losscheck.checks.harness.run import Run
from losscheck.checks.harness.sampling import order_details, settle
from losscheck.exact import NotEnumerable
from losscheck.judges.options import names_in
from losscheck.report import Finding
from losscheck.stats.distance import total_variation
from losscheck.stats.sequential import Tally


@dataclass(frozen=True)
class Trial:
    experiment: Experiment
    laws: Mapping[str, SequenceLaw]  # one for each order of the settings that may be in use
    orders: Mapping[str, list[str]]  # the engines behind each law
    rounding: float  # the TV that rounding in this dtype can cause
    inputs: str  # the models and settings, in words
    suspects: Callable[[str], Suspects]
    prompt: Sequence[int] = ()
    least_samples: int = 0
    # What to do if it cannot be enumerated, where there are too many sequences to count.
    instead: Callable[[], Iterator[Finding]] | None = None


def judge_joint(run: Run, trial: Trial) -> Iterator[Finding]:
    most = run.options.max_samples or trial.experiment.confirmation
    sample = trial.experiment.sample(min(trial.experiment.confirmation, most))
    tolerance = run.tolerance(trial.rounding, max(law.slack for law in trial.laws.values()))
    try:
        exact = enumerate_confirmed(run, trial.experiment, sample)
    except NotEnumerable as reason:
        if trial.instead:
            for each in trial.instead():
                yield with_fallback(run, each, reason) if each.check == "distribution" else each
            return
        # A rare impossible token needs the full sample too, or its replay would not meet it.
        for_support = run.wants("support") and "distribution" not in names_in(run.options.skip)
        if run.wants("distribution") or for_support:
            finding = _by_sampling(run, trial, sample, tolerance)
            yield with_inputs(with_fallback(run, finding, reason), trial.inputs)
        yield from breach_findings(
            run, _breaches(run, trial, sample), f"{sample.total():,} outputs"
        )
        return
    masses = breach_masses(exact.law)
    yield with_inputs(_exactly(run, trial, exact, tolerance), trial.inputs)
    yield from crash_warning(run, exact)
    for output, mass in exact.law.items():
        if breach := _impossible(trial, output):
            masses[breach] = masses.get(breach, 0.0) + mass
    covered = f"all {exact.paths:,} paths"
    yield from breach_findings(run, _breaches(run, trial, sample), covered, masses, tolerance)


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
        name: total_variation(_whole_sequences(law, exact.law), law.joint)
        for name, law in trial.laws.items()
    }
    best = min(distances, key=distances.__getitem__)
    distance, law = distances[best], trial.laws[best]
    message = (
        f"Total variation over {_cells(law)}: {distance:.3g} "
        f"(exact, {exact.paths:,} paths; allowed {tolerance:.2g})."
    )
    details: dict[str, Any] = {"tv": distance, "tolerance": tolerance, "paths": exact.paths}
    if distance > tolerance:
        located = explain(law, exact.law, trial.prompt, trial.suspects(best), sampled=False)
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
    return run.finding("distribution", verdict, message, method="exact", details=details)


def _by_sampling(run: Run, trial: Trial, sample: Counter[Output], tolerance: float) -> Finding:
    """`sample` gains the new outputs. Those in it have been looked at, so are not reused."""
    fresh: Counter[Output] = Counter()
    counts = {name: np.zeros(len(law.joint), dtype=int) for name, law in trial.laws.items()}

    def tallies_at(size: int) -> dict[str, list[Tally]]:
        batch = trial.experiment.sample(size - fresh.total())
        fresh.update(batch)
        sample.update(batch)
        for name, law in trial.laws.items():
            counts[name] = counts[name] + _whole_sequences(law, batch, run.rng).astype(int)
        return {name: _tallies(law, counts[name], tolerance) for name, law in trial.laws.items()}

    return settle(
        run,
        tallies_at,
        max((law.joint for law in trial.laws.values()), key=lambda joint: np.sqrt(joint).sum()),
        least=trial.least_samples,
        explain=lambda decision: explain(
            trial.laws[decision.law], fresh, trial.prompt, trial.suspects(decision.law), True
        ),
        orders=trial.orders,
    )


def _whole_sequences(
    law: SequenceLaw, outputs: Mapping[Output, float], rng: np.random.Generator | None = None
) -> NDArray:
    """The weight on each whole sequence, with short outputs continued by the target.

    A verifier's output is right if it has the target's law once so continued. With `rng`, the
    weights are counts, and each is continued by a draw.
    """
    total = np.zeros(len(law.joint))
    for output, weight in outputs.items():
        rest = law.completed(output.tokens)
        first = law.row_of(output.tokens) * len(rest)
        spread = rng.multinomial(int(weight), rest / rest.sum()) if rng else weight * rest
        total[first : first + len(rest)] += spread
    return total


def _tallies(law: SequenceLaw, counts: NDArray, tolerance: float) -> list[Tally]:
    tallies = [Tally(_cells(law), counts, law.joint, tolerance, bounds=True)]
    for depth in range(len(law.steps) if len(law.steps) > 1 else 0):
        shape = (law.vocabulary**depth, law.vocabulary, -1)
        observed, expected = (whole.reshape(shape).sum((0, 2)) for whole in (counts, law.joint))
        tallies.append(Tally(f"the tokens at position {depth}", observed, expected, tolerance))
    return tallies


def _cells(law: SequenceLaw) -> str:
    return f"{np.count_nonzero(law.joint)} {'sequences' if len(law.steps) > 1 else 'tokens'}"


def _breaches(run: Run, trial: Trial, sample: Counter[Output]) -> list[Breach]:
    impossible = {output: b for output in sample if (b := _impossible(trial, output))}
    counted = too_many(run, sum(sample[output] for output in impossible), sample.total())
    broken = [breach for output in sample for breach in output.breaches]
    return [*broken, *(impossible.values() if counted else ())]


def _impossible(trial: Trial, output: Output) -> Breach | None:
    """The output's first token that the target rules out, whichever the order of the settings."""
    depths = [law.first_impossible(output.tokens) for law in trial.laws.values()]
    if None in depths:
        return None
    depth = max(depth or 0 for depth in depths)
    return impossible_token(trial.prompt, output.tokens[:depth], output.tokens[depth])
