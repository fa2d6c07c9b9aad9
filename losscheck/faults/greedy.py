"""Faults that show under greedy decoding of a real model, each one step of the reference loop."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from losscheck import reference
from losscheck.reference import CachedModel, Steps

LENIENCY = 0.4  # nats: about what bfloat16 rounding can do to SmolLM2, so that no flip stands out


class _StaleCache(CachedModel):
    """Later tokens see the first rejected draft in the cache, in place of its correction."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.rejected: dict[int, dict[int, int]] = defaultdict(dict)

    def logits(self, sequences: Mapping[int, list[int]], count: int = 1) -> Tensor:
        stale = {key: self._as_cached(key, tokens) for key, tokens in sequences.items()}
        return super().logits(stale, count)

    def _as_cached(self, key: int, tokens: list[int]) -> list[int]:
        rejected, held = self.rejected[key], self.held.get(key, [])
        stale = [rejected.get(index, token) for index, token in enumerate(tokens)]
        for index, (drafted, corrected) in enumerate(zip(held, stale, strict=False)):
            if drafted != corrected:
                rejected[index] = drafted
                break
        return stale


class _PositionOffByOne(CachedModel):
    """Positions advance by one too few over each step of several tokens."""

    steps = 0

    def positions(self, pads: Sequence[int], start: int, stop: int) -> Tensor:
        positions = (super().positions(pads, start, stop) - self.steps).clamp(min=0)
        self.steps += stop - start > 1
        return positions


def _raising_drafts(by: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """A greedy verifier that sees each draft's logit raised by `by(drafts)`."""

    def verify(x: Tensor, p: Tensor, *rest: Any) -> Tensor:
        raised = p.clone()
        raised[:, :-1].scatter_add_(2, x[..., None], by(x).to(p.dtype)[..., None])
        return reference.verify(x, raised, *rest)

    return verify


def _first_only(x: Tensor) -> Tensor:
    return 1e4 * (torch.arange(x.shape[1], device=x.device) == 0).expand_as(x)


def lenient_by(nats: float) -> Callable[..., list[list[int]]]:
    """A decoder that accepts any draft within `nats` of the best token."""
    verify = _raising_drafts(lambda x: x.new_full(x.shape, nats, dtype=torch.float32))
    return partial(reference.decode_batch, steps=Steps(verify=verify))


stale_cache = partial(reference.decode_batch, steps=Steps(cached=_StaleCache))
position_off_by_one = partial(reference.decode_batch, steps=Steps(cached=_PositionOffByOne))
unverified_draft = partial(reference.decode_batch, steps=Steps(verify=_raising_drafts(_first_only)))
lenient_verifier = lenient_by(LENIENCY)
