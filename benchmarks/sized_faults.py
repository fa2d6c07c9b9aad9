"""Faults with a trigger that can be set: each function takes its size, and gives the subject."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from losscheck import reference
from losscheck.models import compat
from losscheck.probes.circuits import Array
from losscheck.reference import CachedModel, Steps, loop
from losscheck.reference.engine import Parts
from losscheck.reference.engine.model import BLOCK, Model
from losscheck.reference.engine.requests import Sequence
from losscheck.reference.engine.sampler import Round, Sampler
from losscheck.reference.engine.scheduler import Scheduler
from losscheck.settings import Settings

Decoder = Callable[..., Any]


def _with(decode: Decoder = reference.decode, **steps: Any) -> Decoder:
    return functools.partial(decode, steps=Steps(**steps))


def prompt_cut(size: int) -> Decoder:
    """Only the last so many tokens of a prompt are read."""

    @functools.wraps(reference.decode)
    def decode(**given: Any) -> list[int]:
        return reference.decode(**given | {"prompt": given["prompt"][-size:]})

    return decode


def late_rows_shifted(size: int) -> Decoder:
    """After so many new tokens, each draft is verified against the row before."""

    def target_rows(logits: Tensor, outputs: Any, *rest: Any) -> Tensor:
        late = len(outputs[0].tokens) >= size
        return loop.target_rows(logits.roll(1, 1) if late else logits, outputs, *rest)

    return _with(target_rows=target_rows)


def old_entries_lost(size: int) -> Decoder:
    """Cache entries beyond a window are zeroed."""

    class Forgetting(CachedModel):
        def rollback(self, count: int) -> None:
            for layer in compat.states_of(self.cache):
                for states in layer:
                    states[:, :, : max(self.slots - size, 0)] = 0
            super().rollback(count)

    return _with(cached=Forgetting)


def penalties_forget(size: int) -> Decoder:
    """The penalties see only the last so many new tokens."""

    def target_rows(logits: Tensor, outputs: Any, drafts: Any, settings: Settings) -> Tensor:
        recent = [dataclasses.replace(each, tokens=each.tokens[-size:]) for each in outputs]
        return loop.target_rows(logits, recent, drafts, settings)

    return _with(target_rows=target_rows)


def rows_wrap(size: int) -> Decoder:
    """Rows past so many get the logits of an earlier row."""

    def target_rows(logits: Tensor, *rest: Any) -> Tensor:
        return loop.target_rows(logits[torch.arange(len(logits)) % size], *rest)

    return _with(reference.decode_batch, target_rows=target_rows)


def deep_drafts_unverified(size: int) -> Decoder:
    """Drafts past so many are accepted unseen."""

    def verify(x: Tensor, p: Tensor, *rest: Any) -> Tensor:
        sure = torch.nn.functional.one_hot(x[:, size:], p.shape[-1]).to(p.dtype)
        return reference.verify(x, torch.cat([p[:, :-1][:, :size], sure, p[:, -1:]], 1), *rest)

    return _with(verify=verify)


def draft_leaks(size: float) -> Decoder:
    """Sampled tokens follow a mixture, in which the draft has this share."""

    def verify(x: Tensor, p: Tensor, q: Tensor | None, *rest: Any) -> Tensor:
        if q is not None and not rest[-1]:
            p = torch.cat([p[:, :-1].lerp(q, size), p[:, -1:]], 1)
        return reference.verify(x, p, q, *rest)

    return _with(verify=verify)


def served_prompt_lost(size: int) -> Parts:
    """Past so many tokens, the cache entries of a prompt are zeroed."""

    class Losing(Scheduler):
        def prefill(self, sequence: Sequence) -> None:
            super().prefill(sequence)
            for position in range(size, min(sequence.computed, len(sequence.prompt))):
                block, offset = divmod(position, BLOCK)
                for cache in self.model.cache.values():
                    cache[sequence.blocks[block], offset] = 0

    return Parts(scheduler=Losing)


def served_late_drafts_unverified(size: int) -> Parts:
    """After so many new tokens, drafts are accepted unseen."""

    class Late(Sampler):
        def accepts(self, round: Round, depth: int, ratio: float) -> bool:
            return len(round.sequence.output) >= size or super().accepts(round, depth, ratio)

    return Parts(sampler=Late)


def served_window(size: int) -> Parts:
    """Attention sees only a window, in a model that has none."""

    class Windowed(Model):
        def reach(self, layer: int) -> int:
            return min(super().reach(layer), size)

    return Parts(model=Windowed)


def served_rows_wrap(size: int) -> Parts:
    """Rows past so many read the first cache block of an earlier row."""

    class Wrapping(Scheduler):
        def tables_of(self, batch: list[Sequence]) -> Array:
            tables = super().tables_of(batch)
            full = np.flatnonzero([bool(each.keys) for each in batch])  # so it is not written to
            tables[full, 0] = tables[full % size, 0]
            return tables

    return Parts(scheduler=Wrapping)


def served_leak(size: float) -> Parts:
    """This share of the sampled drafts that should be rejected is accepted."""

    class Leaking(Sampler):
        def accepts(self, round: Round, depth: int, ratio: float) -> bool:
            leak = size * bool(round.params.temperature)
            return super().accepts(round, depth, leak + (1 - leak) * ratio)

    return Parts(sampler=Leaking)
