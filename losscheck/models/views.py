"""One toy model, in each of the shapes in which decoders call their models."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from losscheck.models import toy
from losscheck.models.draft_head import HiddenStates
from losscheck.models.prefixes import LastSequence
from losscheck.models.real_views import FunctionView, LegacyOutput, View, tree_mask, view_of
from losscheck.models.toy import Array, Toy
from losscheck.transfers import sent_to

VIEWS = ("", "_fn", "_numpy", "_legacy", "_static", "_tree", "_tree_cached", "_stateful")
"""What follows `target` or `draft` in the name of each view."""

_REMEMBERED = 16  # short sequences come up again and again, and long ones never


@dataclass
class Model:
    """A toy on a device, with a count of the forward passes made through any of its views."""

    spec: Toy
    dtype: torch.dtype
    device: torch.device
    calls: int = 0
    tokens: int = 0  # those that the passes computed, but for whole sequences that it remembers

    def view(self, suffix: str) -> Any:
        """The view for one call of the subject."""
        if suffix == "":
            return self.module
        in_numpy = self.spec.family == "attention" or suffix in ("_fn", "_numpy")
        if suffix == "_stateful" or not in_numpy:
            return view_of(self.module, suffix)
        return (
            StaticCacheModel(self)
            if suffix == "_static"
            else FunctionView(self, _FUNCTIONS[suffix])
        )

    @functools.cached_property
    def config(self) -> Any:
        """It also has the name that gpt-fast gives to the number of positions."""
        self.module.config.block_size = self.spec.positions
        return self.module.config

    @functools.cached_property
    def module(self) -> Any:
        return self.spec.build(self.dtype, self.device, self.count_call)

    @functools.cached_property
    def hidden_states(self) -> HiddenStates:
        return HiddenStates(self.module, self.spec)

    @functools.cached_property
    def _last(self) -> LastSequence:
        return LastSequence(toy.weights_of(self.spec, np.float64))

    def count_call(self, tokens: int = 0) -> None:
        self.calls += 1
        self.tokens += tokens

    def forward(
        self, ids: Any, positions: Any, visible: Array | None, cache: toy.Cache | None = None
    ) -> Tensor:
        ids = _checked(ids, self.spec.vocabulary, "token id")
        self.count_call(ids.size)
        positions = _checked(positions, self.spec.positions, "position")
        if ids.ndim != 2:
            raise ValueError(f"expected token ids of shape [B, T], not {list(ids.shape)}")
        logits = toy.forward(toy.weights_of(self.spec), ids, positions, visible, cache)
        return self.tensor(logits)

    def tensor(self, values: Array) -> Tensor:
        return sent_to(self.device, torch.from_numpy(values))

    def logits(self, ids: Sequence[int]) -> Array:
        """Logits `[T, V]` in float64, which the caller must not change."""
        self.count_call()
        key = tuple(map(int, _plain(ids)))
        if self.spec.family == "attention" and self.spec.positions > toy.POSITIONS:
            return self._last.logits(_checked(key, self.spec.vocabulary, "token id"))
        return (_remembered if len(key) <= _REMEMBERED else _logits)(self.spec, key)


class StaticCacheModel(View):
    """`model(x [B, T], input_pos [T])` gives logits `[B, T, V]`, as in gpt-fast.

    Each token is written to the slot of its position, and sees the slots up to that one.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.setup_caches()

    def setup_caches(self, max_batch_size: int = 1, max_seq_length: int | None = None) -> None:
        length = max_seq_length or self._model.spec.positions
        shape = (max_batch_size, toy.HEADS, length, toy.WIDTH // toy.HEADS)
        self._slots = np.zeros((toy.LAYERS, 2, *shape), np.float32)

    def __call__(self, x: Tensor, input_pos: Tensor) -> Tensor:
        positions = _checked(input_pos, self._slots.shape[-2], "position").reshape(-1)
        used = positions.max() + 1

        def update(layer: int, key: Array, value: Array) -> tuple[Array, Array]:
            keys, values = self._slots[layer, :, : len(key)]
            keys[:, :, positions], values[:, :, positions] = key, value
            return keys[:, :, :used], values[:, :, :used]

        return self._model.forward(x, positions, np.arange(used) <= positions[:, None], update)


def _ids_to_logits(model: Model, ids: Sequence[int]) -> Tensor:
    return model.tensor(model.logits(ids).astype(np.float32))


def _ids_to_probabilities(model: Model, ids: Sequence[int]) -> Array:
    return softmax(model.logits(ids), axis=-1)


def _with_tuple_cache(
    model: Model,
    input_ids: Tensor,
    past_key_values: Sequence[Sequence[Tensor]] | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    use_cache: bool = True,
) -> LegacyOutput:
    past = past_key_values[0][0].shape[-2] if past_key_values else 0
    length = input_ids.shape[-1]
    visible = toy.causal(length, past)
    if attention_mask is not None:
        kept = np.array(attention_mask.tolist(), dtype=bool)[:, None, None]
        visible = kept if visible is None else kept & visible
    positions = np.arange(past, past + length) if position_ids is None else position_ids
    return _continued(model, input_ids, positions, visible, past_key_values)


def _continued(
    model: Model,
    ids: Any,
    positions: Any,
    visible: Array | None,
    past_key_values: Sequence[Sequence[Tensor]] | None,
) -> LegacyOutput:
    layers = []

    def update(layer: int, key: Array, value: Array) -> tuple[Array, Array]:
        if past_key_values:
            old_key, old_value = (states.cpu().numpy() for states in past_key_values[layer])
            key, value = np.concatenate([old_key, key], -2), np.concatenate([old_value, value], -2)
        layers.append((model.tensor(key), model.tensor(value)))
        return key, value

    return LegacyOutput(model.forward(ids, positions, visible, update), tuple(layers))


def _with_tree_mask(model: Model, ids: Any, position_ids: Any, mask: Any) -> Tensor:
    return model.forward([_plain(ids)], position_ids, tree_mask(mask, len(ids)))[0]


def _with_tree_and_cache(
    model: Model, ids: Any, position_ids: Any, mask: Any, past_key_values: Any = None
) -> LegacyOutput:
    visible = tree_mask(mask, len(ids), past_key_values)
    logits, cache = _continued(model, [_plain(ids)], position_ids, visible, past_key_values)
    return LegacyOutput(logits[0], cache)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_fn": _ids_to_logits,
    "_numpy": _ids_to_probabilities,
    "_legacy": _with_tuple_cache,
    "_tree": _with_tree_mask,
    "_tree_cached": _with_tree_and_cache,
}


def _logits(spec: Toy, ids: tuple[int, ...]) -> Array:
    return toy.exact_logits(spec, _checked([ids], spec.vocabulary, "token id"))[0]


_remembered = functools.lru_cache(maxsize=2048)(_logits)


def _plain(values: Any) -> Any:
    return values.tolist() if isinstance(values, Tensor) else values


def _checked(values: Any, limit: int, what: str) -> Array:
    """`values` as an array of indices. numpy would let a negative one wrap around."""
    array = np.array(_plain(values))
    if array.size == 0:
        raise ValueError("the model was called with no tokens")
    for extreme in (array.min(), array.max()):
        if not 0 <= extreme < limit:
            raise IndexError(f"the model was given {what} {extreme}, outside 0 to {limit - 1}")
    return array
