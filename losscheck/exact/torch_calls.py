"""What the rules for torch operations have in common: a call, and its arguments by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from losscheck.exact import cells, lazy
from losscheck.exact.cells import Cell, Opaque
from losscheck.exact.lazy import Lazy
from losscheck.exact.memory import Memory
from losscheck.exact.noise import Noise, Precision
from losscheck.exact.path import Path

PRECISIONS: dict[torch.dtype, Precision] = {torch.float32: np.float32, torch.float64: np.float64}
# The largest integer that each dtype is sure to hold exactly.
_EXACT_UP_TO = {
    torch.int64: 2**62,
    torch.int32: 2**31 - 1,
    torch.float64: 2**53,
    torch.float32: 2**24,
}
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}


class NoRule(Exception):
    """The rule does not cover this call, and has not run it. Its operands must be decided."""


def call_real(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Every real call goes through here, so that its errors can be told from our own."""
    return function(*args, **kwargs)


@dataclass
class Call:
    """One intercepted torch call."""

    memory: Memory
    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def path(self) -> Path:
        return self.memory.path

    def run(self) -> Any:
        return call_real(self.function, self.args, self.kwargs)

    def bind(self, *required: str, **optional: Any) -> list[Any]:
        """The arguments in the order named. Any other argument means that there is no rule."""
        names = [*required, *optional]
        given = dict(zip(names, self.args, strict=False))
        given.update((_SYNONYMS.get(key, key), value) for key, value in self.kwargs.items())
        bound = optional | given
        if len(self.args) > len(names) or bound.keys() != set(names):
            raise NoRule
        return [bound[name] for name in names]

    def settle(self, *values: Any) -> None:
        self.memory.settle(values, f"`{self.name}`")


def convert(cell: Cell, dtype: torch.dtype) -> Cell:
    """`cell` as an element of a tensor of `dtype`."""
    if isinstance(cell, Noise):
        if dtype in PRECISIONS:
            narrower = dtype == torch.float32 and (
                cell.steps[-1][2] is np.float64 if cell.steps else cell.draw.size > 2**24
            )
            return cell.then("cast", 0.0, np.float32) if narrower else cell
        if dtype in (torch.int32, torch.int64):
            return cells.to_integer(cell, "trunc")
        return Opaque(f"noise in {describe(dtype)}")
    if isinstance(cell, Opaque) and dtype not in PRECISIONS:
        return Opaque(cell.origin)
    if isinstance(cell, Lazy):
        if dtype == torch.bool:
            return lazy.truth(cell)
        low, high = cell.bounds()
        smallest = 0 if dtype == torch.uint8 else -_EXACT_UP_TO.get(dtype, 127)
        if low < smallest or high > _EXACT_UP_TO.get(dtype, 127):
            return torch.tensor(cell.force()).to(dtype).item()
    return cell


def describe(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return f"half precision ({name})" if dtype in (torch.float16, torch.bfloat16) else name
