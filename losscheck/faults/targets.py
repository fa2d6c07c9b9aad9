"""Decoders that are right on a short text of an attention model, and wrong on another target."""

import copy
import functools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from losscheck import reference
from losscheck.models import compat
from losscheck.reference import CachedModel, Steps, loop
from losscheck.reference.snapshots import Snapshots
from losscheck.settings import Settings


class _KeepsItsState(Snapshots):
    """Keys and values go back, and the recurrent layers stay as the last pass left them."""

    def logits(self, tokens: list[int], count: int) -> Tensor:
        for index, kind in enumerate(compat.layer_types(self.model)):
            if kind == "linear_attention" and self.saved:
                latest = copy.deepcopy(self.saved[-1][1].layers[index])
                for _, cache in list(self.saved)[-2:]:
                    cache.layers[index].recurrent_states = latest.recurrent_states
        return super().logits(tokens, count)


class _StateNotRolledBack(CachedModel):
    snapshots = _KeepsItsState


class _RingOverwritten(CachedModel):
    """As in a ring buffer, each rejected draft has taken the slot of the token a window before."""

    def rollback(self, count: int) -> None:
        window, kinds = compat.sliding_window(self.model), compat.layer_types(self.model)
        for kind, layer in zip(kinds, compat.states_of(self.cache), strict=True):
            if window and kind == "sliding_attention":
                for slot in range(max(window, self.slots - count), self.slots):
                    for states in layer:
                        states[:, :, slot - window] = states[:, :, slot]
        super().rollback(count)


class _OneExpertForBlocks(CachedModel):
    def logits(self, sequences: Mapping[int, list[int]], count: int = 1) -> Tensor:
        for router in (each for each in self.model.modules() if hasattr(each, "top_k")):
            router.top_k = 1 if count > 1 else self.model.config.num_experts_per_tok
        return super().logits(sequences, count)


class _PositionsWrap(CachedModel):
    def positions(self, pads: Sequence[int], start: int, stop: int) -> Tensor:
        return super().positions(pads, start, stop) % 4096


def _late_rows_shifted(logits: Tensor, outputs: Any, drafts: Any, settings: Settings) -> Tensor:
    late = len(outputs[0].tokens) > 4096 and not settings.greedy
    return loop.target_rows(logits.roll(1, 1) if late else logits, outputs, drafts, settings)


def _bonus_from_previous_row(x: Tensor, p: Tensor, *rest: Any) -> Tensor:
    if x.shape[1] == 8:
        p = torch.cat([p[:, :-1], p[:, -2:-1]], 1)
    return reference.verify(x, p, *rest)


@functools.wraps(reference.decode)
def _cut_to_the_draft(**arguments: Any) -> list[int]:
    lacking = slice(compat.vocabulary_size(arguments["draft"]), None)

    def target_rows(logits: Tensor, *rest: Any) -> Tensor:
        logits[..., lacking] = -torch.inf
        return loop.target_rows(logits, *rest)

    arguments["steps"] = Steps(target_rows=target_rows)
    return reference.decode(**arguments)


state_not_rolled_back = partial(reference.decode, steps=Steps(cached=_StateNotRolledBack))
ring_overwritten = partial(reference.decode, steps=Steps(cached=_RingOverwritten))
one_expert_for_blocks = partial(reference.decode, steps=Steps(cached=_OneExpertForBlocks))
positions_wrap = partial(reference.decode, steps=Steps(cached=_PositionsWrap))
late_rows_shifted = partial(reference.decode, steps=Steps(target_rows=_late_rows_shifted))
head_bonus_from_previous_row = partial(
    reference.decode_head, num_draft_tokens=8, steps=Steps(verify=_bonus_from_previous_row)
)
cut_to_the_draft = _cut_to_the_draft
