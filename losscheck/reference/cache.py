"""A transformers model with its key-value cache, for ragged batches that roll back."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from losscheck.errors import UsageError
from losscheck.models import compat
from losscheck.reference.snapshots import Snapshots
from losscheck.transfers import ids_on


class CachedModel:
    """Gives logits for whole sequences, and computes only what its cache does not hold.

    Rows are padded on the left and have no holes, as in `generate`. So the distance between two
    slots is the distance between their positions, which sliding windows rely on, and the cache is
    never longer than the longest sequence. With recurrent layers, each row runs alone.
    """

    snapshots = Snapshots

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.vocabulary = compat.vocabulary_size(model)
        self.context = compat.context_length(model) or math.inf
        self.alone: dict[int, Snapshots] | None = {} if compat.is_hybrid(model) else None
        self.cache = compat.new_cache(model) if self.alone is None else None
        self.held: Mapping[int, list[int]] = {}  # the tokens in each row of the cache
        self.slots = 0  # the length of the cache, padding included

    def logits(self, sequences: Mapping[int, list[int]], count: int = 1) -> Tensor:
        """The logits `[B,count,V]` after each of the last `count` tokens of each sequence.

        A sequence's key finds its row of the cache on the next call. Its list must not change.
        """
        if self.alone is not None:
            self.alone = {k: self.alone.get(k) or self.snapshots(self.model) for k in sequences}
            return torch.stack([self.alone[k].logits(sequences[k], count) for k in sequences])
        width = max(count, *(self._missing(key, tokens) for key, tokens in sequences.items()))
        slots = max(map(len, sequences.values()))
        pads = [slots - len(tokens) for tokens in sequences.values()]
        if self.held:
            self._keep(list(sequences), pads, slots - width)
        fresh = [[0] * (width - len(tokens)) + tokens[-width:] for tokens in sequences.values()]
        inputs = {compat.cache_keyword(): self.cache, **compat.logits_to_keep(self.model, count)}
        if compat.takes_positions(self.model):
            inputs["position_ids"] = self.positions(pads, slots - width, slots)
        if any(pads):
            inputs["attention_mask"] = self._mask(pads, slots)
        output = self.model(input_ids=self._tensor(fresh), use_cache=True, **inputs)
        self.cache = getattr(output, compat.cache_keyword(), None)
        if self.cache is None:
            raise UsageError(f"{type(self.model).__name__} has no key-value cache to decode with")
        self.held, self.slots = sequences, slots
        return output.logits if width == count else output.logits[:, -count:]

    def positions(self, pads: Sequence[int], start: int, stop: int) -> Tensor:
        """The position of slots `start` to `stop` in each row, counted from its first token."""
        slots = torch.arange(start, stop, device=self.device)
        if not any(pads):
            return slots.expand(len(pads), -1)
        return (slots - self._tensor(pads).unsqueeze(1)).clamp(min=0)

    def rollback(self, count: int) -> None:
        """Forget the last `count` slots of every row."""
        self.cache = compat.crop_cache(self.cache, count)

    def realign(self, rows: Sequence[int], shifts: Sequence[int], slots: int) -> None:
        """Keep only `rows`, each moved right by its shift and cut to `slots`."""
        source = torch.arange(slots, device=self.device) - self._tensor(shifts).unsqueeze(1)
        source = source.clamp(0, self.slots - 1)  # what falls outside is padding, and is masked
        chosen = self._tensor(rows).unsqueeze(1)
        self.cache = compat.map_cache(
            self.cache, lambda states: states[chosen, :, source].transpose(1, 2)
        )

    def _missing(self, key: int, tokens: list[int]) -> int:
        """How many of `tokens` follow the prefix that the cache holds."""
        held = self.held.get(key, [])
        shared = min(len(held), len(tokens))
        while held[:shared] != tokens[:shared]:
            shared -= 1
        return len(tokens) - shared

    def _keep(self, keys: list[int], pads: list[int], slots: int) -> None:
        """Make the cache hold the first `slots` slots of the rows `keys`, padded by `pads`."""
        before = [self.slots - len(self.held.get(key, ())) for key in keys]
        if slots == 0:
            self.cache = compat.new_cache(self.model)
        elif before == pads and keys == list(self.held):
            self.rollback(self.slots - slots)
        else:
            row_of = {key: row for row, key in enumerate(self.held)}
            shifts = [new - old for new, old in zip(pads, before, strict=True)]
            self.realign([row_of.get(key, 0) for key in keys], shifts, slots)

    def _mask(self, pads: list[int], slots: int) -> Tensor:
        if not compat.takes_padding(self.model):
            raise UsageError(
                f"{type(self.model).__name__} takes no positions, so it cannot decode rows of "
                "different lengths together; give it one prompt at a time"
            )
        return (torch.arange(slots, device=self.device) >= self._tensor(pads).unsqueeze(1)).long()

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return ids_on(self.device, values)
