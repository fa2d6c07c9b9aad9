"""Whole sequences through a toy, for the price of what is new in them.

A subject with no cache passes its whole context at each step. Over thousands of steps that would
take hours.
"""

import numpy as np

from losscheck.models import toy
from losscheck.models.toy import Array


class LastSequence:
    """The keys, values and logits of the last sequence, kept for one that begins as it does."""

    def __init__(self, weights: toy.Weights) -> None:
        self._weights = weights
        table, size = weights["transformer.wpe.weight"], len(weights["lm_head.weight"])
        shape = (toy.LAYERS, 2, 1, toy.HEADS, len(table), toy.WIDTH // toy.HEADS)
        self._slots = np.empty(shape, table.dtype)
        self._logits = np.empty((len(table), size), table.dtype)
        self._ids: Array = np.empty(0, int)

    def logits(self, ids: Array, cache: toy.Cache | None = None) -> Array:
        """`[T, V]`, good until the next call. `cache` is given the keys and values of all `ids`."""
        end, shared = len(ids), min(len(self._ids), len(ids) - 1)
        start = int(np.append(self._ids[:shared] == ids[:shared], False).argmin())
        self._ids = ids[:start]

        def update(layer: int, key: Array, value: Array) -> tuple[Array, Array]:
            keys, values = self._slots[layer, ..., :end, :]
            keys[:, :, start:], values[:, :, start:] = key, value
            if cache:
                cache(layer, keys.copy(), values.copy())
            return keys, values

        new = (ids[None, start:], np.arange(start, end), toy.causal(end - start, start))
        self._logits[start:end] = toy.forward(self._weights, *new, update)[0]
        self._ids = ids
        return self._logits[:end]
