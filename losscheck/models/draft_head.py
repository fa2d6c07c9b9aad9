"""A draft head on a toy's hidden states, as in EAGLE and MTP, of any quality up to perfect.

A head that is not trained is seldom right twice running, so the end of a long draft goes untested.
This one notes the context behind each hidden state that the target gives out, and continues that
context with the draft toy. A hidden state that it does not know gives a poor but valid draft.
"""

from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from losscheck.models import compat, toy
from losscheck.models.toy import Array, Toy

_PASSES = 256  # of the target, and of the head, whose hidden states are still known


@dataclass(frozen=True)
class _Context:
    tokens: tuple[int, ...] = ()  # those that follow what `layers` hold
    layers: tuple[tuple[Tensor, Tensor], ...] = ()  # keys and values [heads, S, D]
    slots: Any = None  # of these, the ones that belong to the context
    position: int = 0  # of the first of `tokens`


class HiddenStates:
    """The contexts behind the latest hidden states of `module`, a target."""

    def __init__(self, module: Any, spec: Toy) -> None:
        self._reads_cache = spec.family == "attention"
        self.clear()
        # Not a bound method, so that a copy of the module reports here too.
        module.base_model.register_forward_hook(lambda *given: self._note(*given), with_kwargs=True)

    def clear(self) -> None:
        self._of_target: deque[dict[bytes, _Context]] = deque(maxlen=_PASSES // 4)
        self.of_head: deque[dict[bytes, _Context]] = deque(maxlen=_PASSES)
        self._texts: dict[int, tuple[int, ...]] = {}

    def behind(self, hidden: bytes) -> _Context:
        known = (each for passes in (self._of_target, self.of_head) for each in reversed(passes))
        return next((each[hidden] for each in known if hidden in each), _Context())

    def _note(self, _: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        ids = args[0] if args else kwargs.get("input_ids")
        if ids is None or ids.ndim != 2:
            return
        cache = getattr(output, compat.cache_keyword(), None)
        filled = hasattr(cache, "get_seq_length")
        past = int(cache.get_seq_length()) - ids.shape[1] if filled else 0  # type: ignore[union-attr]
        positions = kwargs.get("position_ids")
        if positions is None or positions.ndim != 2:
            positions = torch.arange(past, past + ids.shape[1])
        found = {}
        for row, states in enumerate(output[0]):
            places = positions.expand(ids.shape)[row].tolist()
            text = self._texts.get(row, ())[:past] + tuple(ids[row].tolist())
            self._texts[row], layers = text, ()
            if self._reads_cache and filled:
                layers = tuple((k[row], v[row]) for k, v in compat.states_of(cache))  # type: ignore[assignment]
            for index, key in list(enumerate(_keys(states)))[-toy.POSITIONS :]:
                slots = _seen(kwargs.get("attention_mask"), row, index, past)
                found[key] = (
                    _Context((), layers, slots, places[index] + 1)
                    if layers
                    else _Context(tuple(text[i] for i in slots[slots < len(text)]))
                )
        self._of_target.append(found)


class DraftHead:
    """`head(hidden [..., H], token [...])` gives the next logits `[..., V]` and hidden state."""

    def __init__(self, draft: Any, states: HiddenStates) -> None:
        self._draft, self._states = draft, states
        self.device: torch.device = draft.device
        states.clear()  # so that a call of the subject does not depend on those before it

    @property
    def config(self) -> Any:
        return self._draft.config

    def __call__(self, hidden: Tensor, token: Any) -> tuple[Tensor, Tensor]:
        self._draft.count_call()
        spec, shape = self._draft.spec, hidden.shape[:-1]
        tokens = torch.as_tensor(token).reshape(-1).tolist()
        if hidden.shape[-1:] != (spec.head.shape[1],) or len(tokens) != shape.numel():
            raise ValueError(
                f"draft_head takes one token for each hidden state of {spec.head.shape[1]}, but "
                f"got {len(tokens)} for the shape {list(hidden.shape)}"
            )
        if not all(0 <= each < spec.vocabulary for each in tokens):
            raise IndexError(f"draft_head was given a token id outside 0 to {spec.vocabulary - 1}")
        before = map(self._states.behind, _keys(hidden))
        contexts = [replace(c, tokens=(*c.tokens, t)) for c, t in zip(before, tokens, strict=True)]
        states = np.stack([_last_state(spec, context) for context in contexts])
        logits, after = (
            torch.from_numpy(each).to(hidden.device, hidden.dtype).reshape(*shape, -1)
            for each in (states @ spec.head.T, states)
        )
        self._states.of_head.append(dict(zip(_keys(after), contexts, strict=True)))
        return logits, after


def _keys(hidden: Tensor) -> list[bytes]:
    rows = hidden.detach().reshape(-1, hidden.shape[-1]).float().cpu().numpy()
    return [row.tobytes() for row in rows]


def _seen(mask: Any, row: int, index: int, past: int) -> Array:
    """The slots that the new token `index` of a row attends to."""
    if not torch.is_tensor(mask) or mask.ndim not in (2, 4):
        return np.arange(past + index + 1)
    mine = mask[min(row, len(mask) - 1)]
    mine = mine[: past + index + 1] if mask.ndim == 2 else mine[0, index]
    additive = mask.ndim == 4 and mask.is_floating_point()
    return np.flatnonzero((mine == 0 if additive else mine != 0).cpu().numpy())


def _last_state(spec: Toy, context: _Context) -> Array:
    ids = np.array([context.tokens[-spec.positions :]]).clip(max=spec.vocabulary - 1)
    if not context.layers:
        return spec.final_states(ids)[0, -1]

    def update(layer: int, key: Array, value: Array) -> tuple[Array, Array]:
        keys, values = (
            np.concatenate([old.detach().float().cpu().numpy()[None, :, context.slots], new], -2)
            for old, new in zip(context.layers[layer], (key, value), strict=True)
        )
        return keys, values

    length = ids.shape[1]
    # A head may draft past the last position, as a head with no positions of its own could.
    positions = np.arange(context.position, context.position + length).clip(max=spec.positions - 1)
    visible = toy.causal(length, len(context.slots))
    return toy.forward(toy.headless(toy.weights_of(spec)), ids, positions, visible, update)[0, -1]
