"""Continuous noise: a monotone function of one uniform, whose interval each comparison narrows.

A uniform is a point k / size on its generator's grid. The steps applied to it are evaluated in
the subject's own precision, and a comparison is solved by bisection on k, so rounding is modelled
rather than assumed away. The two end points of the grid behave like their neighbours here: what a
subject does with a coin of exactly 0 is a matter for `forced`.
"""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from losscheck.exact.path import Path

Precision = Callable[[Any], Any]  # np.float32 or np.float64
Step = tuple[str, float, Precision]
Steps = tuple[Step, ...]

GRID: dict[Precision, int] = {np.float32: 2**24, np.float64: 2**53}

_STEPS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "rdiv": lambda x, c: c / x,
    "pow": operator.pow,
    "maximum": lambda x, c: c if x < c else x,
    "minimum": lambda x, c: c if x > c else x,
    "log": lambda x, c: np.log(x),
    "log1p": lambda x, c: np.log1p(x),
    "exp": lambda x, c: np.exp(x),
    "floor": lambda x, c: np.floor(x),
    "trunc": lambda x, c: np.trunc(x),
    "cast": lambda x, c: x,
}
COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")
}


class Draw:
    """One uniform. This path has narrowed it to the grid points `low <= k < high`."""

    __slots__ = ("high", "low", "path", "race", "size", "won")

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self.size = size
        self.low = 0
        self.high = size
        # The race that consumed this draw. Its value is then tied to the other runners'.
        self.race: object | None = None
        # After a win in a two-way race: the steps it ran with and the log of its new weight.
        self.won: tuple[Steps, float] | None = None

    @property
    def narrowed(self) -> bool:
        return self.high - self.low < self.size


class Noise:
    """`steps` applied to a draw. `first` and `last` are its values at the two ends of the grid."""

    __slots__ = ("draw", "first", "last", "steps")

    def __init__(self, draw: Draw, steps: Steps, first: float, last: float) -> None:
        self.draw = draw
        self.steps = steps
        self.first = first
        self.last = last

    @property
    def span(self) -> tuple[float, float]:
        return (self.first, self.last) if self.first < self.last else (self.last, self.first)

    def then(self, name: str, constant: float, precision: Precision) -> "Noise | float":
        """Apply one more step. The result is a number if it no longer depends on the draw."""
        step = (name, float(constant), precision)
        ends = _advance(self.first, self.last, step)
        if ends is None:
            self.draw.path.refuse(f"noise goes through `{name}` where that is not monotone")
        first, last = ends
        if first == last or first != first:
            return first
        return Noise(self.draw, (*self.steps, step), first, last)

    def known(self, comparison: str, threshold: float, precision: Precision) -> bool | None:
        """The result of `self <comparison> threshold`, if this path has already decided it."""
        draw = self.draw
        draw.path.count_comparison()
        cut, before = boundary(draw.size, self.steps, comparison, threshold, precision)
        if cut >= draw.high:
            return before
        return not before if cut <= draw.low else None

    def decide(self, comparison: str, threshold: float, precision: Precision) -> bool:
        """The result of `self <comparison> threshold`, branching if both are still possible."""
        known = self.known(comparison, threshold, precision)
        if known is not None:
            return known
        draw = self.draw
        if draw.race is not None or draw.won is not None:
            draw.path.refuse("noise is reused after it decided an argmax")
        if not draw.narrowed:
            draw.path.count_draw()
        cut, before = boundary(draw.size, self.steps, comparison, threshold, precision)
        if draw.path.choose((cut - draw.low, draw.high - cut)) == 0:
            draw.high = cut
            return before
        draw.low = cut
        return not before

    def integer(self) -> int:
        """The value of noise that ends in `floor` or `trunc`, found by bisection."""
        low, high = self.span
        if not high - low <= 4 * self.draw.path.max_paths:
            self.draw.path.refuse_budget()
        low, high = int(low), int(high)
        while low < high:
            middle = (low + high) // 2
            if self.decide("le", middle, np.float64):
                high = middle
            else:
                low = middle + 1
        return low


def uniform(path: Path, precision: Precision) -> Noise:
    """A fresh uniform on [0, 1)."""
    size = GRID[precision]
    return Noise(Draw(path, size), (), 1 / size, (size - 2) / size)


def exponential(path: Path) -> Noise:
    """A fresh standard exponential, in double precision."""
    return Noise(Draw(path, GRID[np.float64]), _NEGATIVE_LOG, *_NEGATIVE_LOG_ENDS)


def _evaluate(value: Any, steps: Steps) -> Any:
    for name, constant, precision in steps:
        value = _STEPS[name](precision(value), precision(constant))
    return value


@lru_cache(maxsize=1 << 16)
def _advance(first: float, last: float, step: Step) -> tuple[float, float] | None:
    """The ends after `step`, or None if it is not monotone between them."""
    name, constant, _ = step
    low, high = sorted((first, last))
    if (name == "rdiv" and low <= 0 <= high) or (name == "pow" and low < 0):
        return None
    with np.errstate(all="ignore"):
        ends = float(_evaluate(first, (step,))), float(_evaluate(last, (step,)))
    undefined = sum(end != end for end in ends)
    if undefined == 0 or constant != constant:
        return ends
    return None


@lru_cache(maxsize=1 << 16)
def boundary(
    size: int, steps: Steps, comparison: str, threshold: float, precision: Precision
) -> tuple[int, bool]:
    """Solve an inequality: it has the value `before` for k < `cut`, and the opposite from there."""
    compare = COMPARISONS[comparison]
    with np.errstate(all="ignore"):
        limit = precision(threshold)

        def holds(k: int) -> bool:
            return bool(compare(precision(_evaluate(k / size, steps)), limit))

        low, high = 1, size - 2
        before = holds(low)
        if holds(high) == before:
            return size, before
        while high - low > 1:
            middle = (low + high) // 2
            if holds(middle) == before:
                low = middle
            else:
                high = middle
    return high, before


_NEGATIVE_LOG: Steps = (("log", 0.0, np.float64), ("mul", -1.0, np.float64))
_NEGATIVE_LOG_ENDS = (
    float(_evaluate(2.0**-53, _NEGATIVE_LOG)),
    float(_evaluate(1 - 2.0**-52, _NEGATIVE_LOG)),
)
