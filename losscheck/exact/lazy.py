"""Random integers and booleans that branch only when, and as far as, they are looked at."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from losscheck.exact.noise import COMPARISONS, Noise, Precision

Bounds = tuple[int, int]
# Bounds are recomputed recursively, so an expression is settled before it grows beyond this.
_MAX_NODES = 100


class Lazy:
    """An integer (a boolean is 0 or 1) that this path may not have decided yet."""

    nodes = 1

    def __init__(self, decide: Callable[[], int], low: int, high: int) -> None:
        self._decide = decide
        self._bounds = (low, high)

    def bounds(self) -> Bounds:
        """What is known of the value without branching."""
        return self._bounds

    def force(self) -> int:
        """The value, branching if need be."""
        low, high = self.bounds()
        if low != high:
            low = int(self._decide())
            self._bounds = (low, low)
        return low


Discrete = Lazy | int


class Inequality(Lazy):
    """Noise compared with a number. Another comparison of the same draw may settle it."""

    def __init__(
        self, noise: Noise, comparison: str, threshold: float, precision: Precision
    ) -> None:
        super().__init__(lambda: noise.decide(comparison, threshold, precision), 0, 1)
        self._known = lambda: noise.known(comparison, threshold, precision)

    def bounds(self) -> Bounds:
        if self._bounds == (0, 1) and (known := self._known()) is not None:
            self._bounds = (int(known), int(known))
        return self._bounds


class Expression(Lazy):
    """An operation on lazy values. It forces them from the left until its bounds meet."""

    def __init__(self, name: str, operands: Sequence[Discrete]) -> None:
        self._rule = _RULES[name]
        self._operands = operands
        self.nodes = 1 + sum(x.nodes for x in operands if isinstance(x, Lazy))
        super().__init__(self._settle, *self._rule(*map(bounds, operands)))

    def bounds(self) -> Bounds:
        if self._bounds[0] != self._bounds[1]:
            self._bounds = self._rule(*map(bounds, self._operands))
        return self._bounds

    def _settle(self) -> int:
        if self._rule is _where:
            condition, chosen, other = self._operands
            return force(chosen if force(condition) else other)
        for operand in self._operands:
            force(operand)
            low, high = self.bounds()
            if low == high:
                break
        return low


def bounds(value: Discrete) -> Bounds:
    return value.bounds() if isinstance(value, Lazy) else (value, value)


def force(value: Any) -> Any:
    return value.force() if isinstance(value, Lazy) else value


def simplify(value: Lazy) -> Discrete:
    low, high = value.bounds()
    return low if low == high else value


def combine(name: str, *operands: Discrete) -> Discrete:
    """`name` applied to integers, any of which may be lazy."""
    expression = Expression(name, operands)
    return expression.force() if expression.nodes > _MAX_NODES else simplify(expression)


def truth(value: Discrete) -> Discrete:
    low, high = bounds(value)
    return value if low >= 0 and high <= 1 else combine("ne", value, 0)


def fold(name: str, row: Sequence[Discrete]) -> Discrete:
    """`name` applied along a row. It stops at the first entry that settles the result."""
    rule = _RULES[name]
    low, high = reduce(rule, map(bounds, row))
    absorbing = {"mul": 0, "minimum": low, "maximum": high}.get(name)

    def decide() -> int:
        total = force(row[0])
        for entry in row[1:]:
            if total == absorbing:
                break
            value = force(entry)
            total, _ = rule((total, total), (value, value))
        return total

    return simplify(Lazy(decide, low, high))


def first_extreme(row: Sequence[Discrete], largest: bool) -> Discrete:
    """An argmax that looks no further than the first entry that nothing can beat."""
    sign = 1 if largest else -1

    def decide() -> int:
        best, where = None, 0
        for index, entry in enumerate(row):
            if best is None or max(sign * end for end in bounds(entry)) > best:
                value = sign * force(entry)
                if best is None or value > best:
                    best, where = value, index
        return where

    return simplify(Lazy(decide, 0, len(row) - 1))


def _corners(operation: Callable[[int, int], int]) -> Callable[[Bounds, Bounds], Bounds]:
    """Interval arithmetic for an operation that is monotone in each operand."""

    def rule(left: Bounds, right: Bounds) -> Bounds:
        values = [operation(x, y) for x in left for y in right]
        return int(min(values)), int(max(values))

    return rule


def _equal(left: Bounds, right: Bounds) -> Bounds:
    if left[1] < right[0] or right[1] < left[0]:
        return 0, 0
    return (1, 1) if left[0] == left[1] == right[0] == right[1] else (0, 1)


def _unequal(left: Bounds, right: Bounds) -> Bounds:
    low, high = _equal(left, right)
    return 1 - high, 1 - low


def _where(condition: Bounds, chosen: Bounds, other: Bounds) -> Bounds:
    if condition[0] == condition[1]:
        return chosen if condition[0] else other
    return min(chosen[0], other[0]), max(chosen[1], other[1])


_RULES: dict[str, Callable[..., Bounds]] = {
    **{name: _corners(COMPARISONS[name]) for name in ("lt", "le", "gt", "ge")},
    **{name: _corners(getattr(operator, name)) for name in ("add", "sub", "mul")},
    "minimum": _corners(min),
    "maximum": _corners(max),
    "eq": _equal,
    "ne": _unequal,
    "where": _where,
}
OPERATIONS = frozenset(_RULES)
