"""E-values: likelihood ratios against the distribution that the tokens should follow.

Under that distribution an e-value has mean at most 1 at any stopping time, so it reaches 1/alpha
with chance at most alpha (Ville's inequality). Log e-values are in nats, and add over tokens.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import logsumexp

Floats = NDArray[np.float64]

# A bet that a fraction s of the tokens follow r has the e-value ((1 - s) p + s r) / p. A fraction
# off by the fourth root of 2 loses under 4% of the growth, and the lowest suits a fault in one
# token of a thousand.
FRACTIONS = np.sort([*2.0 ** -np.arange(0, 10.1, 0.5), 0.9])

# Log odds ratios for bets on counts, from a 6% excess to a 3,000-fold one.
_TILTS = 2.0 ** np.arange(-4, 3.1, 0.5)
_SPARSE_TILTS = _TILTS[2::2]

_NO_GAIN = 1e-12  # what rounding leaves of an alternative that is p itself
_CACHED_VALUES = 8192  # whose payoffs fit a CPU's cache
_LARGEST_EXPONENT = 500.0
_LEAST = 1e-30  # the least e-value of one token, so that sums stay finite


def log_payoffs(excess: Floats) -> Floats:
    """`[..., FRACTIONS]`: the log e-values of a token for which r / p - 1 is `excess`."""
    payoffs = excess.reshape(-1) * FRACTIONS[:, None].astype(excess.dtype)
    with np.errstate(divide="ignore"):
        np.log1p(payoffs, out=payoffs)
    np.maximum(payoffs[-1], math.log(_LEAST), out=payoffs[-1])  # only a fraction of 1 can lose all
    return np.moveaxis(payoffs.reshape(-1, *excess.shape), 0, -1)


def summed_log_payoffs(excess: Floats, groups: Floats) -> Floats:
    """`[G, J, FRACTIONS]`: the `log_payoffs` of `excess [J, T]`, over `groups [T, G]` of tokens.

    It works in float32, which is off by about a millionth of the sum.
    """
    sums = np.zeros((len(FRACTIONS), len(excess), groups.shape[-1]))
    used = np.flatnonzero(np.abs(excess).max(-1) > _NO_GAIN)
    narrow: NDArray[Any] = excess.clip(max=1 / _LEAST).astype(np.float32)
    weights = groups.astype(np.float32)
    step = max(1, _CACHED_VALUES // len(groups))
    for start in range(0, len(used), step):
        bets = used[start : start + step]
        payoffs = np.moveaxis(log_payoffs(narrow[bets]), -1, 0).reshape(-1, len(groups))
        sums[:, bets] = (payoffs @ weights).reshape(len(FRACTIONS), len(bets), -1)
    return sums.T


def log_mean(log_e_values: ArrayLike, axis: int = -1) -> Floats:
    """The log e-value of an even mixture of the bets along `axis`."""
    log_e_values = np.asarray(log_e_values)
    return logsumexp(log_e_values, axis) - math.log(log_e_values.shape[axis])


def largest_fraction(log_e_values: Floats, risk: float) -> Floats:
    """For each row of `log_e_values [J, FRACTIONS]`, the most of r that the truth can hold.

    A fraction is ruled out once the tokens are 1/risk times likelier under a mixture of fractions,
    half of it at zero. The log e-value is concave in the fraction, so it lies under the extension
    of every chord. The answer is infinite where even r itself is not ruled out.
    """
    level = np.logaddexp(0, log_mean(log_e_values)) + math.log(risk / 2)
    slope = np.diff(log_e_values, prepend=0) / np.diff(FRACTIONS, prepend=0)
    room = np.maximum(log_e_values - level[:, None], 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        crossing = np.where(slope < 0, FRACTIONS - room / slope, np.inf).min(-1)
    return np.where(crossing <= 1, crossing, np.inf)


def excess_log_e_value(count: float, allowed: float) -> float:
    """Evidence that `count` events are more than chances that add up to `allowed` can give."""
    return float(log_mean(_TILTS * count - np.expm1(_TILTS) * allowed))


def largest_expectation(count: float, risk: float) -> float:
    """The most that the chances of `count` events can add up to."""
    bounds = (_TILTS * count + math.log(len(_TILTS) / risk)) / -np.expm1(-_TILTS)
    return float(bounds.min())


def count_log_e_values(counts: Floats, least: Floats, most: Floats) -> Floats:
    """`[tilts, events]`: evidence that each exclusive event's expectation is out of its range."""
    tilts = _SPARSE_TILTS[:, None]
    over = tilts * counts - np.expm1(tilts) * most
    under = -tilts * counts - np.expm1(-tilts) * least
    return np.logaddexp(over, under) - math.log(2)


def joint_log_e_value(log_e_values: Floats) -> float:
    """Evidence from `count_log_e_values` that any event is off, whether one is or nearly all are.

    Those bets may be multiplied, because each token is one of the events at most.
    """
    capped = np.minimum(log_e_values, _LARGEST_EXPONENT)
    gains = np.expm1(capped)
    shares = np.geomspace(min(1 / log_e_values.shape[-1], 0.5), 0.9, 5)
    products = [
        np.log1p(share * gains).sum(-1) + (log_e_values - capped).sum(-1) for share in shares
    ]
    return float(log_mean(np.ravel(products)))
