"""The draws of Python's `random` and of `numpy.random`.

Each rule gets the real result and the call's arguments, and returns the cells that replace it.
Python builds everything else (`choices`, `shuffle`, `uniform`, ...) on the three modelled here.
"""

import inspect
import random
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from losscheck.exact import cells, compat, noise
from losscheck.exact.cells import Cell
from losscheck.exact.path import Path
from losscheck.exact.proxies import lend

_SEQUENTIAL = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.SFC64)
_signature = cache(inspect.signature)


def model(path: Path, generator: Any, name: str, result: Any, args: Any, kwargs: Any) -> Any:
    """What the subject gets in place of `result`."""
    if isinstance(generator, random.Random):
        if name == "random":
            return lend(path, result, [noise.uniform(path, np.float64)])
        return path.draw_below(1 << args[0] if name == "getrandbits" else args[0])
    if not isinstance(compat.bit_generator(generator), _SEQUENTIAL):
        path.refuse("a counter-based numpy generator is not modelled: its streams can overlap")
    if np.size(result) > cells.MAX_CELLS:
        path.refuse(f"a random array has more than {cells.MAX_CELLS} elements")
    rule = _RULES[name]
    try:
        _signature(rule).bind(path, result, *args, **kwargs)
    except TypeError:
        path.refuse(f"numpy's `{name}` with these arguments is not modelled")
    return rule(path, result, *args, **kwargs)


def _each(result: Any, *parameters: Any) -> list[tuple[Any, ...]]:
    """The parameters of each element of `result`."""
    columns = [np.broadcast_to(np.asarray(x), np.shape(result)).ravel() for x in parameters]
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _rand(path: Path, result: Any, *shape: int) -> Any:
    precision = np.asarray(result).dtype.type
    return lend(path, result, [noise.uniform(path, precision) for _ in range(np.size(result))])


def _random(path: Path, result: Any, size: Any = None, dtype: Any = np.float64) -> Any:
    precision = np.dtype(dtype).type
    return lend(path, result, [noise.uniform(path, precision) for _ in range(np.size(result))])


def _affine(cell: Cell, scale: float, shift: float) -> Cell:
    return cells.chain(cell, np.float64, ("mul", scale), ("add", shift)) if scale else shift


def _uniform(path: Path, result: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    limits = _each(result, low, high)
    return lend(
        path, result, [_affine(noise.uniform(path, np.float64), b - a, a) for a, b in limits]
    )


def _exponential(path: Path, result: Any, scale: Any = 1.0, size: Any = None) -> Any:
    scales = _each(result, scale)
    return lend(path, result, [_affine(noise.exponential(path), s, 0.0) for (s,) in scales])


def _standard_exponential(path: Path, result: Any, size: Any = None) -> Any:
    return _exponential(path, result)


def _gumbel(path: Path, result: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    held = [
        _affine(noise.exponential(path).then("log", 0.0, np.float64), -spread, centre)
        for centre, spread in _each(result, loc, scale)
    ]
    return lend(path, result, held)


def _integers(
    path: Path,
    result: Any,
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = None,
    endpoint: bool = False,
) -> Any:
    limits = _each(result, *((0, low) if high is None else (low, high)))
    drawn = [int(a) + path.draw_below(int(b) - int(a) + endpoint) for a, b in limits]
    return lend(path, result, drawn)


def _pick(path: Path, result: Any, population: Any, indices: list[int]) -> Any:
    if np.ndim(population) == 0:
        return lend(path, result, indices)
    if np.ndim(population) > 1:
        path.refuse("a numpy choice among rows is not modelled")
    picked = np.asarray(population)[indices]
    return picked.reshape(result.shape) if isinstance(result, np.ndarray) else picked[0]


def _choice(
    path: Path, result: Any, a: Any, size: Any = None, replace: bool = True, p: Any = None
) -> Any:
    count = int(a) if np.ndim(a) == 0 else len(a)
    if count > path.max_paths and p is None:
        path.refuse_budget()
    weights = [1.0] * count if p is None else np.asarray(p).astype(np.float64).tolist()
    wanted = 1 if size is None else int(np.prod(size))
    return _pick(path, result, a, [x.force() for x in cells.sample(path, weights, wanted, replace)])


def _permutation(path: Path, result: Any, x: Any) -> Any:
    return _choice(path, result, x, size=len(result), replace=False)


def _multinomial(path: Path, result: Any, n: Any, pvals: Any, size: Any = None) -> Any:
    given = np.asarray(pvals).astype(np.float64)
    if np.ndim(n) or given.ndim != 1:
        path.refuse("numpy's `multinomial` over several rows is not modelled")
    # numpy ignores the last probability and uses what the others leave.
    weights = [*given[:-1].tolist(), max(0.0, 1 - float(given[:-1].sum()))]
    counts = np.zeros_like(result).reshape(-1, len(weights))
    for row in counts:
        for _ in range(n):
            row[path.draw(weights)] += 1
    return counts.reshape(result.shape)


def _binomial(path: Path, result: Any, n: Any, p: Any, size: Any = None) -> Any:
    held = [
        sum(path.draw((1 - chance, chance)) for _ in range(trials))
        for trials, chance in _each(result, n, p)
    ]
    return lend(path, result, held)


_RULES: dict[str, Callable[..., Any]] = {
    "random": _random,
    "random_sample": _random,
    "rand": _rand,
    "uniform": _uniform,
    "exponential": _exponential,
    "standard_exponential": _standard_exponential,
    "gumbel": _gumbel,
    "integers": _integers,
    "randint": _integers,
    "choice": _choice,
    "permutation": _permutation,
    "multinomial": _multinomial,
    "binomial": _binomial,
}
