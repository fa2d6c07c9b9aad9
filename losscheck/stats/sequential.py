"""Sampling until the answer is known, within one error budget."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from numpy.typing import NDArray

from losscheck.stats.counts import fit_p_value, samples_to_reject
from losscheck.stats.distance import (
    persistence_p_value,
    sampling_noise,
    total_variation,
    upper_margin,
)

# The chance that the bound stated by a pass is too low. Dividing it by 1,000 again would take
# about half as many samples more, in every scenario.
RISK = 1e-3

# A run that could pass goes on while its p-value is below this. One correct scenario in a
# thousand then pays for more samples, and a bias just under the resolution is still found.
SUSPICION = 1e-3

# The sample sizes at which to look, as multiples of the planned one. A gross fault ends at the
# first; a correct subject nearly always at 1 or 1.25.
_LOOKS = (1 / 32, 1 / 8, 1 / 2, 1, 1.25, 1.6, 2, 3, 4, 6, 8)


@dataclass(frozen=True)
class Tally:
    """Counts over cells whose probabilities are known."""

    name: str
    counts: NDArray
    probabilities: NDArray
    tolerance: float
    bounds: bool = False  # whether a pass must rule out a TV over these cells

    @property
    def mergeable(self) -> bool:
        """Whether it is small enough to send from a shard; a real vocabulary's is not."""
        return len(self.counts) <= 4096

    @property
    def samples(self) -> int:
        return int(self.counts.sum())

    @property
    def distance(self) -> float:
        return total_variation(self.counts / max(self.samples, 1), self.probabilities)


@dataclass(frozen=True)
class Look:
    """What the samples so far say of one candidate distribution."""

    p_value: float
    worst: Tally  # the tally that gave the p-value
    widest: Tally  # of those that bound, the one furthest from its distribution
    upper: float
    tallies: Sequence[Tally]

    @property
    def noise(self) -> float:
        return sampling_noise(self.widest.probabilities, max(self.widest.samples, 1))


@dataclass(frozen=True)
class Decision:
    verdict: Literal["pass", "fail", "inconclusive"]
    distribution: str  # the candidate that fits best
    unrefuted: list[str]
    looks: list[Look] = field(repr=False)


def look_at(tallies: Sequence[Tally], earlier: Sequence[Tally], planned: int) -> Look:
    """Judge `tallies`, of which `earlier` (if any) are the same at a smaller sample size."""
    tests = [(fit_p_value(t.counts, t.probabilities, t.tolerance), t) for t in tallies]
    # By name: a rare group of tokens may first get a tally at a later look.
    by_name = {tally.name: tally for tally in earlier}
    for now in tallies:
        if now.bounds and (before := by_name.get(now.name)):
            new = now.counts - before.counts
            p_value = persistence_p_value(before.counts, new, now.probabilities, now.tolerance)
            tests.append((p_value, now))
    p_value, worst = min(tests, key=lambda test: test[0])
    widest = max((tally for tally in tallies if tally.bounds), key=lambda tally: tally.distance)
    upper = widest.distance + upper_margin(max(widest.samples, 1), planned, RISK)
    return Look(min(1.0, p_value * len(tests)), worst, widest, min(1.0, upper), tallies)


def look_sizes(planned: int, most: int | None) -> list[int]:
    most = most or math.ceil(planned * _LOOKS[-1])
    sizes = [math.ceil(planned * share) for share in _LOOKS]
    return [*(size for size in sizes if size < most), most]


def further_looks(sizes: Sequence[int], planned: int, further: int, most: int | None) -> list[int]:
    """`sizes` as far as `planned`, so that a plain fault ends as soon, and then on to `further`."""
    last = max(2 * further, sizes[-1])  # a suspect gets twice what should already convict it
    later = look_sizes(further, min(last, most or last))
    return [*(size for size in sizes if size <= planned), *(s for s in later if s > planned)]


def samples_to_refute(cells: int, distance: float, tallies: int, alpha: float, power: float) -> int:
    """With so many, `decide` fails a bias of this TV in one of its `tallies`, over `cells`."""
    tests = (tallies + 1) * 2 * len(_LOOKS)  # at most: with persistence, and with `further_looks`
    return samples_to_reject(cells, distance, alpha / tests, power)


def decide(
    tallies_at: Callable[[int], Mapping[str, Sequence[Tally]]],
    sizes: Sequence[int],
    planned: int,
    alpha: float,
    resolution: float,
) -> Decision:
    """Look at growing samples until every candidate is refuted, or one is close enough.

    `tallies_at(n)` samples up to size n, and tallies the sample against each candidate. Each look
    gets an equal share of `alpha`. A fail needs the true distribution refuted, so having several
    candidates costs nothing.
    """
    looks: dict[str, list[Look]] = {}
    earlier: Mapping[str, Sequence[Tally]] = {}
    refuted: set[str] = set()
    for size in sizes:
        current = tallies_at(size)
        for distribution, tallies in current.items():
            looks.setdefault(distribution, []).append(
                look_at(tallies, earlier.get(distribution, ()), planned)
            )
            if looks[distribution][-1].p_value <= alpha / len(sizes):
                refuted.add(distribution)
        earlier = current
        left = [distribution for distribution in current if distribution not in refuted]
        best = min(left or current, key=lambda distribution: looks[distribution][-1].upper)
        if not left:
            return Decision("fail", best, [], looks[best])
        last = looks[best][-1]
        close = all(looks[distribution][-1].upper <= resolution for distribution in left)
        settled = close and size >= planned and last.p_value > SUSPICION
        if last.upper <= resolution and (settled or size == sizes[-1]):
            return Decision("pass", best, left, looks[best])
    return Decision("inconclusive", best, left, looks[best])
