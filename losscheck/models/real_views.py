"""A real transformers model, in each of the shapes of `views`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.models.compat import cache_from_tuples, cache_to_tuples
from losscheck.models.views import LegacyOutput


def view_of(model: Any, suffix: str) -> Any:
    if suffix == "":
        return model
    return _StaticCache(model) if suffix == "_static" else partial(_FUNCTIONS[suffix], model)


class _StaticCache:
    """Each token is written to the slot of its position, and sees the slots up to that one."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.setup_caches()

    def setup_caches(self, max_batch_size: int = 1, max_seq_length: int | None = None) -> None:
        self._slots: Sequence[Sequence[Tensor]] = ()

    def __call__(self, x: Tensor, input_pos: Tensor) -> Tensor:
        positions = input_pos.reshape(-1).tolist()
        start, end = positions[0], positions[0] + len(positions)
        if positions != list(range(start, end)):
            steps = (self(x[:, [i]], input_pos.reshape(-1)[[i]]) for i in range(len(positions)))
            return torch.cat(list(steps), 1)
        past = [[_resized(states, start) for states in layer] for layer in self._slots]
        places = torch.tensor([positions], device=x.device)
        logits, written = _with_tuple_cache(self._model, x, past if start else None, None, places)
        self._slots = [
            [torch.cat([new, old[..., end:, :]], -2) for new, old in zip(*pair, strict=True)]
            for pair in zip(written, self._slots or written, strict=True)
        ]
        return logits


def _resized(states: Tensor, length: int) -> Tensor:
    """Cut to `length` slots. Those that were never written hold zeros."""
    return torch.nn.functional.pad(states, (0, 0, 0, length - states.shape[-2]))


def _ids_to_logits(model: Any, ids: Sequence[int], **inputs: Tensor) -> Tensor:
    rows = torch.tensor([list(map(int, ids))], device=model.device)
    return model(input_ids=rows, use_cache=False, **inputs).logits[0].float()


def _ids_to_probabilities(model: Any, ids: Sequence[int]) -> NDArray[Any]:
    return _ids_to_logits(model, ids).cpu().double().softmax(-1).numpy()


def _with_tuple_cache(
    model: Any,
    input_ids: Tensor,
    past_key_values: Sequence[Sequence[Tensor]] | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    use_cache: bool = True,
) -> LegacyOutput:
    output = model(
        input_ids=input_ids,
        past_key_values=cache_from_tuples(model, past_key_values or ()),
        attention_mask=attention_mask,
        position_ids=position_ids,
        use_cache=True,
    )
    return LegacyOutput(output.logits.float(), cache_to_tuples(output.past_key_values))


def _with_tree_mask(model: Any, ids: Any, position_ids: Any, mask: Any) -> Tensor:
    hidden = ~torch.as_tensor(mask, device=model.device).bool()
    additive = hidden.to(model.dtype) * torch.finfo(model.dtype).min
    positions = torch.as_tensor(position_ids, device=model.device).reshape(1, -1)
    return _ids_to_logits(model, ids, attention_mask=additive[None, None], position_ids=positions)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_fn": _ids_to_logits,
    "_numpy": _ids_to_probabilities,
    "_legacy": _with_tuple_cache,
    "_tree": _with_tree_mask,
}
