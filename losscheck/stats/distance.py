"""Total variation (TV) between a sample and a known distribution, and bounds on the true TV."""

import math

import numpy as np
from numpy.typing import NDArray

from losscheck.stats.counts import binomial_at_least


def total_variation(first: NDArray, second: NDArray) -> float:
    return float(np.abs(first - second).sum() / 2)


def sampling_noise(probabilities: NDArray, samples: int) -> float:
    """About the TV that a sample of this size from the right distribution shows."""
    spread = np.sqrt((probabilities * (1 - probabilities)).clip(min=0) / (2 * math.pi * samples))
    return float(np.minimum(spread, probabilities).sum())


def upper_margin(samples: int, planned: int, risk: float) -> float:
    """What to add to the observed TV to bound the true one, at every sample size at once.

    The true TV is the excess mass of one fixed set of cells, and the observed TV is at least that
    set's observed excess. So Hoeffding's bound for a single frequency is enough. This is its
    form for all sizes together (by Ville's inequality), which is tightest at `planned`.
    """
    return math.sqrt(math.log(1 / risk) / (8 * planned)) * (1 + planned / samples)


def samples_to_rule_out(probabilities: NDArray, distance: float, risk: float) -> int:
    """About how many unbiased samples bring the upper bound down to `distance`."""
    samples = math.ceil(math.log(1 / risk) / (2 * distance**2))
    while sampling_noise(probabilities, samples) + upper_margin(samples, samples, risk) > distance:
        samples = math.ceil(samples * 1.05)
    return samples


def lower_bound(counts: NDArray, probabilities: NDArray, risk: float) -> float:
    """A lower bound on the true TV: Hoeffding's bound for every set of cells at once."""
    samples = counts.sum()
    margin = math.sqrt((len(counts) * math.log(2) + math.log(1 / risk)) / (2 * samples))
    return max(0.0, total_variation(counts / samples, probabilities) - margin)


def persistence_p_value(
    earlier: NDArray, later: NDArray, probabilities: NDArray, tolerance: float
) -> float:
    """The test of convergence: do the cells in excess so far stay in excess in new samples?

    Noise does not repeat, and a bias does. `later` shares no sample with `earlier`, so the exact
    binomial distribution holds.
    """
    excess = earlier > probabilities * earlier.sum()
    chance = min(1.0, probabilities[excess].sum() + tolerance)
    return float(binomial_at_least(later[excess].sum(), int(later.sum()), chance))
