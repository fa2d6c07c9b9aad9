"""A real transformers model, in each of the shapes of `views`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.errors import UsageError
from losscheck.models import stateful
from losscheck.models.compat import cache_from_tuples, cache_keyword, cache_to_tuples


class LegacyOutput(NamedTuple):
    logits: Tensor
    past_key_values: tuple[tuple[Tensor, Tensor], ...]


class View:
    """What code reads from a model, besides calling it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.device: torch.device = model.device

    @property
    def config(self) -> Any:
        return self._model.config


class FunctionView(View):
    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        super().__init__(model)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._model, *args, **kwargs)


def view_of(model: Any, suffix: str) -> Any:
    if suffix == "":
        return model
    if suffix == "_head":
        raise UsageError("only `losscheck check` has a `draft_head` to give; bind your own")
    return _StaticCache(model) if suffix == "_static" else FunctionView(model, _FUNCTIONS[suffix])


def tree_mask(mask: Any, length: int, past_key_values: Any = None) -> NDArray[np.bool_]:
    """The mask that a tree view was given for `length` new tokens, checked."""
    past = past_key_values[0][0].shape[-2] if past_key_values else 0
    if isinstance(mask, Tensor):
        mask = (mask if mask.dtype == torch.bool else mask.float()).cpu().numpy()
    given = np.asarray(mask)
    visible = given.astype(bool)
    if given.shape != (length, past + length) or (given != visible).any():
        shape = f"[T, {past} + T]" if past else "[T, T]"
        raise ValueError(f"the mask must be {shape}, and true where a row may attend to a column")
    return visible


class _StaticCache(View):
    """Each token is written to the slot of its position, and sees the slots up to that one."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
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
        attention_mask=attention_mask,
        position_ids=position_ids,
        use_cache=True,
        **{cache_keyword(): cache_from_tuples(model, past_key_values or ())},
    )
    return LegacyOutput(output.logits.float(), cache_to_tuples(output[cache_keyword()]))


def _with_tree_mask(model: Any, ids: Any, position_ids: Any, mask: Any) -> Tensor:
    return _ids_to_logits(
        model, ids, **_tree_inputs(model, position_ids, tree_mask(mask, len(ids)))
    )


def _with_tree_and_cache(
    model: Any, ids: Any, position_ids: Any, mask: Any, past_key_values: Any = None
) -> LegacyOutput:
    inputs = _tree_inputs(model, position_ids, tree_mask(mask, len(ids), past_key_values))
    rows = torch.tensor([list(map(int, ids))], device=model.device)
    logits, cache = _with_tuple_cache(model, rows, past_key_values, **inputs)
    return LegacyOutput(logits[0], cache)


def _tree_inputs(model: Any, position_ids: Any, visible: NDArray[np.bool_]) -> dict[str, Any]:
    return {
        "attention_mask": stateful.attention_masks(model, visible, visible),
        "position_ids": torch.as_tensor(position_ids, device=model.device).reshape(1, -1),
    }


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_fn": _ids_to_logits,
    "_numpy": _ids_to_probabilities,
    "_legacy": _with_tuple_cache,
    "_tree": _with_tree_mask,
    "_tree_cached": _with_tree_and_cache,
    "_stateful": stateful.advance,
}
