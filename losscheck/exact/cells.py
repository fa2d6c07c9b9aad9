"""Arithmetic on single elements, shared by tensors, arrays and Python floats.

A cell is a plain number, a `Lazy` integer, `Noise`, or `Opaque`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from losscheck.exact import lazy, races
from losscheck.exact.lazy import Inequality, Lazy
from losscheck.exact.noise import COMPARISONS, Noise, Precision
from losscheck.exact.path import Path

Cell = Any
# Beyond this many random elements in one tensor, following each of them costs more than sampling.
MAX_CELLS = 2048
UNARY = frozenset(
    {"abs", "neg", "log", "log1p", "log2", "log10", "exp", "sqrt", "reciprocal", "floor", "isnan"}
)
BINARY = frozenset({"add", "sub", "mul", "div", "pow", "minimum", "maximum", *COMPARISONS})

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_AS_STEPS: dict[str, tuple[tuple[str, float], ...]] = {
    "neg": (("mul", -1.0),),
    "sqrt": (("pow", 0.5),),
    "reciprocal": (("rdiv", 1.0),),
    "log2": (("log", 0.0), ("div", math.log(2))),
    "log10": (("log", 0.0), ("div", math.log(10))),
}


class Opaque(NamedTuple):
    """A random value that is not modelled. Carrying it is harmless; looking at it refuses."""

    origin: str
    # For an entry of a softmax: the row that went in, and the entry's place in it.
    before: Sequence[Cell] | None = None
    place: int = 0


SYMBOLIC = (Lazy, Noise, Opaque)


def refuse_use(path: Path, cell: Cell, use: str) -> NoReturn:
    what = cell.origin if isinstance(cell, Opaque) else "continuous noise"
    path.refuse(f"{what} reaches {use}, which is not modelled")


def concrete(path: Path, cell: Cell, use: str) -> Any:
    """The number in `cell`, branching if it is lazy."""
    if isinstance(cell, Noise) and cell.steps and cell.steps[-1][0] == "floor":
        return cell.integer()
    if isinstance(cell, Noise | Opaque):
        refuse_use(path, cell, use)
    return lazy.force(cell)


def chain(cell: Cell, precision: Precision, *steps: tuple[str, float]) -> Cell:
    """Apply `steps` to noise. Only the last of them may make it constant."""
    for name, constant in steps[:-1]:
        cell = cell.then(name, constant, precision)
        if not isinstance(cell, Noise):
            return Opaque("noise that rounding has flattened")
    return cell.then(*steps[-1], precision)


def unary(name: str, cell: Cell, precision: Precision) -> Cell:
    """`name(cell)` for noise."""
    if isinstance(cell, Opaque):
        return Opaque(cell.origin)
    if name == "isnan":
        return 0
    if name == "abs":
        low, high = cell.span
        if low < 0 < high:
            return Opaque("the absolute value of noise")
        return cell if low >= 0 else cell.then("mul", -1.0, precision)
    return chain(cell, precision, *_AS_STEPS.get(name, ((name, 0.0),)))


def binary(name: str, left: Cell, right: Cell, precision: Precision) -> Cell:
    """`name(left, right)`, where at least one side is noise."""
    for side in (left, right):
        if isinstance(side, Opaque):
            return Opaque(side.origin)
    if isinstance(left, Noise) and isinstance(right, Noise):
        return _noise_with_noise(name, left, right)
    if isinstance(left, Noise):
        noise, number, mirrored = left, float(lazy.force(right)), False
    else:
        noise, number, mirrored = right, float(lazy.force(left)), True
    if name in COMPARISONS:
        return _compare(noise, _MIRRORED[name] if mirrored else name, number, precision)
    if name == "sub":
        steps = [("mul", -1.0), ("add", number)] if mirrored else [("add", -number)]
        return chain(noise, precision, *steps)
    if (name == "pow" and mirrored) or (name in ("minimum", "maximum") and number != number):
        return Opaque(f"the result of `{name}` on noise")
    return noise.then("rdiv" if name == "div" and mirrored else name, number, precision)


def _noise_with_noise(name: str, left: Noise, right: Noise) -> Cell:
    if name in COMPARISONS and left.draw is right.draw and left.steps == right.steps:
        return int(name in ("le", "ge", "eq"))
    if name in ("gt", "ge"):
        return Lazy(lambda: races.exceeds(left, right), 0, 1)
    if name in ("lt", "le"):
        return Lazy(lambda: races.exceeds(right, left), 0, 1)
    return Opaque(f"the result of `{name}` on two noise values")


def _compare(noise: Noise, name: str, number: float, precision: Precision) -> Cell:
    if name in ("eq", "ne"):
        sides = (_compare(noise, side, number, precision) for side in ("le", "ge"))
        return lazy.combine(name, lazy.combine("minimum", *sides), 1)
    return lazy.simplify(Inequality(noise, name, number, precision))


def to_integer(cell: Noise, rounding: str) -> Cell:
    """Noise rounded by "floor" or "trunc", as a lazy integer."""
    rounded = cell.then(rounding, 0.0, np.float64)
    if not isinstance(rounded, Noise):
        return int(rounded) if math.isfinite(rounded) else Opaque("infinite noise")
    low, high = rounded.span
    if not max(-low, high) < 2**31:
        return Opaque("noise cast to a large integer")
    return Lazy(rounded.integer, int(low), int(high))


def search(edges: Sequence[float], value: Cell, right: bool, precision: Precision) -> Cell:
    """The binary search that `searchsorted` runs, so unsorted edges give the same answer too."""
    if isinstance(value, Opaque) or any(edge != edge for edge in edges):
        return Opaque("a search of noise among NaN or unmodelled values")

    def decide() -> int:
        low, high = 0, len(edges)
        while low < high:
            middle = (low + high) // 2
            if value.decide("ge" if right else "gt", edges[middle], precision):
                low = middle + 1
            else:
                high = middle
        return low

    return lazy.simplify(Lazy(decide, 0, len(edges)))


def ranks(
    path: Path, row: Sequence[Cell], count: int, *, largest: bool, first_wins_ties: bool
) -> list[Cell]:
    """The indices of the `count` largest (or smallest) entries of a row, in order."""
    before = row[0].before if isinstance(row[0], Opaque) else None
    if before is not None and largest and count == 1 and _is_softmax_of(before, row):
        row = before
    for cell in row:
        if isinstance(cell, Opaque):
            return [Opaque(cell.origin)] * count
    entries = [lazy.force(cell) for cell in row]
    ranking = races.NoiseOrder(path, entries, largest=largest, first_wins_ties=first_wins_ties)

    def place(rank: int) -> Cell:
        return lazy.simplify(Lazy(lambda: ranking.place(rank), 0, len(row) - 1))

    return [place(rank) for rank in range(count)]


def squashed(row: Sequence[Cell]) -> list[Cell]:
    """The softmax of a row. None stands for what the real operation gets right."""
    if not any(isinstance(cell, SYMBOLIC) for cell in row):
        return [None] * len(row)
    spans = [cell.span if isinstance(cell, Noise) else (cell, cell) for cell in row]
    # Very faint noise would be rounded into ties, and +inf makes the whole row NaN.
    clear = not any(isinstance(cell, Opaque) for cell in row) and all(
        high < math.inf and not 0 < high - low < 1 for low, high in spans
    )
    return [Opaque("a softmax of noise", row if clear else None, i) for i in range(len(row))]


def _is_softmax_of(before: Sequence[Cell], row: Sequence[Cell]) -> bool:
    return len(row) == len(before) and all(
        isinstance(cell, Opaque) and cell.before is before and cell.place == place
        for place, cell in enumerate(row)
    )


def sample(path: Path, weights: Sequence[float], count: int, replacement: bool) -> list[Cell]:
    """`count` lazy draws of an index, with or without replacement."""
    if replacement or count == 1:
        return [Lazy(lambda: path.draw(weights), 0, len(weights) - 1) for _ in range(count)]
    remaining = list(weights)
    drawn: list[int] = []

    def decide(rank: int) -> int:
        while len(drawn) <= rank:
            if not any(remaining):
                path.refuse("a draw without replacement runs out of entries with any weight")
            drawn.append(path.draw(remaining))
            remaining[drawn[-1]] = 0.0
        return drawn[rank]

    def place(rank: int) -> Lazy:
        return Lazy(lambda: decide(rank), 0, len(weights) - 1)

    return [place(rank) for rank in range(count)]
