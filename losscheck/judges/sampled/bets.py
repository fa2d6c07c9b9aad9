"""Every bet on a block of tokens, as sums for the totals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.judges.sampled.alternatives import ALTERNATIVES
from losscheck.judges.sampled.blocks import Place, to_numpy
from losscheck.judges.sampled.cells import VIEWS, Cells
from losscheck.judges.sampled.distributions import TargetDistributions
from losscheck.judges.sums import Example, Occurrences
from losscheck.judges.totals import BetTotals, CandidateTotals, Drift, SupportTotals
from losscheck.stats.betting import Floats, log_payoffs

Mask = NDArray[np.bool_]

# The subject may round this many times worse than the low-precision copy before it is blamed.
LOW_PRECISION_FACTOR = 2


@dataclass(frozen=True)
class Trail:
    """What carries over from one block of a line to the next, under one candidate distribution."""

    quantiles: dict[tuple[str, int], float] = field(default_factory=dict)
    log_chances: dict[int, float] = field(default_factory=dict)  # of each line so far

    def follow(self, view: str, cells: Cells, places: Sequence[Place]) -> Cells:
        """`cells`, with the quantile of the token before each."""
        previous = []
        for (line, _), quantile in zip(places, cells.at_chosen(cells.quantile), strict=True):
            previous.append([self.quantiles.get((view, line.number), 0.5)])
            self.quantiles[view, line.number] = quantile
        return replace(cells, previous=np.array(previous))

    def weigh(self, places: Sequence[Place], chances: Floats) -> None:
        for (line, _), value in zip(places, np.log(chances.clip(min=1e-30)), strict=True):
            self.log_chances[line.number] = self.log_chances.get(line.number, 0.0) + value


def score_block(distributions: TargetDistributions, trail: Trail) -> CandidateTotals:
    """All that a scored block says about the distribution and the support."""
    block = distributions.block
    chances = to_numpy(distributions.p.gather(-1, block.tokens)[:, 0])
    inside = chances > 0
    low_precision_ps = (
        [low_precision * distributions.kept for low_precision in distributions.low_precision_ps]
        if distributions.filtered
        else distributions.low_precision_ps
    )
    views = {name: pool(distributions, low_precision_ps) for name, pool in VIEWS.items()}
    totals = score_bets(views, block.places, inside, to_numpy(distributions.odds), trail)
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
) -> CandidateTotals:
    """Each bet's log e-value on the rows `inside`, over all of them and over distinct prefixes.

    Rounding is taken to give any distribution within `odds` of p.
    """
    excess, distance, bound = np.zeros((3, len(places), len(ALTERNATIVES)))
    drift = np.zeros((2, *excess.shape))
    for view, cells in views.items():
        columns = [j for j, each in enumerate(ALTERNATIVES) if each.view == view]
        cells = trail.follow(view, cells, places)
        terms = _terms(cells, columns, odds)
        excess[:, columns], distance[:, columns], bound[:, columns] = terms[:3]
        if cells.low_precision_ps:
            drift[:, :, columns] = terms[3:]
    plain = log_payoffs(excess)
    bounded = plain - log_payoffs(bound)
    fresh = np.array([line.fresh[index] for line, index in places])

    def over(rows: Mask) -> BetTotals:
        return BetTotals(
            tokens=int(rows.sum()),
            plain=plain[rows].sum(0),
            bounded=bounded[rows].sum(0),
            distance=distance[rows].sum(0),
            variance=np.square(excess[rows]).sum(0),
        )

    drift = drift[:, inside & fresh]
    return CandidateTotals(
        bets=over(inside),
        distinct_bets=over(inside & fresh),
        drift=Drift(drift.sum(1), np.abs(drift).sum(1), np.square(drift).sum(1)),
    )


def _terms(cells: Cells, columns: Sequence[int], odds: Floats) -> Floats:
    """`[3 + copies, T, J]`. For each alternative r, kept to the cells that p allows: r / p - 1 at
    the chosen cell, the total variation, and the mean of r / p - 1 at worst and for each copy."""
    allowed = (cells.p > 0).astype(np.float64)
    inverse = allowed / np.where(cells.p > 0, cells.p, 1)
    near_cutoff = np.zeros_like(cells.p) if cells.near_cutoff is None else cells.near_cutoff
    sure = np.maximum(1 - near_cutoff.sum(-1), 1e-12)
    terms = np.zeros((3 + len(cells.low_precision_ps), len(cells.p), len(columns)))
    for column, j in enumerate(columns):
        weights = ALTERNATIVES[j].weights(cells)
        if weights is cells.p:  # it does not apply here
            continue
        total = _dot(weights, allowed)
        gains = weights * inverse
        gains /= np.where(total > 0, total, 1)[:, None]
        gains -= allowed
        losses = np.minimum(gains, 0)
        distance = -_dot(losses, cells.p)
        # Rounding can raise winning cells by `odds`, and filter out losing ones near the cutoff.
        worst = ((odds[:, 0] - 1) * distance - _dot(losses, near_cutoff)) / sure
        drifts = [_dot(gains, low_precision) for low_precision in cells.low_precision_ps]
        found = [cells.at_chosen(gains), distance, np.minimum(worst, gains.max(-1)), *drifts]
        terms[..., column] = np.where(total > 0, found, 0)
    return terms


def _dot(first: NDArray[np.floating], second: NDArray[np.floating]) -> Floats:
    return np.einsum("tc,tc->t", first, second)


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
        line, index = places[rows.argmax()]
        stated = ", ".join(f"{key}={value}" for key, value in line.settings.active().items())
        text = f"id {line.tokens[index]} has probability 0 under {stated or 'the model'}"
        return line.example(index, text, expected=0.0)

    totals.support, totals.distinct_support = over(counted), over(counted & fresh)
    totals.impossible = Occurrences(int(beyond.sum()), first(beyond))
    totals.first_outside = first(outside)
