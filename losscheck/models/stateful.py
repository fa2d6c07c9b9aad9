"""A transformers model as a pure function on numpy arrays, for code in other frameworks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.models import compat

Layer = dict[str, NDArray[Any]]


class State(NamedTuple):
    """All that a model remembers. No call changes one, so to keep it is to take a snapshot."""

    position: int  # of the next token
    # Attention: "keys" and "values", [heads, S, D]; a window has only those that it still needs.
    # A recurrent layer: "convolution" and "recurrent", which have no axis of tokens to cut.
    layers: tuple[Layer, ...]


def advance(
    model: Any, ids: Sequence[int], state: State | None = None
) -> tuple[NDArray[np.float32], State]:
    """The logits `[T, V]` of `ids` after `state`, and the state after them."""
    position, layers = state or (0, ())
    kinds, window = compat.layer_types(model), compat.sliding_window(model)
    cache = compat.new_cache(model, rolls_back=False)

    def tensor(values: Any, dtype: torch.dtype = model.dtype) -> Tensor:
        return torch.tensor(np.array(values)[None], dtype=dtype, device=model.device)

    held = {}
    for index, layer in enumerate(layers):
        if "keys" in layer:
            cache.update(tensor(layer["keys"]), tensor(layer["values"]), index)
            held[kinds[index]] = layer["keys"].shape[-2]
        else:
            both = tensor(layer["convolution"]), tensor(layer["recurrent"], torch.float32)
            compat.set_recurrent_states(cache, index, *both)
    tokens = tensor(list(map(int, ids)), torch.long)
    length = tokens.shape[1]
    inputs = {"position_ids": tensor(range(position, position + length), torch.long)}
    if window:  # its layers hold fewer tokens than the others
        pasts = (held.get(kind, 0) for kind in ("full_attention", "sliding_attention"))
        visible = (np.tri(length, past + length, past, dtype=bool) for past in pasts)
        inputs["attention_mask"] = attention_masks(model, *visible)
    inputs[compat.cache_keyword()] = cache
    with torch.no_grad():
        output = model(input_ids=tokens, use_cache=True, **inputs)
    states = compat.states_of(output[compat.cache_keyword()])
    after = []
    for kind, (first, second) in zip(kinds, states, strict=True):
        names = ("convolution", "recurrent") if kind == "linear_attention" else ("keys", "values")
        if window and kind == "sliding_attention":
            first, second = first[:, :, 1 - window :], second[:, :, 1 - window :]
        after.append({names[0]: _array(first), names[1]: _array(second)})
    return _array(output.logits), State(position + length, tuple(after))


def attention_masks(model: Any, full: NDArray[np.bool_], sliding: NDArray[np.bool_]) -> Any:
    """The `attention_mask` for what each row may see `[T, S]`, in each kind of layer.

    A model takes such a mask as it is, so its window is applied here: to the last slots seen.
    """

    def additive(visible: NDArray[np.bool_]) -> Tensor:
        hidden = torch.from_numpy(~visible).to(model.device, model.dtype)
        return (hidden * torch.finfo(model.dtype).min)[None, None]

    if not (window := compat.sliding_window(model)):
        return additive(full)
    near = additive(sliding & (sliding[:, ::-1].cumsum(-1)[:, ::-1] <= window))
    if "full_attention" not in compat.layer_types(model):
        return near
    return {"full_attention": additive(full), "sliding_attention": near}


def _array(batch: Tensor) -> NDArray[np.float32]:
    return batch[0].float().cpu().numpy()
