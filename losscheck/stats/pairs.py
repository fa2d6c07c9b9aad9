"""Tests on two samples, of which neither has a known distribution."""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from losscheck.stats.counts import binomial_at_least


def dependence(first: NDArray, second: NDArray) -> tuple[float, float]:
    """Whether paired rows of yes/no features `[N, F]` are independent.

    Returns a p-value, from Fisher's exact test on each pair of features, and the correlation of
    the pair that gave it.
    """
    samples = len(first)
    log_factorial = special.gammaln(np.arange(samples + 1) + 1)

    def log_choose(n: int, k: NDArray | int) -> NDArray:
        return log_factorial[n] - log_factorial[k] - log_factorial[n - k]

    best = (1.0, 0.0)
    for x in first.T:
        for y in second.T:
            a, b, both = int(x.sum()), int(y.sum()), int((x & y).sum())
            if a in (0, samples) or b in (0, samples):
                continue
            k = np.arange(max(0, a + b - samples), min(a, b) + 1)
            mass = np.exp(
                log_choose(a, k) + log_choose(samples - a, b - k) - log_choose(samples, b)
            )
            tail = float(min(mass[k >= both].sum(), mass[k <= both].sum()))
            best = min(best, (tail, float(np.corrcoef(x, y)[0, 1])))
    return min(1.0, 2 * first.shape[1] * second.shape[1] * best[0]), best[1]


def difference_p_value(first: NDArray, second: NDArray, sets: NDArray, tolerance: float) -> float:
    """Whether two equally large samples, as counts, differ on any of the `sets [S, cells]`.

    Given the total in a set, each of its members comes from either sample as by a fair coin, or
    more evenly still. A difference of `tolerance` is first taken off the larger count.
    """
    a, b = sets @ first, sets @ second
    gap = np.maximum(np.abs(a - b) - np.ceil(tolerance * first.sum() - 0.5), 0)
    tails = [
        float(binomial_at_least((total + excess) // 2, int(total), 0.5))
        for total, excess in zip(a + b, gap, strict=True)
    ]
    return min(1.0, 2 * len(sets) * min(tails))
