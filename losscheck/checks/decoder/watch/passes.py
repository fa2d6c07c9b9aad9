"""A toy that keeps each of its forward passes: what was fed, what that saw, and the logits.

A subject may crop, gather or overwrite its cache in any way. So the cache is read as the model
reads it: each key is recognised by its bits, which tell the token and the position that made it.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from losscheck.checks.decoder.watch.states import sketch_of_cache
from losscheck.models import toy
from losscheck.models.compat import cache_keyword, layer_types, sliding_window
from losscheck.models.toy import Array
from losscheck.models.views import Model

UNKNOWN = -1  # the token of a cache entry that no pass made
_COLUMNS = 256  # of logits kept from a pass: drafts come last, and no tree is larger
_MIX = np.random.default_rng(0).integers(1, 2**62, 4096) | 1


class Entry(NamedTuple):
    token: int
    position: int


@dataclass(frozen=True)
class Pass:
    ids: Array  # [B, T]
    positions: Array  # [B, T]
    logits: Array  # [B, C, V], for the last C columns
    visible: Array | None = None  # [B, C, S]; None if causal
    keys: Array | None = None  # [B, S]: a mark for each entry of the cache; None without one
    entries: Mapping[int, Entry] = field(default_factory=dict)  # what each mark stands for
    opaque: bool = False  # whether it had a cache that cannot be read
    # Sketches `[B, parts, N]` of a recurrent layer's states.
    state_before: Array | None = None
    state_after: Array | None = None
    window: Array | None = None  # [B, S]: the marks that a sliding layer held before the pass
    window_size: int = 0

    @property
    def columns(self) -> range:
        """Those with logits."""
        return range(self.ids.shape[1] - self.logits.shape[1], self.ids.shape[1])

    def held(self, row: int) -> list[Entry]:
        """All that the row could attend to."""
        if self.keys is None:
            return list(map(Entry, self.ids[row].tolist(), self.positions[row].tolist()))
        unknown = Entry(UNKNOWN, UNKNOWN)
        return [self.entries.get(mark, unknown) for mark in self.keys[row].tolist()]

    def missing_from_window(self, row: int) -> int:
        """How many of the cached tokens that a sliding layer should see were not in it."""
        if self.window is None or self.opaque:
            return 0
        wanted = self.held(row)[: -self.ids.shape[1]][1 - self.window_size :]
        marks = self.window[row, 1 - self.window_size :].tolist()
        return len(set(wanted) - set(map(self.entries.get, marks)))

    def seen(self, row: int, column: int, held: Sequence[Entry]) -> Sequence[Entry]:
        """Those of `held` that one token attended to."""
        from_end = column - self.ids.shape[1]
        if self.visible is None:
            return held[: len(held) + from_end + 1]
        return [held[slot] for slot in np.flatnonzero(self.visible[row, from_end]).tolist()]


@dataclass
class WatchedModel(Model):
    passes: list[Pass] = field(default_factory=list)
    _entries: dict[int, Entry] = field(default_factory=dict)

    def forward(
        self, ids: Any, positions: Any, visible: Array | None, cache: toy.Cache | None = None
    ) -> Tensor:
        marks: list[Array] = []

        def marking(layer: int, key: Array, value: Array) -> tuple[Array, Array]:
            assert cache is not None
            keys, values = cache(layer, key, value)
            if not marks:
                marks.extend((_marks(key), _marks(keys)))
            return keys, values

        logits = super().forward(ids, positions, visible, marking if cache else None)
        self._keep(ids, positions, logits, visible, *marks)
        return logits

    def logits(self, ids: Sequence[int]) -> Array:
        logits = super().logits(ids)
        self._keep([list(map(int, ids))], np.arange(len(logits)), logits[None], None)
        return logits

    @functools.cached_property
    def module(self) -> Any:
        module = super().module
        names = list(inspect.signature(module.forward).parameters)

        before: dict[str, Any] = {}

        def hook(called: Any, args: Any, kwargs: Any, output: Any = None) -> None:
            if called is not module:  # a copy, which the subject may have made a draft of
                return
            given = dict(zip(names, args, strict=False)) | kwargs
            cache = given.get(cache_keyword(), given.get("past_key_values"))
            # A call in a shape that is not understood goes unseen. It must not crash the subject.
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                if output is None:
                    before.clear()
                    before["state_before"] = sketch_of_cache(module, cache, len(given["input_ids"]))
                    before["window"] = _marks_in(module, cache, "sliding_attention")
                else:
                    cache = getattr(output, cache_keyword(), None) if cache is None else cache
                    self._keep_call(given, output[0], cache, before)

        if self.spec.family != "attention":
            module.register_forward_pre_hook(hook, with_kwargs=True)
        module.register_forward_hook(hook, with_kwargs=True)
        return module

    def _keep_call(
        self, given: Mapping[str, Any], logits: Tensor, cache: Any, before: Mapping[str, Any]
    ) -> None:
        ids, module = _array(given["input_ids"]), self.module
        length, kinds = ids.shape[1], layer_types(module)
        layer = kinds.index("full_attention") if "full_attention" in kinds else 0
        total = length if cache is None else int(cache.get_seq_length(layer))
        positions = given.get("position_ids")
        positions = np.arange(total - length, total) if positions is None else positions
        visible = _visible(given.get("attention_mask"), length, total)
        keys = _marks_in(module, cache, "full_attention")
        marks = () if keys is None else (keys[:, total - length : total], keys[:, :total])
        self._keep(ids, positions, logits, visible, *marks)
        if (window := _marks_in(module, cache, "sliding_attention")) is not None:
            kept = min(length, window.shape[1])
            self._note(window[:, -kept:], ids[:, -kept:], self.passes[-1].positions[:, -kept:])
        self.passes[-1] = dataclasses.replace(
            self.passes[-1],
            opaque=total > length and keys is None,
            state_after=sketch_of_cache(module, cache, len(ids)),
            window_size=sliding_window(module) or 0,
            **before,
        )

    def _note(self, marks: Array, ids: Array, positions: Array) -> None:
        made = map(Entry, ids.ravel().tolist(), positions.ravel().tolist())
        self._entries.update(zip(marks.ravel().tolist(), made, strict=True))

    def _keep(
        self,
        ids: Any,
        positions: Any,
        logits: Any,
        visible: Array | None,
        new: Array | None = None,
        keys: Array | None = None,
    ) -> None:
        ids = _array(ids)
        positions = np.broadcast_to(_array(positions), ids.shape)
        logits = _array(logits[:, -_COLUMNS:])
        if new is not None:
            self._note(new, ids, positions)
        if visible is not None:
            shape = (len(ids), 1, ids.shape[1], visible.shape[-1])
            visible = np.broadcast_to(visible, shape)[:, 0, -logits.shape[1] :].copy()
        self.passes.append(Pass(ids, positions, logits, visible, keys, self._entries))


def _array(values: Any) -> Array:
    """A copy, since the subject may change its own."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    return np.array(values)


def _marks(keys: Array) -> Array:
    """A hash `[B, S]` of keys `[B, H, S, D]`."""
    flat = np.ascontiguousarray(keys.swapaxes(1, 2), np.float32).reshape(*keys.shape[::2], -1)
    return flat.view(np.int32) @ _MIX[: flat.shape[-1]]


def _marks_in(module: Any, cache: Any, kind: str) -> Array | None:
    """Those of the first layer of this kind, if it holds any keys."""
    for each, layer in zip(layer_types(module), getattr(cache, "layers", ()), strict=False):
        if each == kind and layer.keys is not None and layer.keys.ndim == 4:
            # With the values, since the keys of a probe's first layer depend on position alone.
            return _marks(np.concatenate([_array(layer.keys), _array(layer.values)], -1))
    return None


def _visible(mask: Any, length: int, total: int) -> Array | None:
    """A transformers mask as booleans `[B, 1, T, S]`."""
    if isinstance(mask, Mapping):
        mask = mask["full_attention"]
    if mask is None:
        return None
    given = _array(mask)
    if given.ndim == 4:
        return (given if given.dtype == bool else given > -1e3)[:, :1, :, :total]
    if given.shape[1] != total or given.all():
        return None
    return given.astype(bool)[:, None, None] & np.tri(length, total, total - length, dtype=bool)
