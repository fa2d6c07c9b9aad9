"""Evidence without a model: the distribution that top logprobs give, the unlisted pooled."""

import math
from collections.abc import Sequence

import numpy as np

from losscheck.judges.sampled.bets import Mask, Trail, record_filtered_out, score_bets
from losscheck.judges.sampled.blocks import Place
from losscheck.judges.sampled.cells import Cells, normalised
from losscheck.judges.sampled.distributions import MOST_NATS, Allowance, filters
from losscheck.judges.sampled.lines import Line, Listing
from losscheck.judges.totals import CandidateTotals
from losscheck.settings import Settings
from losscheck.stats.betting import Floats

READINGS = ("raw", "processed")
"""Logprobs may be taken before the settings are applied, or after."""

_MOST_LISTED = 100
_UNLISTED_NATS = 3.0  # a guess at how far below the list the rest lies; it affects only power
_LEAST_REST = 1e-5  # the rest is 1 less a sum of float32 numbers, so it is never known to be 0


def usable_width(longest: int, longest_so_far: int) -> int:
    """How many entries of a line's lists were there whichever token was chosen.

    Some engines add the chosen token to a list that lacks it, which makes it one longer.
    """
    return min(_MOST_LISTED, longest if longest == longest_so_far - 1 else longest - 1)


def score_listed(
    line: Line, lists: Sequence[Listing | None], width: int, reading: str, allowance: Allowance
) -> tuple[CandidateTotals, Trail]:
    """All that one line says, if `lists` are true and are of the kind that `reading` names."""
    trail, margin = Trail(), allowance.margin
    settings = line.settings if reading == "raw" else Settings()
    listed = enumerate(lists[: len(line.tokens)])
    entries = {at: entry for at, entry in listed if entry and line.generation.is_sampled(at)}
    if not entries or width < 1 or _needs_logits(settings):
        return CandidateTotals(), trail
    places: list[Place] = [(line, index) for index in entries]
    values, chosen = _table(line, entries, width)
    rest = np.maximum(1 - np.exp(values).sum(-1, keepdims=True), _LEAST_REST)
    level = np.maximum(values - values[:, :1], -100) / settings.temperature
    if settings.temperature == 1 and not filters(settings):
        weights = np.concatenate([np.exp(values), rest], -1)
    else:  # the rest's mass is not known, so judge only which of the surely kept tokens came
        weights = np.pad(np.exp(level) * _surely_kept(values, settings, margin), ((0, 0), (0, 1)))
    level = np.concatenate([level, level[:, -1:] - _UNLISTED_NATS], -1)
    rank, temperature = np.arange(width + 1.0), line.settings.temperature
    cells = Cells(normalised(weights), chosen, level=level, rank=rank, temperature=temperature)
    chances = cells.at_chosen(cells.p)
    nats = min(margin * allowance.systematic / settings.temperature, MOST_NATS)
    odds = np.full((len(places), 1), math.exp(nats))
    totals = score_bets({"rank": cells}, places, chances > 0, odds, trail)
    trail.weigh(places, np.where(chances > 0, chances, 1))
    totals.positions = len(places)
    totals.listed = int(((chances > 0) & (chosen < width)).sum())
    if filters(settings):
        beyond = cells.at_chosen(_surely_dropped(values, settings, margin)) > 0
        record_filtered_out(totals, places, beyond, beyond, np.zeros(len(places)))
    return totals, trail


def _needs_logits(settings: Settings) -> bool:
    """Penalties and biases can raise a token from outside the list, or need its raw logit."""
    return bool(settings.reshapes_logits or settings.min_new_tokens)


def _table(line: Line, entries: dict[int, Listing], width: int) -> tuple[Floats, np.ndarray]:
    """The best `width` logprobs of each position, and the chosen token's place among them."""
    values = np.full((len(entries), width), -1e4)
    chosen = np.full(len(entries), width)
    for row, (index, entry) in enumerate(entries.items()):
        ranked = sorted(entry.items(), key=lambda item: (-item[1], item[0]))[:width]
        for place, (token, value) in enumerate(ranked):
            values[row, place] = value
            if token == line.tokens[index]:
                chosen[row] = place
    return np.nan_to_num(values, nan=-1e4).clip(-1e4, 0), chosen


def _surely_kept(values: Floats, settings: Settings, margin: float) -> Mask:
    """The listed tokens that pass the filters in every order, whatever the unlisted ones are."""
    width, level = values.shape[-1], values - values[:, :1]
    passes = np.ones(values.shape, bool)
    if 0 < settings.top_k <= width:
        passes[:, settings.top_k :] = False
    survivors = passes.copy()
    for temperature in (1, settings.temperature):
        survivors &= np.exp((level - margin) / temperature) >= settings.min_p
    passes = survivors.copy()
    if settings.top_p < 1:
        for temperature in (1, settings.temperature):
            distribution = normalised(np.exp(level / temperature) * survivors)
            passes &= (distribution.cumsum(-1) - distribution) * math.exp(
                min(margin / temperature, MOST_NATS)
            ) < settings.top_p
    # A token that ties with the first one out, or with the end of the list, may lose its place.
    first_out = np.where(passes, -np.inf, values).max(-1, keepdims=True)
    return passes & (values - margin > np.maximum(first_out, values[:, -1:]))


def _surely_dropped(values: Floats, settings: Settings, margin: float) -> Floats:
    """`[T, width + 1]`: 1 on the cells that no order of the filters lets through."""
    width = values.shape[-1]
    raised = np.concatenate([values, values[:, -1:]], -1) + margin
    dropped = np.zeros(raised.shape, bool)
    if 0 < settings.top_k <= width:
        dropped |= raised < values[:, settings.top_k - 1, None]
    dropped |= np.exp((raised - values[:, :1]) / max(1, settings.temperature)) < settings.min_p
    if settings.top_p < 1 and settings.temperature <= 1:  # a higher one widens the nucleus
        above = (np.exp(values)[:, None] * (values[:, None] > raised[..., None])).sum(-1)
        dropped |= above * math.exp(-margin) > settings.top_p
    return dropped.astype(np.float64)
