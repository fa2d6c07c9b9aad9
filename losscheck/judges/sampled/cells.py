"""Ways to pool a vocabulary into a few cells, on which bets are cheap to settle.

Cells are fixed before the token is drawn, so a bet on them is as valid as one on tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.judges.sampled.blocks import to_numpy
from losscheck.judges.sampled.distributions import HEAD, LOWEST_LEVEL, TargetDistributions
from losscheck.judges.sampled.repeats import REPEATS_LAST, UNSEEN, repeats
from losscheck.stats.betting import Floats

# Past the best tokens, a cell spans a factor of 2 in p and, with a draft, a factor of 2 in q / p.
_LEVELS, _LEVEL_NATS = 16, 0.7
# A leak shows most in the tokens that q favours a hundredfold, so the ratios reach further up.
_RATIOS, _RATIOS_BELOW_1, _RATIO_NATS = 11, 3, 0.7
_ID_RANGES = 64


@dataclass(frozen=True)
class Cells:
    """Distributions `[T, C]` over one set of cells, given that the token is one that p allows."""

    p: Floats
    chosen: NDArray[Any]  # [T]
    low_precision_ps: tuple[Floats, ...] = ()
    near_cutoff: Floats | None = None  # the part of p that rounding could filter out
    q: Floats | None = None
    level: Floats | None = None  # by rank: a token's log odds against the best one
    rank: Floats | None = None  # by rank, `[C]`: each cell's place, counting empty cells too
    temperature: float = 1.0
    previous: Floats | None = None  # [T, 1]: the quantile of the token before

    @cached_property
    def beyond(self) -> Floats:
        """The mass of each cell and those after it; summed from the end, to keep the tail exact."""
        return self.p[:, ::-1].cumsum(-1)[:, ::-1]

    @cached_property
    def quantile(self) -> Floats:
        """The middle of each cell, from 0 to 1."""
        return 1 - self.beyond + self.p / 2

    def at_chosen(self, values: Floats) -> Floats:
        return values[np.arange(len(values)), ..., self.chosen]


def normalised(weights: Floats, otherwise: Floats | float = 0.0) -> Floats:
    total = weights.sum(-1, keepdims=True)
    return np.where(total > 0, weights / np.where(total > 0, total, 1), otherwise)


def by_rank(distributions: TargetDistributions, low_precision_ps: list[Tensor]) -> Cells:
    """The best tokens one by one, then the rest by level, then all that have next to no chance."""
    values, tokens = distributions.best
    head, logits, temperature = tokens.shape[-1], distributions.logits, distributions.temperature
    level = to_numpy(values - values[:, :1]) / temperature
    negligible, drawn, below = distributions.negligible, distributions.block.tokens, np.zeros(0)
    if head == HEAD < logits.shape[-1]:
        index, below = _tail(distributions)
        last = head + len(below)
        index.scatter_(-1, tokens, torch.arange(head, device=index.device).expand_as(tokens))
        chosen = index.masked_fill_(negligible, last).gather(-1, drawn)

        def pool(distribution: Tensor) -> Tensor:
            cells = distribution.new_zeros(len(logits), last + 1)
            return cells.scatter_add_(-1, index, distribution)

    else:  # every token is among the best or is negligible
        last, rest = head, negligible.to(logits.dtype)
        own = 1 - rest.gather(-1, tokens)
        chosen = (tokens == drawn).byte().argmax(-1, keepdim=True)
        chosen.masked_fill_(negligible.gather(-1, drawn), last)

        def pool(distribution: Tensor) -> Tensor:
            pooled = (distribution * rest).sum(-1, keepdim=True)
            return torch.cat([distribution.gather(-1, tokens) * own, pooled], -1)

    level = np.concatenate([level, level[:, -1:] - [*below, np.inf]], -1)
    cells = _cells(
        distributions,
        low_precision_ps,
        pool,
        chosen,
        q=None if distributions.q is None else normalised(_by_column(pool(distributions.q))),
        level=np.asfortranarray(np.maximum(level, LOWEST_LEVEL)),
        rank=np.append(np.arange(last), max(last, HEAD)),
        temperature=temperature,
    )
    return _trimmed(cells)


def _tail(distributions: TargetDistributions) -> tuple[Tensor, Floats]:
    """Each token's cell if it is not among the best, and how far below them each cell lies."""
    lowest = distributions.best[0][:, -1:].clamp(min=-1e30)
    scale = 1 / (distributions.temperature * _LEVEL_NATS)
    cell = (lowest - distributions.logits).mul_(scale).clamp_(0, _LEVELS - 1).floor_()
    ratios = 1
    if distributions.draft_logits is not None:
        ratios = _RATIOS
        gap = (distributions.draft_logits / distributions.temperature).log_softmax(-1)
        gap -= (distributions.logits / distributions.temperature).log_softmax(-1)
        gap.div_(_RATIO_NATS).add_(_RATIOS_BELOW_1).nan_to_num_(0).clamp_(0, ratios - 1)
        cell = cell.mul_(ratios).add_(gap.floor_())
    return cell.add_(HEAD).long(), (np.arange(_LEVELS * ratios) // ratios + 0.5) * _LEVEL_NATS


def _trimmed(cells: Cells) -> Cells:
    """With one cell in place of all those at the end that a filter has emptied."""
    end = int(np.flatnonzero(cells.p.any(0))[-1]) + 1
    if end >= cells.p.shape[-1] - 1:
        return cells

    def cut(rows: Any) -> Any:
        return None if rows is None else np.vstack([rows.T[:end], rows.T[end:].sum(0)]).T

    assert cells.level is not None and cells.rank is not None
    distributions = {name: cut(getattr(cells, name)) for name in ("p", "q", "near_cutoff")}
    chosen, low_precision_ps = cells.chosen.clip(max=end), tuple(map(cut, cells.low_precision_ps))
    return replace(
        cells,
        chosen=chosen,
        low_precision_ps=low_precision_ps,
        level=cells.level[:, : end + 1],
        rank=cells.rank[: end + 1],
        **distributions,
    )


def by_id(distributions: TargetDistributions, low_precision_ps: list[Tensor]) -> Cells:
    """Runs of neighbouring ids: the order in which a cumulative sum meets the tokens."""
    width = -(-distributions.p.shape[-1] // _ID_RANGES)
    whole = distributions.p.shape[-1] // width * width

    def pool(distribution: Tensor) -> Tensor:
        runs = distribution[:, :whole].unflatten(-1, (-1, width)).sum(-1)
        return torch.cat([runs, distribution[:, whole:].sum(-1, keepdim=True)], -1)

    return _cells(distributions, low_precision_ps, pool, distributions.block.tokens // width)


def by_parity(distributions: TargetDistributions, low_precision_ps: list[Tensor]) -> Cells:
    """Even ids and odd ones, which a kernel's lanes or a wrong stride can treat differently."""

    def pool(distribution: Tensor) -> Tensor:
        return torch.stack([distribution[:, 0::2].sum(-1), distribution[:, 1::2].sum(-1)], -1)

    return _cells(distributions, low_precision_ps, pool, distributions.block.tokens % 2)


def by_history(distributions: TargetDistributions, low_precision_ps: list[Tensor]) -> Cells:
    """Whether a token would repeat something from its context."""
    block = distributions.block
    ids, kinds = (
        torch.from_numpy(part).to(block.target.device) for part in repeats(block.contexts)
    )

    def pool(distribution: Tensor) -> Tensor:
        pooled = distribution.new_zeros(len(distribution), REPEATS_LAST + 1)
        pooled.scatter_add_(-1, kinds, distribution.index_select(-1, ids))
        # Never less than the error of the subtraction, so that the cell cannot seem impossible.
        total = distribution.sum(-1)
        pooled[:, UNSEEN] = torch.maximum(total - pooled[:, UNSEEN + 1 :].sum(-1), total * 1e-6)
        return pooled

    chosen = (kinds * (ids == block.tokens)).amax(-1, keepdim=True)
    return _cells(distributions, low_precision_ps, pool, chosen)


def _cells(
    distributions: TargetDistributions,
    low_precision_ps: list[Tensor],
    pool: Callable[[Tensor], Tensor],
    chosen: Tensor,
    **rest: Any,
) -> Cells:
    p, near_cutoff = normalised(_by_column(pool(distributions.p))), distributions.near_cutoff
    return Cells(
        p,
        to_numpy(chosen[:, 0]),
        tuple(normalised(_by_column(pool(each)), p) for each in low_precision_ps),
        None if near_cutoff is None else np.minimum(_by_column(pool(near_cutoff)), p),
        **rest,
    )


def _by_column(pooled: Tensor) -> Floats:
    """Stored so that sums over a few cells run along all the rows at once."""
    return pooled.cpu().numpy().astype(np.float64, order="F")


VIEWS = {"rank": by_rank, "id": by_id, "parity": by_parity, "history": by_history}
