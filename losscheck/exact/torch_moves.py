"""Operations that only move elements: views, copies, indexing, concatenation and casts.

To learn where each element goes, the operation is run a second time on tensors of labels.
"""

from collections.abc import Callable
from typing import Any

import torch

from losscheck.exact import cells, torch_math
from losscheck.exact.cells import Cell
from losscheck.exact.torch_calls import Call, NoRule, convert

# For each operation, the positions of the arguments whose elements are moved.
_SOURCES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(
        """
        __getitem__ __iter__ view reshape flatten unflatten ravel squeeze unsqueeze squeeze_
        unsqueeze_ expand broadcast_to transpose t T mT permute movedim swapaxes narrow select
        unbind split chunk diagonal detach data contiguous clone repeat tile repeat_interleave
        flip roll gather take take_along_dim index_select masked_select cat concat concatenate
        stack hstack vstack atleast_1d atleast_2d view_as reshape_as expand_as
        """.split(),  # noqa: SIM905
        (0,),
    ),
    **dict.fromkeys(("__setitem__", "masked_fill", "masked_fill_"), (0, 2)),
    **dict.fromkeys(("scatter", "scatter_", "index_copy", "index_copy_"), (0, 3)),
    **dict.fromkeys(("copy_", "fill_"), (0, 1)),
    "zero_": (0,),
}
_SHAPED_LIKE = frozenset({"view_as", "reshape_as", "expand_as"})
_IN_PLACE = frozenset(
    {"__setitem__", "masked_fill_", "scatter_", "index_copy_", "copy_", "fill_", "zero_"}
)
_CASTS = "to type type_as cpu float double half bfloat16 long int short char byte bool as_tensor"
_MAX_LABELS = 1 << 16


class _Labels:
    """Numbers the symbolic elements from 1. Every concrete element has the label 0."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.cells: list[Cell] = [None]

    def of(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.of(item) for item in value]
        if isinstance(value, bool | int | float):
            return 0
        if not isinstance(value, torch.Tensor) or value.numel() > _MAX_LABELS:
            raise NoRule
        labels = [0] * value.numel()
        for position, cell in self.call.memory.symbols(value).items():
            labels[position] = len(self.cells)
            self.cells.append(cell)
        return torch.tensor(labels, dtype=torch.int64, device="cpu").view(value.shape)

    def store(self, result: torch.Tensor, labels: torch.Tensor) -> None:
        moved = [convert(self.cells[label], result.dtype) for label in labels.reshape(-1).tolist()]
        self.call.memory.store(result, moved)


def _move(call: Call) -> Any:
    sources = _SOURCES[call.name]
    if len(call.args) <= sources[-1] or call.kwargs.keys() & {"out", "reduce"}:
        raise NoRule
    if call.name not in _SHAPED_LIKE:
        others = [value for index, value in enumerate(call.args) if index not in sources]
        call.settle(others, list(call.kwargs.values()))
    first, in_place = call.args[0], call.name in _IN_PLACE
    if not call.memory.touches(call.args[index] for index in sources):
        return call.run()
    if not in_place:
        result = call.run()
        outputs = result if isinstance(result, tuple | list) else [result]
        if isinstance(first, torch.Tensor) and all(
            not isinstance(output, torch.Tensor) or call.memory.aliases(output, first)
            for output in outputs
        ):
            return result
    labels = _Labels(call)
    args = [labels.of(x) if index in sources else x for index, x in enumerate(call.args)]
    moved = call.function(*args, **call.kwargs)
    if in_place:
        result = call.run()
        labels.store(first, args[0])
    elif isinstance(result, torch.Tensor):
        labels.store(result, moved)
    else:
        for output, output_labels in zip(result, moved, strict=True):
            labels.store(output, output_labels)
    return result


def _fill(call: Call) -> Any:
    """`masked_fill` and `x[mask] = number` need not decide a lazy mask."""
    if len(call.args) == 3 and isinstance(call.args[2], int | float):
        tensor, mask, number = call.args
        if call.memory.symbols(mask) and mask.dtype == torch.bool and mask.shape == tensor.shape:
            return torch_math.select(call, mask, number, tensor)
    return _move(call)


def _pad(call: Call) -> Any:
    tensor, widths, mode, _ = call.bind("input", "pad", mode="constant", value=None)
    if mode != "constant" or call.memory.touches([*call.args[1:], *call.kwargs.values()]):
        raise NoRule
    labels = _Labels(call)
    moved, result = call.function(labels.of(tensor), widths), call.run()
    labels.store(result, moved)
    return result


def _cast(call: Call) -> Any:
    source = call.args[0] if call.args else None
    if not isinstance(source, torch.Tensor):
        raise NoRule
    result = call.run()
    if isinstance(result, torch.Tensor) and not call.memory.aliases(result, source):
        if result.device.type != "cpu":
            raise NoRule
        symbols = call.memory.symbols(source)
        if symbols:
            moved = [convert(symbols.get(index), result.dtype) for index in range(source.numel())]
            call.memory.store(result, moved)
    return result


def _construct(call: Call) -> Any:
    """`torch.tensor` of a tensor, or of nested lists of scalars."""
    if not call.args or isinstance(call.args[0], torch.Tensor):
        return _cast(call)

    def leaves(value: Any) -> list[Cell]:
        if isinstance(value, list | tuple):
            return [leaf for item in value for leaf in leaves(item)]
        return [call.memory.symbols(value).get(0)]

    result, found = call.run(), leaves(call.args[0])
    if len(found) != result.numel() or len(found) > cells.MAX_CELLS or not result.is_cpu:
        raise NoRule
    call.memory.store(result, [convert(cell, result.dtype) for cell in found])
    return result


RULES: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(_SOURCES, _move),
    **dict.fromkeys(("masked_fill", "masked_fill_", "__setitem__"), _fill),
    "pad": _pad,
    **dict.fromkeys(_CASTS.split(), _cast),
    **dict.fromkeys(("tensor", "as_tensor"), _construct),
}
