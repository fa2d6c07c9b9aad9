"""Holding every token of an output against the model and against what rounding allows."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from losscheck.judges import rounding
from losscheck.judges.greedy import second_look
from losscheck.judges.greedy.outputs import GreedyOutput
from losscheck.judges.greedy.ranking import Array, Ranking, low_precision_logits, rank
from losscheck.judges.rounding import FAULT_FACTOR, MarginNoise, Precision
from losscheck.keywords import Progress
from losscheck.models.loading import ModelCopies
from losscheck.report.divergence import Cause


@dataclass(frozen=True)
class Assessed:
    """An output, with one entry in each array for each of its tokens."""

    output: GreedyOutput
    ranking: Ranking
    steps: Array  # of the subject's dtype, for each column of the ranking
    deviations: Array  # of the noise in a margin
    allowances: Array  # the gap below the best token that is put down to rounding
    low_precision: Array | None  # that copy's logits as it would store them, if it was needed
    trusted: int = 0  # so many leading tokens are known well enough to be called a fault
    proof: float = 0.0  # and no smaller gap than this is; with a router, the rate sets it

    @property
    def gaps(self) -> Array:
        return self.ranking.gaps

    @property
    def beyond(self) -> Array:
        """The positions that rounding does not explain."""
        return np.flatnonzero(self.gaps > self.allowances)

    @property
    def faults(self) -> Array:
        proven = (self.gaps > FAULT_FACTOR * self.allowances) & (self.gaps >= self.proof)
        return np.flatnonzero(proven[: self.trusted])

    def cause_at(self, index: int) -> Cause:
        cause = rounding.cause_of(self.gaps[index], self.allowances[index])
        return "unknown" if cause == "fault" and index not in self.faults else cause

    def trusting(self, count: int) -> "Assessed":
        return replace(self, trusted=count)


class GreedyScorer:
    """Scores each distinct output once, and in low precision only where a gap needs it."""

    def __init__(self, model: ModelCopies, track: Progress | None = None) -> None:
        self.model = model
        self.track: Progress = track or (lambda task, done, total: None)
        self._rankings: dict[Hashable, Ranking] = {}
        self._low_precision: dict[tuple[torch.dtype, Hashable], Array] = {}

    def assess(
        self, outputs: Sequence[GreedyOutput], precision: Precision
    ) -> tuple[list[Assessed], MarginNoise]:
        distinct = {_key(output): output for output in outputs}
        if new := {key: o for key, o in distinct.items() if key not in self._rankings}:
            rankings = rank(self.model.precise, list(new.values()), self.track)
            self._rankings.update(zip(new, rankings, strict=True))
        measured_logits = self._measure(distinct, precision)
        errors = {
            key: rounding.errors_of(low_precision, self._rankings[key].logits, precision)
            for key, low_precision in measured_logits.items()
        }
        noise = rounding.pooled(list(errors.values()))

        def assessed(output: GreedyOutput) -> Assessed:
            key, count = _key(output), len(output.tokens)
            ranking = self._rankings[key]
            local = rounding.local_deviations(errors[key]) if key in errors else np.zeros(count)
            steps = ranking.steps(precision.assumed)
            measured = _at_the_top(steps) + noise.reach(local)
            return Assessed(
                output=output,
                ranking=ranking,
                steps=steps,
                deviations=np.maximum(local, noise.deviation),
                allowances=np.maximum(measured, _least(ranking, precision)),
                low_precision=_stored(measured_logits.get(key), precision),
            )

        found = {key: assessed(output) for key, output in distinct.items()}
        self._look_again(list(found.values()), precision)
        return [_for(output, found[_key(output)]) for output in outputs], noise

    def _look_again(self, found: Sequence[Assessed], precision: Precision) -> None:
        """Widen the allowance of a few lone tokens to what further copies do at their position."""
        lone = [(one, index) for one in found if one.output.own_tokens for index in one.beyond]
        for one, index in lone if len(lone) <= second_look.MOST_LOOKS else ():
            gap, allowance = one.gaps[index], one.allowances[index]
            if second_look.deserves_a_look(self.model.config, precision, gap, allowance):
                error = second_look.largest_error(
                    self.model, precision, one.output, one.ranking, index, self.track
                )
                one.allowances[index] = max(allowance, one.steps[index, 1] + error)

    def _measure(
        self, outputs: dict[Hashable, GreedyOutput], precision: Precision
    ) -> dict[Hashable, Array]:
        """The low-precision copy's logits for the outputs that stray from the best token."""
        if not precision.needs_low_precision:
            return {}
        dtype, rankings = precision.low_precision_dtype, self._rankings
        keys = [k for k in outputs if (rankings[k].gaps > _least(rankings[k], precision)).any()]
        if new := [key for key in keys if (dtype, key) not in self._low_precision]:
            low_precision = self.model.at(dtype)
            found = low_precision_logits(
                low_precision,
                [outputs[key] for key in new],
                [rankings[key] for key in new],
                self.track,
            )
            self._low_precision.update(zip([(dtype, key) for key in new], found, strict=True))
        return {key: self._low_precision[dtype, key] for key in keys}


def _for(output: GreedyOutput, equal: Assessed) -> Assessed:
    """The assessment of an output with the same ids, as that of `output`."""
    own = output.own_prompt and output.own_tokens
    return replace(equal, output=output, trusted=len(output.tokens) if own else 0)


def _key(output: GreedyOutput) -> Hashable:
    return (
        tuple(output.prompt),
        tuple(output.tokens),
        repr(output.settings),
        output.sampled.tobytes(),
    )


def _at_the_top(steps: Array) -> Array:
    """The step that matters: that of the best two. A token far below them has a coarser one."""
    return steps[:, 1]


def _least(ranking: Ranking, precision: Precision) -> Array:
    return rounding.least_allowance(_at_the_top(ranking.steps(torch.float32)), precision)


def _stored(low_precision: Array | None, precision: Precision) -> Array | None:
    if low_precision is None or precision.dtype != precision.low_precision_dtype:
        return None
    return torch.from_numpy(low_precision).to(precision.low_precision_dtype).float().numpy()
