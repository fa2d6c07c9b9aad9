"""Stand-ins for Python floats and numpy arrays that hold noise.

A proxy carries the real value beside its cells. Each operation runs on the real values too, which
gives the result's type and shape, and lets a proxy that outlives its run act as a plain number.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from losscheck.exact import cells, escapes, hooks
from losscheck.exact.cells import SYMBOLIC, Cell
from losscheck.exact.lazy import Lazy
from losscheck.exact.noise import Noise, Precision
from losscheck.exact.path import Path

_UFUNCS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "power": "pow",
    "negative": "neg",
    "absolute": "abs",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
}
_MOVES = ("reshape", "ravel", "flatten", "squeeze", "transpose", "copy", "expand_dims", "take")


def real(value: Any) -> Any:
    return value.real_value if issubclass(type(value), Proxy) else value


def lend(path: Path, value: Any, held: Sequence[Cell]) -> Any:
    """`value` with `held` as its elements: a proxy if any is still random, else a plain value."""
    held = [cell.force() if isinstance(cell, Lazy) else cell for cell in held]
    if any(isinstance(cell, SYMBOLIC) for cell in held):
        if np.asarray(value).dtype.kind != "f":
            culprit = next(cell for cell in held if isinstance(cell, SYMBOLIC))
            cells.refuse_use(path, culprit, "a comparison or an argmax")
        path.lent_proxies = True
        return (Array if isinstance(value, np.ndarray) else Proxy)(path, value, held)
    if isinstance(value, np.ndarray):
        return np.array(held, dtype=value.dtype).reshape(value.shape)
    return type(value)(held[0])


def _grid(value: Any) -> np.ndarray:
    """The cells of a proxy or the numbers of a plain value, as an array of objects."""
    if not issubclass(type(value), Proxy):
        return np.asarray(value).astype(object)
    grid = np.empty(len(value.cells), dtype=object)
    for index, cell in enumerate(value.cells):
        grid[index] = cell
    return grid.reshape(np.shape(value.real_value))


def _precision(path: Path, *values: Any) -> Precision:
    dtype = np.result_type(*(x if np.isscalar(x) else np.asarray(x) for x in values))
    if dtype not in (np.float32, np.float64):
        path.refuse(f"noise in {dtype} (half or extended precision) is not modelled")
    return dtype.type


def _active(*operands: Any) -> Path | None:
    """The run that the proxies among `operands` belong to, if one is still going."""
    path = hooks.current_path()
    for operand in operands:
        if not issubclass(type(operand), Proxy):
            continue
        if path is None and operand.path.live:
            operand.path.refuse("noise is used on another thread")
        if path is not None and operand.path is not path:
            path.refuse("a random value is kept from an earlier call")
    return path


def elementwise(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    """The operation that `cells` knows as `name` and Python as `function`."""
    path = _active(*operands)
    reals = [real(operand) for operand in operands]
    with np.errstate(all="ignore"):
        result = function(*reals)
    if path is None:
        return result
    precision = _precision(path, *reals)
    rule: Any = cells.unary if len(operands) == 1 else cells.binary
    if np.ndim(result) == 0:
        rows = [[x.cells[0] if issubclass(type(x), Proxy) else x for x in operands]]
    else:
        grids = np.broadcast_arrays(*map(_grid, operands))
        rows = list(map(list, zip(*(grid.flat for grid in grids), strict=True)))
    held = [
        rule(name, *row, precision) if any(isinstance(x, SYMBOLIC) for x in row) else number
        for row, number in zip(rows, np.ravel(result).tolist(), strict=True)
    ]
    return lend(path, result, held)


def _operator(name: str, function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "Proxy", other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            mine = self if self.path.live else self.real_value
            operation = getattr(torch, name)
            return operation(other, mine) if reflected else operation(mine, other)
        if not isinstance(real(other), int | float | np.number | np.bool_ | np.ndarray | list):
            if other is None or isinstance(other, str):
                return NotImplemented
            self._unmodelled(f"arithmetic with a {type(other).__name__}")
        return elementwise(name, function, *((other, self) if reflected else (self, other)))

    return method


def _unsupported(name: str) -> Any:
    def method(self: "Proxy", *args: Any) -> Any:
        self._unmodelled(f"`{name}`")
        return getattr(self.real_value, name)(*map(real, args))

    return method


class Proxy:
    """A float that depends on noise. `isinstance` sees the type of its real value."""

    __array_priority__ = 1000

    def __init__(self, path: Path, real_value: Any, held: Sequence[Cell]) -> None:
        self.path = path
        self.real_value = real_value
        self.cells = held

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real_value)

    def _unmodelled(self, use: str) -> None:
        """Refuse, unless the run is over and the real value may stand in."""
        if (path := _active(self)) is not None:
            path.refuse(f"continuous noise reaches {use}, which is not modelled")

    __add__, __radd__ = _operator("add", operator.add), _operator("add", operator.add, True)
    __sub__, __rsub__ = _operator("sub", operator.sub), _operator("sub", operator.sub, True)
    __mul__, __rmul__ = _operator("mul", operator.mul), _operator("mul", operator.mul, True)
    __pow__, __rpow__ = _operator("pow", operator.pow), _operator("pow", operator.pow, True)
    __truediv__ = _operator("div", operator.truediv)
    __rtruediv__ = _operator("div", operator.truediv, True)
    __lt__, __le__ = _operator("lt", operator.lt), _operator("le", operator.le)
    __gt__, __ge__ = _operator("gt", operator.gt), _operator("ge", operator.ge)
    __eq__, __ne__ = _operator("eq", operator.eq), _operator("ne", operator.ne)
    __hash__ = _unsupported("__hash__")
    __round__ = _unsupported("__round__")
    __ceil__, __divmod__ = _unsupported("__ceil__"), _unsupported("__divmod__")
    __mod__, __rmod__ = _unsupported("__mod__"), _unsupported("__rmod__")
    __floordiv__, __rfloordiv__ = _unsupported("__floordiv__"), _unsupported("__rfloordiv__")
    __repr__, __str__ = _unsupported("__repr__"), _unsupported("__str__")
    __format__, __reduce_ex__ = _unsupported("__format__"), _unsupported("__reduce_ex__")

    def apply(self, name: str, function: Callable[[Any], Any]) -> Any:
        """The function of one argument that `cells` knows as `name`."""
        return elementwise(name, function, self)

    def __neg__(self) -> Any:
        return self.apply("neg", operator.neg)

    def __abs__(self) -> Any:
        return self.apply("abs", abs)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> float:
        if (path := _active(self)) is not None:
            escapes.refuse_float(path)
        return float(self.real_value)

    def _integer(self, rounding: str) -> int:
        result = getattr(math, rounding)(self.real_value)
        if (path := _active(self)) is None:
            return result
        (cell,) = self.cells
        rounded = cells.to_integer(cell, rounding) if isinstance(cell, Noise) else cell
        return cells.concrete(path, rounded, "`int`")

    def __int__(self) -> int:
        return self._integer("trunc")

    __trunc__ = __int__

    def __floor__(self) -> int:
        return self._integer("floor")

    def item(self) -> Any:
        """The same noise, as a Python float."""
        value = np.asarray(self.real_value).item()
        return value if (path := _active(self)) is None else lend(path, value, self.cells)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "real_value":
            raise AttributeError(name)
        attribute = getattr(self.real_value, name)
        if name not in ("shape", "ndim", "size", "dtype"):
            self._unmodelled(f"`.{name}`")
        return attribute

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        self._unmodelled("`numpy.array`")
        return np.array(self.real_value, dtype=dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = _UFUNCS.get(ufunc.__name__, ufunc.__name__)
        if method == "__call__" and not kwargs and name in cells.UNARY | cells.BINARY:
            return elementwise(name, ufunc, *inputs)
        self._unmodelled(f"`numpy.{ufunc.__name__}`" + (" in place" if "out" in kwargs else ""))
        return getattr(ufunc, method)(*map(real, inputs), **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name in _FUNCTIONS and _active(self) is not None:
            return _FUNCTIONS[name](function, *args, **kwargs)
        if name not in ("shape", "ndim", "size"):
            self._unmodelled(f"`numpy.{name}`")
        return function(*map(real, args), **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # During a run the mode takes every torch call first. This makes torch accept a proxy.
        _active(*args)
        return func(*map(real, args), **(kwargs or {}))


def _method(name: str) -> Any:
    def method(self: "Array", *args: Any, **kwargs: Any) -> Any:
        def function(array: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(array, name)(*args, **kwargs)

        function.__name__ = name
        if _active(self) is None:
            return function(self.real_value, *args, **kwargs)
        return _FUNCTIONS[name](function, self, *args, **kwargs)

    return method


class Array(Proxy):
    """A read-only numpy array that depends on noise."""

    __getitem__, astype = _method("__getitem__"), _method("astype")
    argmax, argmin, argsort = _method("argmax"), _method("argmin"), _method("argsort")
    reshape, ravel, flatten = _method("reshape"), _method("ravel"), _method("flatten")
    squeeze, copy, clip = _method("squeeze"), _method("copy"), _method("clip")
    __setitem__ = _unsupported("__setitem__")
    # Rebinding the name instead would leave other references to the array unchanged.
    __iadd__, __isub__ = _unsupported("__iadd__"), _unsupported("__isub__")
    __imul__, __itruediv__ = _unsupported("__imul__"), _unsupported("__itruediv__")
    __ipow__ = _unsupported("__ipow__")

    def __len__(self) -> int:
        return len(self.real_value)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def tolist(self) -> Any:
        if self.real_value.ndim == 0:
            return self.item()
        return [row.tolist() if self.real_value.ndim > 1 else row.item() for row in self]


def _move(function: Any, array: Any, *args: Any, **kwargs: Any) -> Any:
    result = function(real(array), *args, **kwargs)
    labels = np.arange(len(array.cells)).reshape(np.shape(array.real_value))
    moved = np.ravel(function(labels, *args, **kwargs)).tolist()
    return lend(array.path, result, [array.cells[label] for label in moved])


def _astype(function: Any, array: Array, dtype: Any, **kwargs: Any) -> Any:
    result = function(array.real_value, dtype, **kwargs)
    if result.dtype in (np.int32, np.int64):
        held = [cells.to_integer(x, "trunc") if isinstance(x, Noise) else x for x in array.cells]
        return lend(array.path, result, held)
    precision = _precision(array.path, result)
    held = [x.then("cast", 0.0, precision) if isinstance(x, Noise) else x for x in array.cells]
    return lend(array.path, result, held)


def _rank(function: Any, array: Any, axis: Any = "default", **kwargs: Any) -> Any:
    name = function.__name__
    if axis == "default":
        axis = -1 if name == "argsort" else None
    result = function(array.real_value, axis=axis, **kwargs)
    grid = _grid(array).ravel() if axis is None else np.moveaxis(_grid(array), axis, -1)
    sorts, width = name == "argsort", grid.shape[-1]
    held = [
        cell
        for row in grid.reshape(-1, width).tolist()
        for cell in cells.ranks(
            array.path,
            row,
            width if sorts else 1,
            largest=name == "argmax",
            first_wins_ties=not sorts,
        )
    ]
    if sorts and axis is not None:
        return np.moveaxis(lend(array.path, np.moveaxis(result, axis, -1), held), -1, axis)
    return lend(array.path, result, held)


def _searchsorted(function: Any, a: Any, v: Any, side: str = "left") -> Any:
    if issubclass(type(a), Proxy):
        _refuse(a, "the edges of `numpy.searchsorted`")
    edges = np.asarray(a)
    result = function(edges, v.real_value, side=side)
    if np.any(np.diff(edges) < 0):
        _refuse(v, "`numpy.searchsorted` among unsorted edges")
    precision = _precision(v.path, edges, np.asarray(v.real_value))
    held = [
        cells.search(edges.tolist(), cell, side == "right", precision)
        if isinstance(cell, SYMBOLIC)
        else number
        for cell, number in zip(v.cells, np.ravel(result).tolist(), strict=True)
    ]
    return lend(v.path, result, held)


def _clip(function: Any, array: Any, a_min: Any = None, a_max: Any = None, **limits: Any) -> Any:
    low, high = limits.pop("min", a_min), limits.pop("max", a_max)
    if limits:
        _refuse(array, "`numpy.clip` with these arguments")
    array = array if low is None else np.maximum(array, low)
    return array if high is None else np.minimum(array, high)


def _refuse(proxy: Proxy, use: str) -> NoReturn:
    proxy.path.refuse(f"continuous noise reaches {use}, which is not modelled")


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("__getitem__", *_MOVES), _move),
    **dict.fromkeys(("argmax", "argmin", "argsort"), _rank),
    "astype": _astype,
    "searchsorted": _searchsorted,
    "clip": _clip,
}
