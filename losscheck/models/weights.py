"""One stored copy of a weight, read in any precision and on any device, a tile at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

Reader = Callable[[], Tensor]
"""Gives a weight that is kept elsewhere: mapped from its file, or in the CPU's memory."""

# The numbers that are converted at a time. On a CPU a tile for few rows stays in the processor's
# cache, and one for many rows is wide enough that packing the rows again for each costs little.
_CPU_TILE, _CPU_WIDE_TILE, _GPU_TILE = 2**18, 2**22, 2**26
_MANY_ROWS = 8
_SMALL = 2**16  # weights up to this size, such as norms, are a thousandth of a real model


class StoredWeight(Tensor):
    """A weight with the dtype and device that a model computes in, and no memory of its own.

    Products and lookups convert only the part that they need. Any other operation converts the
    whole weight, and forgets it afterwards. So it works in any architecture, whichever module
    reads it.
    """

    source: Tensor | Reader

    def __new__(
        cls, source: Tensor | Reader, shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> "StoredWeight":
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.source = source
        return weight

    def __init__(self, *_: Any) -> None:
        pass

    def stored(self) -> Tensor:
        return self.source if isinstance(self.source, Tensor) else self.source()

    def converted(self, part: Tensor) -> Tensor:
        return part.to(self.device).to(self.dtype)  # moved first, while it is narrow

    def whole(self) -> Tensor:
        with torch.inference_mode(False):  # or torch could make no view of it
            return self.converted(self.stored())

    def __deepcopy__(self, memo: Any) -> Tensor:
        return nn.Parameter(self, requires_grad=False)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"StoredWeight({list(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place, in_parts = _IN_PARTS.get(func, (0, None))
        if in_parts and len(args) > place and isinstance(args[place], cls):
            return in_parts(*args, **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            with torch.inference_mode(args[0].is_inference()):
                return cls(args[0].source, args[0].shape, args[0].dtype, args[0].device)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError("these weights are read from one stored copy, and cannot be changed")
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def read_as(weight: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`weight` as it would be in `dtype` on `device`, at no cost in memory."""
    if not weight.is_floating_point():
        return in_memory(weight).detach().to(device)
    source: Tensor | Reader = weight.detach()
    if isinstance(weight, StoredWeight):
        source = weight.source
        if weight.dtype not in (dtype, torch.float32):  # the first rounding has to stay
            source = partial(_in_own_dtype, weight)
    if weight.ndim < 2:
        return in_memory(weight).detach().to(device, dtype)
    if isinstance(source, Tensor) and (
        source.numel() <= _SMALL or (source.dtype, source.device) == (dtype, device)
    ):
        return source.to(device, dtype)
    return StoredWeight(source, weight.shape, dtype, device)


def in_memory(weight: Tensor) -> Tensor:
    """An ordinary tensor with the values of `weight`."""
    return weight.whole() if isinstance(weight, StoredWeight) else weight


def is_spread(model: Any) -> bool:
    """Whether each pass has to fetch some weights from the disk or from another device."""
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    return any(
        not isinstance(each.source, Tensor) or each.source.device != each.device
        for each in weights
        if isinstance(each, StoredWeight)
    )


def product(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """`linear`, computed in the dtype of `input` and stored as `dtype`."""
    stored = weight.stored() if isinstance(weight, StoredWeight) else weight
    device, rounding, (height, width) = weight.device, weight.dtype, weight.shape
    tile = _CPU_WIDE_TILE if input.numel() >= _MANY_ROWS * width else _CPU_TILE
    step = max(1, (tile if device.type == "cpu" else _GPU_TILE) // width)
    output = input.new_empty(*input.shape[:-1], height, dtype=dtype)
    for start in range(0, height, step):
        part = slice(start, start + step)
        rows = stored[part].to(device).to(rounding).to(input.dtype)
        added = None if bias is None else bias[part].to(input.dtype)
        output[..., part] = nn.functional.linear(input, rows, added)
    return output


def _in_own_dtype(weight: StoredWeight) -> Tensor:
    return weight.stored().to(weight.dtype)


def _linear(input: Tensor, weight: StoredWeight, bias: Tensor | None = None) -> Tensor:
    """Half precision on a CPU is multiplied in float32 and rounded once, as its kernels do."""
    wide = input.float() if input.device.type == "cpu" else input
    return product(wide, weight, bias, input.dtype)


def _embedding(ids: Tensor, weight: StoredWeight, *args: Any, **kwargs: Any) -> Tensor:
    stored = weight.stored()
    rows = nn.functional.embedding(ids.to(stored.device), stored, *args, **kwargs)
    return weight.converted(rows)


def _part(weight: StoredWeight, index: Any) -> Tensor:
    stored = weight.stored()
    index = tree_map_only(Tensor, lambda each: each.to(stored.device), index)
    return weight.converted(stored[index])


def _transposed(weight: StoredWeight, first: int, second: int) -> Tensor:
    def turned() -> Tensor:
        return weight.stored().transpose(first, second)

    source = turned() if isinstance(weight.source, Tensor) else turned
    shape = torch.empty(weight.shape, device="meta").transpose(first, second).shape
    return StoredWeight(source, shape, weight.dtype, weight.device)


def _by_expert(input: Tensor, weights: StoredWeight, *, offs: Tensor, **more: Any) -> Tensor:
    """`grouped_mm`, which reads only the experts that were chosen."""
    if weights.ndim != 3 or any(value is not None for value in more.values()):
        return torch._grouped_mm(input, weights.whole(), offs=offs, **more)
    stored, ends = weights.stored(), offs.tolist()
    output = input.new_zeros(len(input), weights.shape[-1])
    for expert, start, end in zip(stored, [0, *ends], ends, strict=False):
        if start < end:
            weight = StoredWeight(expert.T, expert.T.shape, weights.dtype, weights.device)
            output[start:end] = _linear(input[start:end], weight)
    return output


# For each function, which of its arguments is the weight, and what is done in its place.
_IN_PARTS: dict[Any, tuple[int, Callable[..., Tensor] | None]] = {
    nn.functional.linear: (1, _linear),
    nn.functional.embedding: (1, _embedding),
    Tensor.__getitem__: (0, _part),
    Tensor.transpose: (0, _transposed),
    torch._grouped_mm: (1, _by_expert),
}
