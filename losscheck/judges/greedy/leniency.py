"""Catching a verifier that accepts near-best drafts, though each flip looks like rounding.

Rounding takes a runner-up with a chance that falls quickly with its margin, and leniency with one
that does not. So at each position we bet on the runners-up that rounding would rarely take, at
the odds of the measured noise. An honest subject's winnings reach 1/alpha with chance at most
alpha (Ville's inequality), however long the run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import betaincinv

from losscheck.judges.greedy.ranking import Array
from losscheck.judges.greedy.scorer import Assessed
from losscheck.judges.rounding import FAULT_FACTOR

# An honest engine may be noisier than our low-precision copy. The low-precision copy's own shapes
# and attention kernels differ by about a tenth; half as much again leaves room for engines that we
# have not seen.
_NOISE_FACTOR = 1.5
_LEAST_CHANCE = 1e-3  # no model of the noise holds further out, so one token settles nothing
_WINDOWS = (0.5, 1, 2, 4)  # how far below the best a lenient verifier reaches, in allowances
_RATES = (0.03, 0.1, 0.3, 0.6)  # how often it takes a runner-up that is in reach

# What a run can rule out: taking, one time in ten, a runner-up that is within half a nat of the
# best (or within the limit for a fault, if that is more) and that rounding takes 1 time in 20.
RULED_OUT_RATE = 0.1
_RULED_OUT_WINDOW = 0.5
_RARE = 0.05


@dataclass(frozen=True)
class Leniency:
    log_evidence: float  # the log of the winnings
    chances: int  # positions with a close runner-up that rounding would rarely take
    taken: int  # at so many of them it was taken

    def highest_rate(self, alpha: float) -> float:
        """The Clopper-Pearson upper bound on the share of chances that the subject takes."""
        if self.taken == self.chances:
            return 1.0
        return float(betaincinv(self.taken + 1, self.chances - self.taken, 1 - alpha))


def chances_needed(alpha: float) -> int:
    """How many chances must go untaken to rule leniency out."""
    return math.ceil(math.log(alpha) / math.log1p(-RULED_OUT_RATE))


def weigh(side: Sequence[Assessed]) -> Leniency:
    fresh = fresh_positions(side)
    if not fresh.any():
        return Leniency(0.0, 0, 0)

    def joined(arrays: list[Array]) -> Array:
        return np.concatenate([array for array in arrays if len(array)])[fresh]

    ids, logits = joined([a.ranking.ids for a in side]), joined([a.ranking.logits for a in side])
    allowances = joined([a.allowances for a in side])[:, None]
    margins = (logits[:, :1] - logits[:, 1:-1]).astype(float)
    taken = ids[:, 1:-1] == ids[:, -1:]
    deviations = joined([a.deviations for a in side])[:, None]
    honest = _flip_chance(margins, joined([a.steps for a in side])[:, 1:-1], deviations)
    winnings = [
        _log_winnings(margins <= window * allowances, rate, honest, taken)
        for window, rate in product(_WINDOWS, _RATES)
    ]
    close = margins <= np.maximum(_RULED_OUT_WINDOW, FAULT_FACTOR * allowances)
    telling = close & (honest <= _RARE)
    return Leniency(
        log_evidence=float(np.logaddexp.reduce(winnings) - math.log(len(winnings))),
        chances=int(telling.any(1).sum()),
        taken=int((telling & taken).sum()),
    )


def fresh_positions(side: Sequence[Assessed]) -> Array:
    """The first meeting of two leaders after a given token.

    Rounded weights favour the same one each time, so a repeated prompt or an output that loops
    is not fresh evidence.
    """
    seen: set[tuple[int, ...]] = set()
    fresh = []
    for assessed in side:
        previous = [assessed.output.prompt[-1], *assessed.output.tokens]
        for index, leaders in enumerate(assessed.ranking.ids[:, :2].tolist()):
            if not assessed.output.sampled[index]:
                fresh.append(False)
                continue
            meeting = (previous[index], *leaders)
            fresh.append(index < assessed.trusted and meeting not in seen)
            seen.add(meeting)
    return np.array(fresh, dtype=bool)


def _flip_chance(margins: Array, steps: Array, deviations: Array) -> Array:
    """At most how often an honest subject takes a runner-up that is `margins` behind.

    The noise is logistic, which has heavier tails than a normal. What is left of the margin is
    then stored: below one step it becomes a tie with a chance that falls linearly, and every tie
    is given to the runner-up, since any maximiser is right.
    """
    steps = np.maximum(steps, np.finfo(np.float32).tiny).astype(float)
    scale = np.maximum(_NOISE_FACTOR * deviations * math.sqrt(3) / math.pi, steps * 1e-3)
    margins = np.minimum(margins, np.finfo(np.float32).max)  # a masked token is infinitely far
    closed = np.logaddexp(0, (steps - margins) / scale) - np.logaddexp(0, -margins / scale)
    return np.clip(closed * scale / steps, _LEAST_CHANCE, 1)


def _log_winnings(in_reach: Array, rate: float, honest: Array, taken: Array) -> float:
    """Bet that a fraction `rate` of tokens go to the runners-up in reach, where that can win."""
    fractions = rate * in_reach / np.maximum(in_reach.sum(1, keepdims=True), 1)
    fractions = np.where(fractions > honest, fractions, 0)
    return float(np.log1p((fractions * (taken / honest - 1)).sum(1)).sum())
