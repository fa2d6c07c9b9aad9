"""The conventions for a token's rank, and reported ranks against logprobs and the model."""

from dataclasses import dataclass

import numpy as np
import torch

from losscheck.judges.logprobs.structure import entry_at, logprob_at
from losscheck.judges.sampled.blocks import to_numpy
from losscheck.judges.sampled.distributions import TargetDistributions
from losscheck.judges.sampled.lines import Line, Listing, listings
from losscheck.judges.sums import Occurrences
from losscheck.judges.totals import RankFit, RankTotals


@dataclass(frozen=True)
class Convention:
    rule: str  # ">", ">=" or "sort position"
    base: int  # the rank of a best token that ties with none

    def __str__(self) -> str:
        return f"{self.rule}, from {self.base}"

    def span(self, above: int, ties: int) -> tuple[int, int]:
        """The lowest and highest rank of a token with `above` better ones and `ties` equal."""
        first = above + self.base
        return first + ties * (self.rule == ">="), first + ties * (self.rule != ">")


CONVENTIONS = [Convention(rule, base) for base in (1, 0) for rule in (">", ">=", "sort position")]


def record_listed_ranks(totals: RankTotals, line: Line) -> None:
    """Hold each rank to the token's place among its own alternatives."""
    generation = line.generation
    lists = listings(generation)[1]
    for index, token in enumerate(line.tokens):
        rank, entry = entry_at(generation.ranks, index), entry_at(lists, index)
        if rank is None:
            continue
        value = (entry or {}).get(token, logprob_at(generation, index))
        if not entry or value is None:
            continue
        above = sum(other > value for other in entry.values())
        ties = sum(other == value for key, other in entry.items() if key != token)
        totals.listed += 1
        totals.tied += ties > 0
        for convention in CONVENTIONS:
            fit = totals.fits.setdefault(str(convention), RankFit())
            low, high = convention.span(above, ties)
            if convention.rule == "sort position" and _keeps_its_place(token, entry):
                low = high = list(entry).index(token) + convention.base
            # At the end of the list, tokens that were cut off may tie with it or beat it.
            if rank < low or (rank > high and value > min(entry.values())):
                text = f"the rank is {rank}, with {above} better alternatives and {ties} equal"
                example = None if fit.contradicted.count else line.example(index, text, low, rank)
                fit.contradicted.add(Occurrences(1, example))
                fit.at_ties += above <= rank - convention.base <= above + ties


def _keeps_its_place(token: int, entry: Listing) -> bool:
    """Whether the list is the engine's own sort: some move the chosen token to the front."""
    values = list(entry.values())
    inside = token in entry and entry[token] > values[-1]
    return inside and next(iter(entry)) != token and values == sorted(values, reverse=True)


def record_model_ranks(totals: RankTotals, distributions: TargetDistributions) -> None:
    """Hold each rank to the range that the model's logits allow, before or after the penalties."""
    block = distributions.block
    said = [entry_at(line.generation.ranks, index) for line, index in block.places]
    ranks = np.array([np.nan if rank is None else rank for rank in said])
    known = ~np.isnan(ranks)
    if not known.any() or block.places[0][0].trust == "text":
        return
    counts = []
    for rows in (block.target, distributions.logits):
        gaps = rows - rows.gather(-1, block.tokens)
        counts.append(
            torch.stack(
                [(gaps > distributions.margin).sum(-1), (gaps >= -distributions.margin).sum(-1) - 1]
            )
        )
    lowest, highest = to_numpy(torch.minimum(*counts)[0]), to_numpy(torch.maximum(*counts)[1])
    totals.scored += int(known.sum())
    totals.distinct += int((known & block.fresh).sum())
    for convention in CONVENTIONS:
        base = convention.base
        wrong = (ranks < lowest + base) | (ranks > highest + base)
        misfits = Occurrences(int(wrong.sum()))
        for row in np.flatnonzero(wrong)[:1]:
            line, index = block.places[row]
            low, high = int(lowest[row] + base), int(highest[row] + base)
            text = f"the rank is {said[row]} where the model gives {low} to {high}"
            misfits.first = line.example(index, text, low, said[row])
        fit = RankFit(misfits=misfits, distinct_misfits=int((wrong & block.fresh).sum()))
        totals.fits.setdefault(str(convention), RankFit()).add(fit)
