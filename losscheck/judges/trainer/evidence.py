"""Whether the gaps between the two columns are more than rounding gives."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import stdtrit

from losscheck.judges.logprobs.verdicts import by_rate
from losscheck.judges.options import LEAST_TOKENS
from losscheck.judges.rounding import FAULT_FACTOR, JUMP_RATE, STRAY_RATE, Array
from losscheck.judges.trainer import gaps
from losscheck.judges.trainer.columns import Columns
from losscheck.stats.counts import binomial_at_least

# Gaps are counted beyond each of these numbers of allowances. The model may be a mixture of
# experts, whose logprobs jump, so no single gap fails: their rate must pass twice that of such a
# model's jumps, and a quarter of it with each doubling, which is the heaviest tail that has a
# finite variance. A pass needs a dense model's tail: `STRAY_RATE` where a fault starts, and a tenth
# of it with each doubling.
_LEVELS = 2.0 ** np.arange(6)
_FAILING = FAULT_FACTOR * JUMP_RATE / _LEVELS**2
_PASSING = STRAY_RATE * 10.0 ** (1 - np.arange(6))

PROBABILITIES = (0, 0.001, 0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
_PARTS = 4  # of the positions, with as many tokens in each

# Rounding has no direction, but tokens are drawn where the sampler errs upwards, which gives a mean
# gap of half its variance; a filter or greedy choice adds to that. Four times as much is allowed.
_BY_VARIANCE = 2
# So is this share of the allowance: a logprob that is under half a step from 0 may be rounded to
# it, always upwards, by a third of that half step on average.
LEAN = 1 / 25
_LEAST_IN_A_GROUP = 20
_DOUBT = 1e-3  # a lean that an honest pair shows this rarely does not pass

CLEAR = 2  # deviations of rounding, beyond which a gap's sign is rarely chance
# Drawing by the sampler's values favours a gap of d on its side by exp(d), so under a nat at most
# 73% lean one way. This leaves room for a greedy choice, which favours them more.
_ONE_WAY = 0.85
_USUAL = 1.0  # the median size of a normal gap whose deviation is half as much again as predicted

_UNCERTAIN = math.log(0.9)  # a likelier token's gap is mostly how its value was stored
# Honest gaps grow a little along a sequence, as attention spreads, but not several times over.
_STEEP = 4


@dataclass(frozen=True)
class Sign:
    """One way in which the columns differ."""

    verdict: str  # "fail" or "inconclusive"
    reason: str
    by_size: bool = True  # whether a model that rounds unusually much could give it


def signs_in(columns: Columns, alpha: float) -> list[Sign]:
    """The gravest comes first."""
    sample, alpha = columns.sample(), alpha / 5
    found = [*_in_one_rollout(columns, alpha), *_leans(sample, alpha), *_one_way(sample, alpha)]
    found = [*_by_rates(sample, alpha, ""), *found, *_late(sample, alpha)]
    if (size := usual_size(sample)) > _USUAL and len(sample) >= LEAST_TOKENS:
        found.append(Sign("inconclusive", f"the median gap is {size:.2g} deviations of rounding"))
    return sorted(found, key=lambda sign: sign.verdict != "fail")


def growth(sample: Array) -> list[float]:
    """The usual size of a gap in each part of the positions; nothing if they are too few."""
    parts = [part[part["sampler"] < _UNCERTAIN] for part in _by_position(sample).values()]
    if len(parts) < _PARTS or min(map(len, parts)) < _LEAST_IN_A_GROUP:
        return []
    return [usual_size(part) for part in parts]


def usual_size(sample: Array) -> float:
    """The median gap, in deviations of rounding."""
    rows = sample[np.minimum(sample["sampler"], sample["trainer"]) < _UNCERTAIN]
    sizes = gaps.scaled(rows["sampler"], rows["trainer"], rows["allowance"])
    return float(np.median(sizes)) if len(rows) else 0.0


def by_probability(sample: Array) -> dict[tuple[float, float], Array]:
    """Grouped by both columns alike: going by one would favour the tokens where it errs."""
    middle = np.exp((sample["sampler"] + sample["trainer"]) / 2)
    group = np.digitize(middle, PROBABILITIES[1:-1])
    return {edges: sample[group == at] for at, edges in enumerate(pairwise(PROBABILITIES))}


def _by_position(sample: Array) -> dict[int, Array]:
    starts = np.unique(np.quantile(sample["position"], np.arange(_PARTS) / _PARTS, method="lower"))
    group = np.digitize(sample["position"], starts[1:])
    return {int(start): sample[group == at] for at, start in enumerate(starts)}


def _by_rates(sample: Array, alpha: float, where: str) -> list[Sign]:
    counts = (sample["excess"][:, None] > _LEVELS).sum(0)
    for verdict, rates in (("fail", _FAILING), ("inconclusive", _PASSING)):
        for level, count, rate in zip(_LEVELS, counts, rates, strict=True):
            found = by_rate(count, len(sample), alpha / len(_LEVELS), rate)
            if found == "fail" or (found == verdict and count):
                times = "" if level == 1 else f"{level:g} times "
                reason = (
                    f"{count:,} of {len(sample):,} distinct tokens{where} differ by more than "
                    f"{times}what rounding allows"
                )
                return [Sign(verdict, reason)]
    return []


def _in_one_rollout(columns: Columns, alpha: float) -> Iterator[Sign]:
    for log_e_value, number in columns.worst_lines[:1]:
        if log_e_value - math.log(columns.lines) >= -math.log(alpha):
            yield Sign("fail", f"the gaps in generation {number + 1} are far beyond rounding")


def _late(sample: Array, alpha: float) -> Iterator[Sign]:
    """A fault that builds up along a rollout is diluted by its start."""
    *_, (start, last) = _by_position(sample).items()
    sizes = growth(sample)
    for sign in _by_rates(last, alpha, f" from position {start:,} on") if sizes else ():
        if sign.verdict == "fail":
            yield sign
        elif sizes[-1] > _STEEP * sizes[0] > 0 and sizes[-1] > FAULT_FACTOR:
            times = f"{sizes[-1] / sizes[0]:.1f} times as large as at the start"
            yield Sign("fail", f"{sign.reason}, and gaps there are {times}", by_size=False)


def _one_way(sample: Array, alpha: float) -> Iterator[Sign]:
    """A filter may move only a few tokens, but all in one direction."""
    rows = sample[np.minimum(sample["sampler"], sample["trainer"]) < math.log(0.5)]
    gap = rows["trainer"] - rows["sampler"]
    clear = gap[
        (gaps.scaled(rows["sampler"], rows["trainer"], rows["allowance"]) > CLEAR)
        & (np.abs(gap) < 1)
    ]
    for side, count in (("lower", (clear < 0).sum()), ("higher", (clear > 0).sum())):
        if count and binomial_at_least(count, len(clear), _ONE_WAY) <= alpha / 2:
            reason = (
                f"in {count:,} of {len(clear):,} clear gaps the trainer's logprob is the {side}"
            )
            yield Sign("fail", reason, by_size=False)


def _leans(sample: Array, alpha: float) -> Iterator[Sign]:
    groups = {"on average": sample}
    for (low, high), rows in by_probability(sample).items():
        groups[f"for tokens of probability {low:g} to {high:g}"] = rows
    for start, rows in [*_by_position(sample).items()][-1:]:
        groups[f"from position {start:,} on"] = rows
    for where, rows in groups.items():
        if len(rows) < _LEAST_IN_A_GROUP:
            continue
        limit = FAULT_FACTOR * rows["allowance"]
        gap = (rows["trainer"] - rows["sampler"]).clip(-limit, limit)
        allowed = _BY_VARIANCE * gap.var() + LEAN * rows["allowance"].mean()
        error, beyond = gap.std(ddof=1) / math.sqrt(len(gap)), abs(gap.mean()) - allowed
        for verdict, level in (("fail", alpha), ("inconclusive", _DOUBT)):
            if beyond > error * -stdtrit(len(gap) - 1, level / len(groups) / 2):
                side = "higher" if gap.mean() > 0 else "lower"
                reason = (
                    f"{where} the trainer's logprob is {abs(gap.mean()):.2g} {side} than the "
                    f"sampler's, where rounding explains {allowed:.2g}"
                )
                yield Sign(verdict, reason, by_size=False)
                break
