"""Rolling back a model with recurrent layers, whose state cannot be cropped."""

import copy
from collections import deque
from typing import Any

import torch
from torch import Tensor

from losscheck.models import compat
from losscheck.transfers import ids_on

_KEPT = 16  # more than the passes of one draft. A longer one is replayed from the start


class Snapshots:
    """One sequence's cache as it was after each of the latest passes.

    To roll back is to take the last one that is still true, and to run the accepted tokens again.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.saved: deque[tuple[list[int], Any]] = deque(maxlen=_KEPT)

    def logits(self, tokens: list[int], count: int) -> Tensor:
        """The logits `[count,V]` after each of the last `count` tokens."""
        settled = tokens[: max(1, len(tokens) - count + 1)]  # the rest may be rejected
        while self.saved and not self.holds(self.saved[-1][0], settled):
            self.saved.pop()
        logits = self._advance(settled)[-1:]
        if len(tokens) > len(settled):
            logits = torch.cat([logits, self._advance(tokens)])
        return torch.nn.functional.pad(logits, (0, 0, count - len(logits), 0))

    def holds(self, held: list[int], tokens: list[int]) -> bool:
        """Whether the state after `held` can go on to `tokens`."""
        return len(held) < len(tokens) and tokens[: len(held)] == held

    def _advance(self, tokens: list[int]) -> Tensor:
        if self.saved:
            held, cache = self.saved[-1][0], copy.deepcopy(self.saved[-1][1])
        else:
            held, cache = [], compat.new_cache(self.model, rolls_back=False)
        ids = ids_on(self.model.device, [tokens[len(held) :]])
        output = self.model(input_ids=ids, use_cache=True, **{compat.cache_keyword(): cache})
        self.saved.append((tokens, cache))
        return output.logits[0]
