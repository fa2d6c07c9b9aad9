"""Tests of counts against known probabilities, valid far into the tail.

With a `tolerance`, the null hypothesis is every distribution within that total variation.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

Floats = NDArray[np.float64]

# Pearson's statistic over cells that expect 5 rejects tens of times too often at a level of 1e-6.
# The G form with Williams' correction, over cells that expect 20, stays within a factor of 5.
# reports/calibration.md measures the level of each test here.
MIN_EXPECTED = 20
SAFETY = 5


def fit_p_value(counts: ArrayLike, probabilities: ArrayLike, tolerance: float = 0.0) -> float:
    """The p-value of both tests together: one sees a spread bias, the other a single cell."""
    spread = g_p_value(counts, probabilities, tolerance)
    return min(1.0, 2 * min(spread, cell_p_value(counts, probabilities, tolerance)))


def g_p_value(counts: ArrayLike, probabilities: ArrayLike, tolerance: float = 0.0) -> float:
    """Chi-square in its G form, against the distribution within `tolerance` that fits best."""
    observed, expected = pool(np.asarray(counts, float), np.asarray(probabilities, float))
    samples, cells = observed.sum(), len(observed)
    if cells < 2:
        return 1.0
    nearest = _nearest_within(observed / samples, expected, tolerance)
    g = 2 * special.kl_div(observed, samples * nearest).sum()
    williams = 1 + ((1 / expected).sum() - 1) / (6 * samples * (cells - 1))
    return min(1.0, SAFETY * float(special.chdtrc(cells - 1, max(g, 0) / williams)))


def samples_to_reject(cells: int, distance: float, level: float, power: float) -> int:
    """With so many, `fit_p_value` falls below `level` for any bias of this total variation.

    G is then a noncentral chi-square, shifted by twice the samples times the divergence. By
    Pinsker's inequality, the divergence is at least twice the square of `distance`.
    """
    freedom = max(cells - 1, 1)
    shift = special.chndtrinc(special.chdtri(freedom, level / (2 * SAFETY)), freedom, 1 - power)
    return math.ceil(shift / (4 * distance**2))


def cell_p_value(counts: ArrayLike, probabilities: ArrayLike, tolerance: float = 0.0) -> float:
    """The most surprising cell by the exact binomial test, allowing for having seen them all."""
    counts, probabilities = np.asarray(counts), np.asarray(probabilities, float)
    return min(1.0, 2 * len(counts) * float(cell_tails(counts, probabilities, tolerance).min()))


def cell_tails(counts: NDArray, probabilities: Floats, tolerance: float) -> Floats:
    """For each cell, the chance of a count as far out as its own, on the side where it fell."""
    samples = int(counts.sum())
    high, low = np.minimum(probabilities + tolerance, 1), probabilities - tolerance
    over = counts > samples * high
    under = (counts < samples * low) & (samples * low > 1)  # below that, no count is surprising
    tails = np.ones(len(counts))
    tails[over] = binomial_at_least(counts[over], samples, high[over])
    tails[under] = binomial_at_least(samples - counts[under], samples, 1 - low[under].clip(max=1))
    return tails


def binomial_at_least(count: ArrayLike, samples: int, chance: ArrayLike) -> Floats:
    count = np.asarray(count, float)
    return np.where(
        count > 0, special.betainc(np.maximum(count, 1), samples - count + 1, chance), 1
    )


def pool(counts: Floats, probabilities: Floats) -> tuple[Floats, Floats]:
    """Merge the least likely cells, neighbour with neighbour, until each expects enough."""
    samples = counts.sum()
    if samples < 2 * MIN_EXPECTED:
        return counts.sum(keepdims=True), probabilities.sum(keepdims=True)
    order = np.argsort(probabilities, kind="stable")
    expected = np.cumsum(probabilities[order]) * samples
    starts, spent = [0], 0.0
    while True:
        end = int(np.searchsorted(expected, spent + MIN_EXPECTED)) + 1
        if end >= len(order) or expected[-1] - expected[end - 1] < MIN_EXPECTED:
            break
        starts.append(end)
        spent = expected[end - 1]
    return np.add.reduceat(counts[order], starts), np.add.reduceat(probabilities[order], starts)


def _nearest_within(observed: Floats, expected: Floats, tolerance: float) -> Floats:
    """The most likely distribution for `observed` among those within `tolerance` of `expected`.

    It moves that much mass from the cells with the lowest ratio of observed to expected to those
    with the highest, levelling the ratio among each.
    """
    if tolerance == 0:
        return expected
    if np.abs(observed - expected).sum() / 2 <= tolerance:
        return observed
    order = np.argsort(observed / expected)
    rising, falling = (
        (observed[order], expected[order]),
        (observed[order[::-1]], expected[order[::-1]]),
    )
    highest = (np.cumsum(falling[0]) / (np.cumsum(falling[1]) + tolerance)).max()
    left = np.cumsum(rising[1]) - tolerance
    lowest = (np.cumsum(rising[0])[left > 0] / left[left > 0]).min()
    if lowest == 0:  # cells that were never seen give up all the mass, in any proportion
        unseen = observed == 0
        lowered = np.where(unseen, expected * (1 - tolerance / expected[unseen].sum()), expected)
    else:
        lowered = np.minimum(expected, observed / lowest)
    return np.maximum(lowered, observed / highest)
