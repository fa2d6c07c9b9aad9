"""Element-wise torch operations on symbolic elements."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from losscheck.exact import cells, lazy
from losscheck.exact.cells import SYMBOLIC, Cell, Opaque
from losscheck.exact.lazy import Lazy
from losscheck.exact.noise import COMPARISONS, Noise
from losscheck.exact.torch_calls import PRECISIONS, Call, NoRule, convert, describe

_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
}
_LOGIC = {"and": "minimum", "or": "maximum", "xor": "ne"}


def is_whole(cell: Cell) -> bool:
    return isinstance(cell, Lazy | int) or (isinstance(cell, float) and cell.is_integer())


def whole(cell: Cell) -> lazy.Discrete:
    return cell if isinstance(cell, Lazy) else int(cell)


def _load(call: Call, operands: Sequence[Any]) -> list[tuple[Cell, ...]]:
    """The operands' cells, broadcast and zipped. Read them before an in-place call runs."""
    if not all(isinstance(x, torch.Tensor | int | float) for x in operands):
        raise NoRule
    shapes = {x.shape for x in operands if isinstance(x, torch.Tensor)}
    try:
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise NoRule from None
    continuous = any(
        not isinstance(cell, Lazy) for x in operands for cell in call.memory.symbols(x).values()
    )
    if not continuous and torch.Size(shape).numel() > cells.MAX_CELLS:
        raise NoRule
    return list(zip(*(call.memory.load(x, shape) for x in operands), strict=True))


def _finish(call: Call, results: Sequence[Cell]) -> torch.Tensor:
    returned = call.run()
    result = call.args[0] if returned is None else returned  # `__setitem__`
    # Logits often come from numpy, and noise is added to them in place.
    call.memory.store(result, [convert(cell, result.dtype) for cell in results], shared=True)
    return returned


def _pair(name: str, left: Cell, right: Cell, dtype: torch.dtype) -> Cell:
    """One element of a binary operation, or None if the real operation gets it right."""
    if isinstance(left, Noise | Opaque) or isinstance(right, Noise | Opaque):
        if dtype not in PRECISIONS:
            opaque = [side for side in (left, right) if isinstance(side, Opaque)]
            return Opaque(opaque[0].origin if opaque else f"noise in {describe(dtype)}")
        return cells.binary(name, left, right, PRECISIONS[dtype])
    if not isinstance(left, Lazy) and not isinstance(right, Lazy):
        return None
    if name not in lazy.OPERATIONS or not (is_whole(left) and is_whole(right)):
        raise NoRule
    if dtype not in (torch.int64, torch.int32, torch.bool, *PRECISIONS):
        raise NoRule
    return lazy.combine(name, whole(left), whole(right))


def _binary(name: str, reflected: bool, call: Call) -> torch.Tensor:
    second = next((key for key in ("exponent", "min", "max") if key in call.kwargs), "other")
    operands = call.bind("input", second)
    if reflected:
        operands.reverse()
    pairs = _load(call, operands)
    dtype = torch.result_type(*operands)
    return _finish(call, [_pair(name, left, right, dtype) for left, right in pairs])


def _unary(name: str, call: Call) -> torch.Tensor:
    (tensor,) = call.bind("input")
    results: list[Cell] = []
    for (cell,) in _load(call, [tensor]):
        if isinstance(cell, Lazy):
            raise NoRule
        if isinstance(cell, Noise):
            results.append(cells.unary(name, cell, PRECISIONS[tensor.dtype]))
        else:
            results.append(Opaque(cell.origin) if isinstance(cell, Opaque) else None)
    return _finish(call, results)


def _logic(name: str, bitwise: bool, call: Call) -> torch.Tensor:
    operands = call.bind("input") if name == "not" else call.bind("input", "other")
    if bitwise and any(getattr(x, "dtype", type(x)) not in (torch.bool, bool) for x in operands):
        raise NoRule
    results = []
    for row in _load(call, operands):
        if not all(map(is_whole, row)):
            raise NoRule
        truths = [lazy.truth(whole(cell)) for cell in row]
        if name == "not":
            results.append(lazy.combine("eq", *truths, 0))
        else:
            results.append(lazy.combine(_LOGIC[name], *truths))
    return _finish(call, results)


def _clamp(call: Call) -> torch.Tensor:
    tensor, low, high = call.bind("input", min=None, max=None)
    call.settle(low, high)
    limits = {name: x for name, x in (("maximum", low), ("minimum", high)) if x is not None}
    if any(getattr(x, "dtype", tensor.dtype) != tensor.dtype for x in limits.values()):
        raise NoRule
    results: list[Cell] = []
    for cell, *numbers in _load(call, [tensor, *limits.values()]):
        if not isinstance(cell, SYMBOLIC):
            results.append(None)
            continue
        for name, number in zip(limits, numbers, strict=True):
            if isinstance(cell, SYMBOLIC):
                cell = _pair(name, cell, number, tensor.dtype)
            else:
                cell = max(cell, number) if name == "maximum" else min(cell, number)
        results.append(cell)
    return _finish(call, results)


def _nan_to_num(call: Call) -> torch.Tensor:
    """Noise is never NaN, so it passes through if it is finite too."""
    tensor, *_ = call.bind("input", nan=None, posinf=None, neginf=None)
    held = [cell for (cell,) in _load(call, [tensor])]
    for cell in held:
        if isinstance(cell, Opaque) or (
            isinstance(cell, Noise) and not np.isfinite(cell.span).all()
        ):
            raise NoRule
    return _finish(call, [cell if isinstance(cell, SYMBOLIC) else None for cell in held])


def _where(call: Call) -> torch.Tensor:
    if call.function is torch.Tensor.where:
        chosen, condition, other = call.bind("input", "condition", "other")
    else:
        condition, chosen, other = call.bind("condition", "input", "other")
    return select(call, condition, chosen, other)


def select(call: Call, condition: Any, chosen: Any, other: Any) -> Any:
    """Run a call that takes `chosen` where `condition` holds, and `other` elsewhere."""
    results = []
    for test, left, right in _load(call, [condition, chosen, other]):
        if isinstance(test, Lazy) and is_whole(left) and is_whole(right):
            results.append(lazy.combine("where", test, whole(left), whole(right)))
        else:
            results.append(left if cells.concrete(call.path, test, "`where`") else right)
    return _finish(call, results)


def extremum(name: str, call: Call) -> torch.Tensor:
    """`torch.max(a, b)` and `torch.min(a, b)`."""
    return _binary(name, False, call)


def _spellings(name: str) -> list[str]:
    return [name, f"{name}_", f"__{name}__", f"__i{name}__"]


def _rules() -> dict[str, Callable[[Call], Any]]:
    rules: dict[str, Callable[[Call], Any]] = {"where": _where}
    for spelled in (*cells.UNARY, *cells.BINARY, *_SYNONYMS):
        name = _SYNONYMS.get(spelled, spelled)
        rule = partial(_unary, name) if name in cells.UNARY else partial(_binary, name, False)
        rules.update(dict.fromkeys(_spellings(spelled), rule))
        if name in cells.BINARY and name not in COMPARISONS:
            rules[f"__r{spelled}__"] = partial(_binary, name, True)
    for name in (*_LOGIC, "not"):
        rules.update(dict.fromkeys(_spellings(f"logical_{name}"), partial(_logic, name, False)))
        bitwise = [*_spellings(f"bitwise_{name}"), f"__{name}__", f"__i{name}__", f"__r{name}__"]
        rules.update(dict.fromkeys(bitwise, partial(_logic, name, True)))
    rules["__invert__"] = partial(_logic, "not", True)
    rules.update(dict.fromkeys(("clamp", "clamp_", "clip", "clip_"), _clamp))
    rules.update(dict.fromkeys(("nan_to_num", "nan_to_num_"), _nan_to_num))
    return rules


RULES = _rules()
