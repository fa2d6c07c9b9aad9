"""The level of each statistic, far into the tail."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from benchmarks.common import table, write_report
from losscheck.stats import counts, distance, pairs
from losscheck.stats.sequential import RISK

LEVELS = (1e-3, 1e-6, 1e-9)
PROPOSALS = 12_000
Weighed = tuple[NDArray, NDArray]  # p-values, and the probability that each stands for


def importance_sample(
    test: Callable[[NDArray], float], truth: NDArray, samples: int, rng: np.random.Generator
) -> Weighed:
    """Counts from an overdispersed mixture, each part weighed by its likelihood ratio."""
    inflations = 1 + np.array([4, 9, 14]) / np.sqrt(2 * len(truth)) * (1 + 4 / len(truth) ** 0.5)
    priors = [truth * samples / (inflation - 1) for inflation in inflations]
    drawn = np.concatenate(
        [
            rng.multinomial(samples, rng.dirichlet(prior, PROPOSALS // len(priors)))
            for prior in priors
        ]
    )
    proposal = [stats.dirichlet_multinomial.logpmf(drawn, prior, samples) for prior in priors]
    log_ratio = stats.multinomial.logpmf(drawn, samples, truth) - special.logsumexp(proposal, 0)
    return np.array([test(row) for row in drawn]), np.exp(log_ratio) * len(priors) / len(drawn)


def pearson(observed: NDArray, distribution: NDArray) -> float:
    return float(stats.chisquare(observed, distribution * observed.sum()).pvalue)


def each_cell(distribution: NDArray, size: int) -> Weighed:
    """Every count of every cell. The chance that any cell rejects is at most the sum of theirs."""
    p_values, masses = [], []
    for chance, cells in zip(*np.unique(distribution, return_counts=True), strict=True):
        k = np.arange(size + 1)
        k = k[stats.binom.pmf(k, size, chance) > 1e-18]  # the rest is nothing beside 1e-9
        pair = np.array([chance, 1 - chance])
        tails = (counts.cell_tails(np.array([c, size - c]), pair, 0.0)[0] for c in k)
        p_values += [2 * len(distribution) * tail for tail in tails]
        masses += [*cells * stats.binom.pmf(k, size, chance)]
    return np.array(p_values), np.array(masses)


def tail_cases() -> Iterator[tuple[str, str, str, Weighed]]:
    rng = np.random.default_rng(0)
    for size, chance in ((1000, 0.02), (1000, 0.5)):
        distribution, k = np.array([chance, 1 - chance]), np.arange(size + 1)
        outcomes, mass = np.stack([k, size - k], -1), stats.binom.pmf(k, size, chance)
        for name, test in (
            ("G", counts.g_p_value),
            ("Cell", counts.cell_p_value),
            ("Pearson (not used)", pearson),
        ):
            case = f"2 cells, p={chance}, n={size:,}"
            yield (
                name,
                case,
                "exact",
                (np.array([test(row, distribution) for row in outcomes]), mass),
            )
    for cells, size, shape in (
        (8, 160, 0),
        (8, 3500, 0),
        (27, 540, 0),
        (27, 5000, 1),
        (81, 5000, 2),
    ):
        distribution = special.softmax(-shape * np.log(np.arange(1, cells + 1)))
        case = f"{cells} cells, {f'Zipf({shape})' if shape else 'uniform'}, n={size:,}"
        weighed = importance_sample(
            partial(counts.g_p_value, probabilities=distribution), distribution, size, rng
        )
        yield "G", case, "importance sampling", weighed
        yield "Cell", case, "exact upper bound", each_cell(distribution, size)
    distribution, truth = np.full(8, 1 / 8), np.full(8, 1 / 8) + np.tile([0.005, -0.005], 4)
    weighed = importance_sample(
        lambda row: counts.g_p_value(row, distribution, 0.02), truth, 3500, rng
    )
    yield (
        "G with a tolerance",
        "8 cells, true TV = tolerance = 0.02",
        "importance sampling",
        weighed,
    )

    k, distribution = np.arange(1001), np.array([0.3, 0.7])
    p_values = [
        distance.persistence_p_value(np.array([9, 1]), np.array([c, 1000 - c]), distribution, 0)
        for c in k
    ]
    yield (
        "Convergence",
        "p=0.3, n=1,000",
        "exact",
        (np.array(p_values), stats.binom.pmf(k, 1000, 0.3)),
    )

    k, index = np.arange(201), np.arange(600)[:, None]
    p_values = [pairs.dependence(index < 200, (index >= 200 - c) & (index < 500 - c))[0] for c in k]
    yield (
        "Independence",
        "600 pairs",
        "exact",
        (np.array(p_values), stats.hypergeom.pmf(k, 600, 200, 300)),
    )

    grid = np.array(list(itertools.product(range(20, 121), repeat=2)))
    p_values = [
        pairs.difference_p_value(np.array([a, 700 - a]), np.array([b, 700 - b]), np.eye(2), 0)
        for a, b in grid
    ]
    mass = stats.binom.pmf(grid, 700, 0.1).prod(-1)
    yield (
        "Two samples",
        "p=0.1, n=700 a side, counts 20 to 120",
        "exact",
        (np.array(p_values), mass),
    )


def tail_levels() -> str:
    rows = [
        [
            name,
            case,
            method,
            *(f"{mass[p_values <= level].sum() / level:.2g}" for level in LEVELS),
        ]
        for name, case, method, (p_values, mass) in tail_cases()
    ]
    size, k = 3500, np.arange(3501)
    too_low = np.abs(k / size - 0.45) + distance.upper_margin(size, size, RISK) < 0.05
    return "\n\n".join(
        [
            "The true chance of rejecting, divided by the nominal level: 1 or less is valid. "
            f"Importance sampling uses {PROPOSALS:,} overdispersed draws a row.",
            table(["Statistic", "Case", "Method", *(f"At {level:g}" for level in LEVELS)], rows),
            "The upper bound that a pass states, for a true TV of 0.05 on two even cells "
            f"(its worst case) and {size:,} samples, is too low with probability "
            f"{stats.binom.pmf(k, size, 0.5)[too_low].sum():.1g} (exact; allowed {RISK:g}).",
        ]
    )


def main() -> None:
    write_report("calibration", "Levels of the statistics, far into the tail", tail_levels())


if __name__ == "__main__":
    main()
