"""What the target would have produced, and how far rounding may move it."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from losscheck.settings import Context, Settings, kth_largest, process_logits

# No run will ever draw a token this unlikely, so one that appears counts as impossible.
NEGLIGIBLE = 1e-25


@dataclass(frozen=True)
class Rows:
    """The distribution of the next token in each of several contexts."""

    p: NDArray  # [R, V], in float64
    possible: NDArray  # [R, V]: whether a correct subject, with its rounding, can emit the token
    slack: NDArray  # [R]: the mass that rounding can move across the edge of a filter

    @classmethod
    def given(cls, p: NDArray) -> "Rows":
        return cls(p, p > NEGLIGIBLE, np.zeros(len(p)))


def next_token_distribution(
    logits: NDArray, settings: Settings, contexts: Iterable[Context], error: float
) -> Rows:
    """Apply `settings` to logits `[R, V]` that the subject may have off by `error` each."""
    scores = process_logits(
        torch.from_numpy(logits), dataclasses.replace(settings, temperature=0), contexts
    )
    gap = 2 * error * max(settings.repetition_penalty, 1 / settings.repetition_penalty)
    if settings.greedy:
        best = scores.numpy().argmax(-1)[:, None] == np.arange(logits.shape[-1])
        near = scores >= scores.amax(-1, keepdim=True) - gap
        return Rows(best.astype(float), near.numpy(), np.zeros(len(logits)))
    filters = Settings(
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
        order=settings.order,
    )
    p = process_logits(scores, filters).softmax(-1).numpy()
    below_best = (scores - scores.amax(-1, keepdim=True) + gap) / settings.temperature
    within_reach = (below_best > math.log(NEGLIGIBLE)).numpy()
    if not (settings.top_k or settings.top_p < 1 or settings.min_p):
        return Rows(p, within_reach, np.zeros(len(p)))
    possible, certain = _filter_edges(scores, filters, gap)
    unfiltered = (scores / settings.temperature).softmax(-1).numpy()
    slack = (unfiltered * (possible & ~certain)).sum(-1) / (unfiltered * (p > 0)).sum(-1)
    return Rows(p, possible & within_reach, slack.clip(max=1))


def _filter_edges(scores: torch.Tensor, filters: Settings, gap: float) -> tuple[NDArray, NDArray]:
    """The tokens that may pass the filters, and those that must, if gaps are off by `gap`."""

    def kept(rows: torch.Tensor, ease: float) -> torch.Tensor:
        top_p = filters.top_p if filters.top_p == 1 else min(1.0, filters.top_p * ease)
        eased = dataclasses.replace(filters, top_p=top_p, min_p=min(1.0, filters.min_p / ease))
        return process_logits(rows, eased) > -math.inf

    ease = math.exp(min(gap / min(filters.temperature, 1), 1))
    loose = kept(scores, ease)
    tight = kept(scores, 1 / ease) if filters.top_p < 1 or filters.min_p else loose
    if 0 < filters.top_k < scores.shape[-1]:  # rounding can make a tie, and top_k then keeps more
        edge = kth_largest(scores, filters.top_k)
        near = (scores < edge) & (scores >= edge - gap)
        if near.any():
            loose = loose | kept(torch.where(near, edge, scores), ease)
    lowest_kept = scores.masked_fill(~loose, math.inf).amin(-1, keepdim=True)
    highest_dropped = scores.masked_fill(tight, -math.inf).amax(-1, keepdim=True)
    certain = scores > highest_dropped + gap
    if 0 < filters.top_k < scores.shape[-1]:  # a tie on the edge may overtake a token above it
        beyond = kth_largest(scores, filters.top_k + 1)
        certain &= (scores <= beyond) | (scores > beyond + gap)
    if filters.top_p < 1:  # a sort splits a tie at the edge of the nucleus, whichever way it likes
        last = scores == scores.masked_fill(~tight, math.inf).amin(-1, keepdim=True)
        certain &= ~(last & (last.sum(-1, keepdim=True) > 1))
    return (scores >= lowest_kept - gap).numpy(), certain.numpy()


@dataclass(frozen=True)
class SequenceDistribution:
    """Over short sequences. Step d has a row for each prefix of length d, in base V."""

    steps: Sequence[Rows]

    @property
    def vocabulary(self) -> int:
        return self.steps[0].p.shape[-1]

    @functools.cached_property
    def joint(self) -> NDArray:
        return self.completed(())

    @property
    def slack(self) -> float:
        reach = [self.joint.reshape(len(step.p), -1).sum(-1) for step in self.steps]
        return sum(float(r @ step.slack) for r, step in zip(reach, self.steps, strict=True))

    def row_of(self, prefix: Sequence[int]) -> int:
        return functools.reduce(lambda row, token: row * self.vocabulary + token, prefix, 0)

    def prefix_of(self, depth: int, row: int) -> list[int]:
        return [int(token) for token in np.unravel_index(row, [self.vocabulary] * depth or 1)][
            :depth
        ]

    def completed(self, prefix: Sequence[int]) -> NDArray:
        """The distribution of the whole sequences that begin with `prefix`, given that they do."""
        first, mass = self.row_of(prefix), np.ones(1)
        for step in self.steps[len(prefix) :]:
            mass = (mass[:, None] * step.p[first : first + len(mass)]).ravel()
            first *= self.vocabulary
        return mass

    def first_impossible(self, tokens: Sequence[int]) -> int | None:
        for depth, token in enumerate(tokens):
            if not self.steps[depth].possible[self.row_of(tokens[:depth]), token]:
                return depth
        return None
