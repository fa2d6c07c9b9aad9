"""Which elements of which tensors are symbolic.

The subject only ever holds ordinary tensors, filled by the real random calls. A table beside each
storage says which of its elements stand for a symbolic cell, so views and in-place writes need no
handling of their own. An element's true value is written into the storage when it is decided.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from losscheck.exact import cells, compat, lazy
from losscheck.exact.cells import SYMBOLIC, Cell
from losscheck.exact.path import Path

_PLAIN = frozenset({int, float, bool, type(None), torch.dtype, torch.device, torch.Size})
_SEQUENCES = (list, tuple)


class _Shadow:
    __slots__ = ("cells", "flat")

    def __init__(self, tensor: torch.Tensor) -> None:
        # Holding the storage keeps its address, which is our key, from being used again.
        self.flat = torch.empty(0, dtype=tensor.dtype, device="cpu")
        self.flat.set_(tensor.untyped_storage())
        self.cells: dict[int, Cell] = {}

    def write(self, offset: int, value: Any) -> None:
        if self.flat.is_inference() and not torch.is_inference_mode_enabled():
            with torch.inference_mode():  # the subject has left the mode that it was made in
                self.flat[offset] = value
        else:
            self.flat[offset] = value


def _offsets(tensor: torch.Tensor) -> Sequence[int]:
    start = int(tensor.storage_offset())
    if tensor.is_contiguous():
        return range(start, start + tensor.numel())
    offsets = [start]
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = [offset + index * stride for offset in offsets for index in range(size)]
    return offsets


class Memory:
    """The symbolic elements of one run. Call it only while the torch mode is suspended."""

    def __init__(self, path: Path, previous: "Memory | None") -> None:
        self.path = path
        self.shadows: dict[int, _Shadow] = {}
        self._copied: list[tuple[torch.Tensor, list[Cell]]] = []
        self._inherited = cells.Opaque("a random value kept from an earlier call")
        if previous is not None:
            self._inherit(previous)

    def _inherit(self, previous: "Memory") -> None:
        for key, shadow in previous.shadows.items():
            if compat.storage_is_shared(key):  # by more than our own `flat`
                shadow.cells = dict.fromkeys(shadow.cells, self._inherited)
                self.shadows[key] = shadow

    def touches(self, values: Iterable[Any]) -> bool:
        """Whether any tensor among `values`, at any depth, shares a storage with symbolic cells."""
        for value in values:
            if type(value) in _PLAIN:
                continue
            if isinstance(value, torch.Tensor):
                if self._shadow(value) is not None:
                    return True
            elif isinstance(value, _SEQUENCES):
                if self.touches(value):
                    return True
            elif type(value) is slice and self.touches((value.start, value.stop, value.step)):
                return True
        return False

    def _shadow(self, tensor: torch.Tensor) -> _Shadow | None:
        try:
            return self.shadows.get(compat.storage_id(tensor))
        except RuntimeError:  # it has no storage of its own: it is sparse, or under vmap
            inner = compat.under_wrapper(tensor)
            if inner is not None and self._shadow(inner) is not None:
                self.path.refuse("random values under `vmap` are not modelled")
            return None

    def symbols(self, tensor: Any) -> dict[int, Cell]:
        """The symbolic elements of `tensor`, by their position in row-major order."""
        shadow = self._shadow(tensor) if isinstance(tensor, torch.Tensor) else None
        if shadow is None:
            return {}
        if tensor.dtype != shadow.flat.dtype:
            self.path.refuse("the bits of a random tensor are read as another dtype")
        table = shadow.cells
        return {i: table[offset] for i, offset in enumerate(_offsets(tensor)) if offset in table}

    def load(self, value: Any, shape: Sequence[int] | None = None) -> list[Cell]:
        """Every element of a tensor or a number, broadcast to `shape`."""
        if not isinstance(value, torch.Tensor):
            return [value] * torch.Size(shape or ()).numel()
        if shape is not None and value.shape != shape:
            value = value.expand(shape)
        if value.numel() > cells.MAX_CELLS:
            self.refuse_size(value)
        loaded = value.reshape(-1).tolist()
        for position, cell in self.symbols(value).items():
            loaded[position] = cell
        return loaded

    def refuse_size(self, tensor: torch.Tensor) -> None:
        self.path.refuse(
            f"a random tensor of shape {list(tensor.shape)} has more than "
            f"{cells.MAX_CELLS} elements"
        )

    def store(self, tensor: torch.Tensor, values: Sequence[Cell], *, shared: bool = False) -> None:
        """Set the elements of `tensor`. None keeps the number that is there.

        A numpy array on the same memory would read past the table, so integers are then decided
        at once, and noise is refused unless `shared` allows it.
        """
        if tensor.device.type != "cpu":
            self.path.refuse(f"random values on {tensor.device.type} are not modelled")
        if not tensor.untyped_storage().resizable():
            values = [lazy.force(value) for value in values]
            if not shared and any(isinstance(value, SYMBOLIC) for value in values):
                self.path.refuse("noise is written to a tensor that shares memory with numpy")
        key = compat.storage_id(tensor)
        shadow = self.shadows.get(key) or _Shadow(tensor)
        for offset, value in zip(_offsets(tensor), values, strict=True):
            if isinstance(value, SYMBOLIC):
                shadow.cells[offset] = value
            else:
                shadow.cells.pop(offset, None)
                if value is not None:
                    shadow.write(offset, value)
        if shadow.cells:
            self.shadows[key] = shadow
        else:
            self.shadows.pop(key, None)

    def settle(self, values: Iterable[Any], use: str) -> None:
        """Decide every symbolic element among `values`, so that real code can read them."""
        for value in values:
            if isinstance(value, torch.Tensor):
                if symbols := self.symbols(value):
                    decided: list[Cell] = [None] * value.numel()
                    for position, cell in symbols.items():
                        decided[position] = cells.concrete(self.path, cell, use)
                    self.store(value, decided)
            elif isinstance(value, list | tuple):
                self.settle(value, use)
            elif type(value) is slice:
                self.settle((value.start, value.stop, value.step), use)

    def stands_for_a_view(self, tensor: torch.Tensor) -> None:
        """Note that a numpy proxy, which is a copy, would really share memory with `tensor`."""
        self._copied.append((tensor.detach(), self._decided(tensor)))

    def require_views_unchanged(self) -> None:
        for tensor, before in self._copied:
            now = self._decided(tensor)
            if any(a is not b and a != b for a, b in zip(before, now, strict=True)):
                self.path.refuse("noise that torch shares with numpy is changed in place")

    def _decided(self, tensor: torch.Tensor) -> list[Cell]:
        return [lazy.force(cell) for cell in self.load(tensor)]

    def aliases(self, left: torch.Tensor, right: torch.Tensor) -> bool:
        return bool(compat.storage_id(left) == compat.storage_id(right))
