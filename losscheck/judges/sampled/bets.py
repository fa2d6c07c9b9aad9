"""Every bet on a block of tokens, as sums for the totals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise, starmap

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.judges.sampled.alternatives import ALTERNATIVES
from losscheck.judges.sampled.blocks import Place, to_numpy
from losscheck.judges.sampled.cells import VIEWS, Cells
from losscheck.judges.sampled.distributions import TargetDistributions
from losscheck.judges.sampled.positions import kinds_of
from losscheck.judges.sums import Example, Occurrences
from losscheck.judges.totals import (
    BetTotals,
    CandidateTotals,
    Drift,
    Peaks,
    SupportTotals,
    TokenTotals,
)
from losscheck.stats.betting import Floats, summed_log_payoffs

Mask = NDArray[np.bool_]
Runs = dict[int, slice]
"""The rows of each line in a block."""

# The subject may round this many times worse than the low-precision copy before it is blamed.
LOW_PRECISION_FACTOR = 2

# The share of tokens that may go anywhere, beside what the low-precision copy shows. Its escapes
# from top_p, and the jumps of a mixture of experts, are too rare and too large to average well.
STRAY_RATE = 1e-3

_CACHED_WEIGHTS = 2**16  # worked on at once, so that they stay in a CPU's cache
_COLUMNS = {view: [j for j, a in enumerate(ALTERNATIVES) if a.view == view] for view in VIEWS}


@dataclass(frozen=True)
class Trail:
    """What carries over from one block of a line to the next, under one candidate distribution."""

    quantiles: dict[tuple[str, int], float] = field(default_factory=dict)
    log_chances: dict[int, float] = field(default_factory=dict)  # of each line so far

    def follow(self, view: str, cells: Cells, runs: Runs) -> Cells:
        """`cells`, with the quantile of the token before each."""
        quantiles = cells.at_chosen(cells.quantile)
        previous = np.roll(quantiles, 1)
        for number, rows in runs.items():
            previous[rows.start] = self.quantiles.get((view, number), 0.5)
            self.quantiles[view, number] = quantiles[rows.stop - 1]
        return replace(cells, previous=previous[:, None])

    def weigh(self, places: Sequence[Place], chances: Floats) -> None:
        values = np.log(chances.clip(min=1e-30))
        for number, rows in _runs(places).items():
            self.log_chances[number] = self.log_chances.get(number, 0.0) + values[rows].sum()


def _runs(places: Sequence[Place]) -> Runs:
    stops = {line.number: row + 1 for row, (line, _) in enumerate(places)}
    return dict(zip(stops, starmap(slice, pairwise([0, *stops.values()])), strict=True))


def score_block(
    distributions: TargetDistributions, trail: Trail, router: bool = False
) -> CandidateTotals:
    """All that a scored block says about the distribution and the support."""
    block = distributions.block
    chances = to_numpy(distributions.p.gather(-1, block.tokens)[:, 0])
    inside = (chances > 0) & distributions.usable
    low_precision_ps = (
        [low_precision * distributions.kept for low_precision in distributions.low_precision_ps]
        if distributions.filtered
        else distributions.low_precision_ps
    )
    views = {name: pool(distributions, low_precision_ps) for name, pool in VIEWS.items()}
    odds, most = to_numpy(distributions.odds), 1 / STRAY_RATE - 1 if router else None
    totals = score_bets(views, block.places, inside, odds, trail, most)
    counts = _count_tokens(distributions, low_precision_ps, inside & block.fresh)
    totals.distinct_bets.by_token = counts
    if not low_precision_ps:  # the slack is the worst case, which holds for a repeated prefix too
        every = counts if block.fresh.all() else _count_tokens(distributions, [], inside)
        totals.bets.by_token = every
    trail.weigh(block.places, chances)
    if distributions.filtered or not inside.all():
        count_filtered_out(totals, distributions)
    if distributions.filtered and low_precision_ps:
        escapes = torch.stack(
            [1 - low_precision.sum(-1) for low_precision in low_precision_ps]
        ).amax(0)
        totals.distinct_support.measured = float(to_numpy(escapes).clip(min=0)[block.fresh].sum())
    return totals


def score_bets(
    views: Mapping[str, Cells],
    places: Sequence[Place],
    inside: Mask,
    odds: Floats,
    trail: Trail,
    most: float | None = None,
) -> CandidateTotals:
    """Each bet's log e-value on the rows `inside`, over all of them and over distinct prefixes.

    Rounding is taken to give any distribution within `odds` of p. No token gains more than `most`,
    so that a bet on rare tokens wins only if they come more often than once in that many.
    """
    terms, runs = np.zeros((5, len(ALTERNATIVES), len(places))), _runs(places)
    for view, cells in views.items():
        _fill_terms(terms, trail.follow(view, cells, runs), _COLUMNS[view], odds[:, 0], most)
    excess, distance, bound, drift = *terms[:3], terms[3:]
    fresh = np.array([line.fresh[index] for line, index in places])
    kinds = {kind: rows & inside for kind, rows in kinds_of(places).items()}
    kinds = {"all": inside} | {kind: rows for kind, rows in kinds.items() if rows.any()}
    # Two columns for each kind: all of its rows, and those at distinct prefixes.
    groups = np.column_stack([each for rows in kinds.values() for each in (rows, rows & fresh)])
    counts, groups = groups.sum(0).tolist(), groups.astype(np.float64)
    plain = summed_log_payoffs(excess, groups)
    sums = [plain, plain - summed_log_payoffs(bound, groups)]
    sums += [(each @ groups).T for each in (distance, np.square(excess))]
    bets = [BetTotals(*each) for each in zip(counts, *sums, strict=True)]
    drifts = np.stack([each @ groups[:, 1::2] for each in (drift, np.abs(drift), drift * drift)])
    where = np.array([(line.number, index) for line, index in places]).T
    found = {
        kind: (bets[2 * i], bets[2 * i + 1], Drift(*drifts[..., i]), _peaks(excess, rows, where))
        for i, (kind, rows) in enumerate(kinds.items())
    }
    totals = CandidateTotals(*found.pop("all"))
    totals.by_position = {kind: TokenTotals(*each) for kind, each in found.items()}
    return totals


def _peaks(excess: Floats, rows: Mask, where: Floats) -> Peaks:
    if not rows.any():
        return Peaks()
    best = np.flatnonzero(rows)[excess[:, rows].argmax(-1)]
    return Peaks(np.vstack([excess[np.arange(len(best)), best] + 1, where[:, best]]))


def _fill_terms(
    terms: Floats, cells: Cells, columns: Sequence[int], odds: Floats, most: float | None
) -> None:
    """`[3 + copies, J, T]`. For each alternative r, kept to the cells that p allows: r / p - 1 at
    the chosen cell, the total variation, and the mean of r / p - 1 at worst and for each copy."""
    p, rows = cells.p.T, np.arange(len(cells.p))
    allowed = (p > 0).astype(np.float64)
    inverse = allowed / np.where(p > 0, p, 1)
    weighed = ((j, ALTERNATIVES[j].weights(cells)) for j in columns)
    applying = ((j, weights.T) for j, weights in weighed if weights is not cells.p)
    while some := dict(islice(applying, max(1, _CACHED_WEIGHTS // p.size))):
        gains = np.array([*some.values()], np.float64)
        total = _dot(gains, allowed)
        gains *= inverse
        gains *= 1 / np.where(total > 0, total, 1)[:, None]
        gains -= allowed
        if most:
            gains.clip(max=most, out=gains)
        losses = np.minimum(gains, 0)
        distance = -_dot(losses, p)
        # Rounding can raise winning cells by `odds`, and filter out losing ones near the cutoff.
        worst = (odds - 1) * distance
        if cells.near_cutoff is not None:
            worst -= _dot(losses, cells.near_cutoff.T)
            worst /= np.maximum(1 - cells.near_cutoff.sum(-1), 1e-12)
        drifts = [_dot(gains, each.T) for each in cells.low_precision_ps]
        found = [gains[:, cells.chosen, rows], distance, np.minimum(worst, gains.max(1)), *drifts]
        terms[: len(found), list(some)] = np.where(total > 0, found, 0)


def _dot(stacked: Floats, cells: Floats) -> Floats:
    return np.einsum("jct,ct->jt", stacked, cells)


def _count_tokens(
    distributions: TargetDistributions, low_precision_ps: list[Tensor], rows: Mask
) -> Floats:
    """For each id: how often it came, how often it should have, and what rounding may add."""
    weights = torch.from_numpy(rows).to(distributions.p)
    if low_precision_ps:
        errors = (
            low_precision / low_precision.sum(-1, keepdim=True).clamp(min=1e-30) - distributions.p
            for low_precision in low_precision_ps
        )
        slack = (
            LOW_PRECISION_FACTOR * weights @ torch.stack([error.abs_() for error in errors]).amax(0)
        )
    elif distributions.near_cutoff is None:
        slack = (weights * (distributions.odds[:, 0] - 1)) @ distributions.p
    else:
        growth = distributions.odds[:, 0] / (1 - distributions.near_cutoff.sum(-1)).clamp(min=1e-3)
        slack = (weights * (growth - 1)) @ distributions.p + weights @ distributions.near_cutoff
    seen = torch.zeros_like(slack).index_add_(0, distributions.block.tokens[:, 0], weights)
    return to_numpy(torch.stack([seen, weights @ distributions.p, slack]))


def count_filtered_out(totals: CandidateTotals, distributions: TargetDistributions) -> None:
    """Tokens that the settings forbid: all of them, and those that rounding cannot explain."""
    block = distributions.block
    outside = to_numpy(distributions.kept.gather(-1, block.tokens)[:, 0]) == 0
    beyond = to_numpy((distributions.logits.gather(-1, block.tokens) < distributions.floor)[:, 0])
    least, kept, most = (to_numpy(mass) for mass in distributions.mass_range)
    allowed = to_numpy(distributions.odds[:, 0]) * (most - kept).clip(min=0) / least.clip(min=1e-12)
    record_filtered_out(totals, block.places, outside, beyond, allowed.clip(max=1))
    if block.settings.grammar:
        totals.illegal = int(distributions.logits.gather(-1, block.tokens).isinf().sum())


def record_filtered_out(
    totals: CandidateTotals, places: Sequence[Place], outside: Mask, beyond: Mask, allowed: Floats
) -> None:
    counted = np.array([line.counted for line, _ in places])
    fresh = np.array([line.fresh[index] for line, index in places])

    def over(rows: Mask) -> SupportTotals:
        return SupportTotals(
            tokens=int(rows.sum()),
            outside=int(outside[rows].sum()),
            beyond=int(beyond[rows].sum()),
            worst_case=float(allowed[rows].sum()),
        )

    def first(rows: Mask) -> Example | None:
        if not rows.any():
            return None
        line, index = places[int(rows.argmax())]
        stated = ", ".join(f"{key}={value}" for key, value in line.settings.active().items())
        stated += (" and " if stated else "") + "its grammar" if line.settings.grammar else ""
        text = f"id {line.tokens[index]} has probability 0 under {stated or 'the model'}"
        return line.example(index, text, expected=0.0)

    totals.support, totals.distinct_support = over(counted), over(counted & fresh)
    totals.impossible = Occurrences(int(beyond.sum()), first(beyond))
    totals.first_outside = first(outside)
