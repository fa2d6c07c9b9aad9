"""Torch operations along a dimension: sums, scans, argmax, top-k, sorts and searches."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from losscheck.exact import cells, lazy, torch_math
from losscheck.exact.cells import SYMBOLIC, Cell, Opaque
from losscheck.exact.lazy import Lazy
from losscheck.exact.noise import Noise
from losscheck.exact.torch_calls import PRECISIONS, Call, NoRule, convert
from losscheck.exact.torch_math import is_whole, whole

_FOLDS = {"sum": "add", "prod": "mul", "all": "minimum", "any": "maximum"}
_SCANS = {"cumsum": "add", "cumprod": "mul"}


def _rows(call: Call, tensor: Any, dim: Any) -> list[list[Cell]]:
    """The rows of `tensor` along `dim`; with None, all of it as one row."""
    if not isinstance(tensor, torch.Tensor) or not isinstance(dim, int | None):
        raise NoRule
    if not 0 < tensor.numel() <= cells.MAX_CELLS or not call.memory.symbols(tensor):
        raise NoRule
    if dim is None or tensor.dim() == 0:
        return [call.memory.load(tensor)]
    if not -tensor.dim() <= dim < tensor.dim():
        raise NoRule
    flat, width = call.memory.load(tensor.movedim(dim, -1)), tensor.shape[dim]
    return [flat[start : start + width] for start in range(0, len(flat), width)]


def _whole_rows(call: Call, tensor: Any, dim: Any) -> list[list[lazy.Discrete]]:
    rows = _rows(call, tensor, dim)
    if not all(is_whole(cell) for row in rows for cell in row):
        raise NoRule
    return [[whole(cell) for cell in row] for row in rows]


def _store(call: Call, result: torch.Tensor, values: Sequence[Cell]) -> None:
    call.memory.store(result, [convert(value, result.dtype) for value in values])


def _store_rows(call: Call, result: torch.Tensor, dim: int, rows: Sequence[list[Cell]]) -> None:
    _store(call, result.movedim(dim, -1), [cell for row in rows for cell in row])


def _fold(call: Call) -> torch.Tensor:
    tensor, dim, _, _ = call.bind("input", dim=None, keepdim=False, dtype=None)
    rows = _whole_rows(call, tensor, dim)
    if call.name in ("all", "any"):
        rows = [[lazy.truth(cell) for cell in row] for row in rows]
    result = call.run()
    if result.dtype not in (torch.int64, torch.int32, torch.bool, *PRECISIONS):
        raise NoRule
    _store(call, result, [lazy.fold(_FOLDS[call.name], row) for row in rows])
    return result


def _scan(call: Call) -> torch.Tensor:
    tensor, dim, _ = call.bind("input", "dim", dtype=None)
    rows = _whole_rows(call, tensor, dim)
    result = call.run()
    if result.dtype not in (torch.int64, torch.int32, *PRECISIONS):
        raise NoRule
    step = partial(lazy.combine, _SCANS[call.name])
    _store_rows(call, result, dim, [list(accumulate(row, step)) for row in rows])
    return result


def _best(call: Call, row: list[Cell], largest: bool) -> tuple[Cell, Cell]:
    """The best value in a row and its index; None for what the real operation gets right."""
    if not any(isinstance(cell, SYMBOLIC) for cell in row):
        return None, None
    if all(map(is_whole, row)):
        entries = [whole(cell) for cell in row]
        value = lazy.fold("maximum" if largest else "minimum", entries)
        return value, lazy.first_extreme(entries, largest)
    (index,) = cells.ranks(call.path, row, 1, largest=largest, first_wins_ties=True)
    return Opaque("the winning value of an argmax over noise"), index


def _argbest(call: Call) -> torch.Tensor:
    tensor, dim, _ = call.bind("input", dim=None, keepdim=False)
    rows = _rows(call, tensor, dim)
    result = call.run()
    _store(call, result, [_best(call, row, call.name == "argmax")[1] for row in rows])
    return result


def _extreme(call: Call) -> Any:
    if "other" in call.kwargs or any(isinstance(x, torch.Tensor) for x in call.args[1:]):
        return torch_math.extremum(f"{call.name}imum", call)
    tensor, dim, _ = call.bind("input", dim=None, keepdim=False)
    rows = _rows(call, tensor, dim)
    result = call.run()
    values, indices = zip(*(_best(call, row, "max" in call.name) for row in rows), strict=True)
    if isinstance(result, torch.Tensor):
        _store(call, result, values)
    else:
        _store(call, result.values, values)
        _store(call, result.indices, indices)
    return result


def _order(call: Call) -> Any:
    """`topk`, `sort` and `argsort`."""
    if call.name == "topk":
        tensor, count, dim, largest, ordered = call.bind(
            "input", "k", dim=-1, largest=True, sorted=True
        )
        call.settle(count)
        stable = False
        if not ordered and count > 1:
            raise NoRule
    else:
        tensor, dim, largest, stable = call.bind("input", dim=-1, descending=False, stable=False)
    rows = _rows(call, tensor, dim)
    if not any(isinstance(cell, Noise | Opaque) for row in rows for cell in row):
        raise NoRule
    result = call.run()
    indices = result if call.name == "argsort" else result.indices
    count = indices.numel() // len(rows)
    # Rows of plain numbers keep the real result, ties included.
    ranked = [
        cells.ranks(call.path, row, count, largest=largest, first_wins_ties=bool(stable))
        if any(isinstance(cell, SYMBOLIC) for cell in row)
        else None
        for row in rows
    ]
    _store_rows(call, indices, dim, [row or [None] * count for row in ranked])
    if call.name != "argsort":
        value = Opaque("a sorted value of noise")
        _store_rows(call, result.values, dim, [[value if row else None] * count for row in ranked])
    return result


def _softmax(call: Call) -> torch.Tensor:
    """A softmax of noise keeps only which entry is the largest."""
    tensor, dim, *_ = call.bind("input", "dim", _stacklevel=None, dtype=None)
    rows = _rows(call, tensor, dim)
    if dim is None or any(isinstance(cell, Lazy) for row in rows for cell in row):
        raise NoRule
    result = call.run()
    if result.dtype not in PRECISIONS:
        raise NoRule
    _store_rows(call, result, dim, [cells.squashed(row) for row in rows])
    return result


def _search(call: Call) -> torch.Tensor:
    if call.name == "bucketize":
        values, edges, _, right = call.bind("input", "boundaries", out_int32=False, right=False)
    else:
        edges, values, _, right, side = call.bind(
            "sorted_sequence", "input", out_int32=False, right=False, side=None
        )
        right = right or side == "right"
    call.settle(edges)
    dtype = torch.result_type(edges, values)
    if dtype not in PRECISIONS or not call.memory.symbols(values) or edges.numel() == 0:
        raise NoRule
    loaded = call.memory.load(values)
    if any(isinstance(cell, Lazy) for cell in loaded):
        raise NoRule
    result = call.run()
    rows = edges.reshape(math.prod(edges.shape[:-1]), -1).tolist()
    per_row = len(loaded) // len(rows)
    found = [
        cells.search(rows[index // per_row], cell, right, PRECISIONS[dtype])
        if isinstance(cell, SYMBOLIC)
        else None
        for index, cell in enumerate(loaded)
    ]
    _store(call, result, found)
    return result


RULES: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(_FOLDS, _fold),
    **dict.fromkeys(_SCANS, _scan),
    **dict.fromkeys(("argmax", "argmin"), _argbest),
    **dict.fromkeys(("max", "min", "amax", "amin"), _extreme),
    **dict.fromkeys(("topk", "sort", "argsort"), _order),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("searchsorted", "bucketize"), _search),
}
