"""The distribution that each token should follow, and how far rounding can move it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.judges.rounding import FLOAT32_MARGIN, Allowance
from losscheck.judges.sampled.blocks import ScoredBlock, to_numpy
from losscheck.settings import FILTERS, Settings, process_logits

# The gap between two logits errs by 1.4 times what one does, so this is 5.7 of its deviations.
_DEVIATIONS = 8
_MEASURED_TOKENS = 16  # the best ones, on which the low-precision copy's error is measured
_LEAST_MASS = 1e-30  # of an allowed token, where float32 would underflow
HEAD = 100  # tokens that have a cell each
LOWEST_LEVEL = -100.0  # in log odds against the best token; those below it count as one
MOST_NATS = 30.0  # a margin that allows anything, and whose exponential is still finite


def filters(settings: Settings) -> bool:
    return not settings.greedy and bool(settings.top_k or settings.top_p < 1 or settings.min_p)


@dataclass(frozen=True)
class TargetDistributions:
    """A block's rows `[T, V]` under one order of settings. Each is computed on first use."""

    block: ScoredBlock
    order: str
    allowance: Allowance
    masked: bool = True  # whether a grammar applies

    @property
    def temperature(self) -> float:
        return self.block.settings.temperature or 1.0

    @property
    def filtered(self) -> bool:
        return filters(self.block.settings)

    @cached_property
    def logits(self) -> Tensor:
        """The target's, after the penalties and before the temperature."""
        return self._penalised(self.block.target)

    @cached_property
    def low_precision_logits(self) -> Tensor | None:
        return (
            None if self.block.low_precision is None else self._penalised(self.block.low_precision)
        )

    @cached_property
    def draft_logits(self) -> Tensor | None:
        return None if self.block.draft is None else self._penalised(self.block.draft)

    @cached_property
    def negligible(self) -> Tensor:
        return self.logits < self.logits.amax(-1, keepdim=True) + LOWEST_LEVEL * self.temperature

    @cached_property
    def best(self) -> tuple[Tensor, Tensor]:
        """The highest logits and their tokens: `HEAD` of them, less those that no row needs."""
        needed = self.logits.shape[-1] - int(self.negligible.count_nonzero(-1).min())
        values, tokens = self.logits.topk(min(HEAD, max(needed, 2), self.logits.shape[-1]))
        return values, tokens

    @cached_property
    def margin(self) -> Tensor:
        """`[T, 1]`: how far rounding may move the gap between two of `logits`."""
        return self.measured.clamp(min=self.allowance.margin * self.stretch)

    @property
    def stretch(self) -> float:
        """The most that the repetition penalty multiplies an error by."""
        penalty = self.block.settings.repetition_penalty
        return max(penalty, 1 / penalty)

    @cached_property
    def measured(self) -> Tensor:
        """`[T, 1]`: the margin by the low-precision copy, and 0 without one."""
        if self.low_precision_logits is None or self.allowance.dtype is None:
            return self.logits.new_zeros((len(self.logits), 1))
        values, tokens = self.logits.topk(min(_MEASURED_TOKENS, self.logits.shape[-1]))
        errors = self.low_precision_logits.gather(-1, tokens) - values
        # A token that the model all but bans has a huge logit, whose rounding says nothing.
        errors.masked_fill_(values < values[:, :1] + LOWEST_LEVEL, math.nan)
        spread = (errors - errors.nanmean(-1, keepdim=True)).square().nanmean(-1, keepdim=True)
        # A row where the low-precision copy was lucky still gets about a unit in the last place.
        last_place = torch.finfo(self.allowance.dtype).eps * (values[:, :1].abs() / 2 + 4)
        measured = _DEVIATIONS * spread.sqrt().nan_to_num(MOST_NATS) + last_place
        return FLOAT32_MARGIN * self.stretch + measured.clamp(max=MOST_NATS)

    @cached_property
    def odds(self) -> Tensor:
        """`[T, 1]`: the most that rounding multiplies the odds between two tokens by."""
        fixed = self.allowance.margin * self.allowance.systematic * self.stretch
        nats = self.measured.clamp(min=fixed) / self.temperature
        return nats.clamp(max=MOST_NATS).exp()

    @cached_property
    def kept(self) -> Tensor:
        """1 where the settings allow the token and 0 elsewhere; masks in floats are faster."""
        return _finite(self._shaped_logits)

    @cached_property
    def p(self) -> Tensor:
        return torch.maximum(self._shaped_logits.softmax(-1), self.kept * _LEAST_MASS)

    @cached_property
    def q(self) -> Tensor | None:
        return None if self.draft_logits is None else self._shaped(self.draft_logits).softmax(-1)

    @cached_property
    def unfiltered(self) -> Tensor:
        return (self.logits / self.temperature).softmax(-1)

    @cached_property
    def low_precision_ps(self) -> list[Tensor]:
        """`p` in low precision. Rounding makes ties, which a filter may keep or cut through."""
        if self.low_precision_logits is None:
            return []
        rows = [
            self.low_precision_logits,
            *([_untied(self.low_precision_logits)] if self.filtered else []),
        ]
        return [self._shaped(each).softmax(-1).nan_to_num_(0) for each in rows]

    @cached_property
    def near_cutoff(self) -> Tensor | None:
        """`p` on the tokens that rounding could push out of the filter, and 0 on the rest."""
        if not self.filtered:
            return None
        kept = self.kept
        if self._edge_moves:
            raised = _untied(self.logits) + self.margin * (self.logits > self._lowest(kept))
            kept = kept * _finite(self._shaped(raised))
        first_out = (self.logits - kept * _FAR).amax(-1, keepdim=True)
        return self.p * (self.logits <= first_out + self.margin)

    @cached_property
    def floor(self) -> Tensor:
        """`[T, 1]`: the lowest of `logits` that rounding could bring into the filter."""
        kept = self.kept
        if self._edge_moves:
            kept = torch.maximum(kept, _finite(self._shaped(self.logits - self.margin * kept)))
        return self._lowest(kept) - self.margin

    @cached_property
    def mass_range(self) -> tuple[Tensor, Tensor, Tensor]:
        """`[T]` each: the unfiltered mass that is surely kept, is kept, and may be kept."""
        if self.near_cutoff is None:
            return (torch.ones_like(self.margin[:, 0]),) * 3
        kept = (self.unfiltered * self.kept).sum(-1)
        most = (self.unfiltered * (self.logits >= self.floor)).sum(-1)
        return kept * (1 - self.near_cutoff.sum(-1)).clamp(min=0), kept, most

    @property
    def usable(self) -> NDArray[np.bool_] | bool:
        """The rows whose rounding is bounded well enough to bet on."""
        return True

    @property
    def _edge_moves(self) -> bool:
        """Whether errors in the tokens above the filter's edge can move it."""
        return self.block.settings.top_p < 1 or self.block.settings.min_p > 0

    @cached_property
    def _shaped_logits(self) -> Tensor:
        return self._shaped(self.logits)

    def _lowest(self, kept: Tensor) -> Tensor:
        finite = self.logits.clamp(min=-_FAR / 2)
        return (finite + (1 - kept) * _FAR).amin(-1, keepdim=True)

    def _penalised(self, rows: Tensor) -> Tensor:
        steps = replace(self.block.settings, temperature=0.0, order=self.order)
        steps = steps if self.masked else replace(steps, grammar=None)
        return process_logits(rows, steps, self.block.contexts)

    def _shaped(self, rows: Tensor) -> Tensor:
        stated = self.block.settings
        names = ("temperature", *FILTERS)
        steps = Settings(order=self.order, **{name: getattr(stated, name) for name in names})
        return process_logits(rows, steps)


class RedrawnDistributions(TargetDistributions):
    """Filters that run without the grammar, and again with it if the token drawn is illegal.

    A token that crosses either filter's edge moves every chance, so such rows are not bet on.
    """

    @cached_property
    def _stages(self) -> list[TargetDistributions]:
        return [
            TargetDistributions(self.block, self.order, self.allowance, m) for m in (False, True)
        ]

    @cached_property
    def _unsure(self) -> Tensor:
        ranges = (stage.mass_range for stage in self._stages)
        return torch.stack([most - least for least, _, most in ranges]).amax(0) > _MASS_ERROR

    @property
    def usable(self) -> NDArray[np.bool_]:
        return to_numpy(~self._unsure)

    @cached_property
    def odds(self) -> Tensor:
        return (self._stages[0].odds * self._stages[1].odds).clamp(max=math.exp(MOST_NATS))

    @cached_property
    def low_precision_ps(self) -> list[Tensor]:
        rows = self.block.low_precision
        return [] if rows is None else [self._redrawn(rows).softmax(-1).nan_to_num_(0)]

    @cached_property
    def near_cutoff(self) -> Tensor:
        return self.p * self._unsure[:, None]

    @cached_property
    def floor(self) -> Tensor:
        return torch.minimum(*(stage.floor for stage in self._stages))

    @cached_property
    def mass_range(self) -> tuple[Tensor, Tensor, Tensor]:
        kept = (self.unfiltered * self.kept).sum(-1)
        return kept * ~self._unsure, kept, torch.where(self._unsure, 1, kept)

    @cached_property
    def _shaped_logits(self) -> Tensor:
        return self._redrawn(self.block.target)

    def _redrawn(self, rows: Tensor) -> Tensor:
        settings = replace(self.block.settings, order=self.order)
        return process_logits(rows, settings, self.block.contexts)


def distributions_of(block: ScoredBlock, order: str, allowance: Allowance) -> TargetDistributions:
    redraws = block.settings.grammar and replace(block.settings, order=order).redraws
    return (RedrawnDistributions if redraws else TargetDistributions)(block, order, allowance)


_MASS_ERROR = 1e-6  # of a float32 sum
_FAR = 1e30


def _finite(rows: Tensor) -> Tensor:
    return (rows > -math.inf).to(rows.dtype)


def _untied(rows: Tensor) -> Tensor:
    """Ties broken by id, with a nudge too small to move the distribution."""
    nudge = torch.linspace(0, 1e-3, rows.shape[-1], device=rows.device)
    return (rows - rows.amax(-1, keepdim=True)).add_(nudge)
