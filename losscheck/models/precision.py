"""Running a model precisely, and running it in half precision at a bearable speed."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from losscheck.models.dispatched import execution_device, idle_hooks, weights_of
from losscheck.models.weights import StoredWeight, in_memory, product, read_as

# Up to this many rows torch's own half-precision kernel is as fast as widening the weights.
_NATIVE_ROWS = 4


class ScoringModel(ABC):
    """A model with a forward pass of its own, which scores given tokens and cannot generate."""

    device = torch.device("cpu")

    @abstractmethod
    def final_states(self, inputs: Sequence[Sequence[int]], first_rows: Sequence[int]) -> Tensor:
        """What the output layer reads in each input from its first row on, end to end."""

    @abstractmethod
    def get_output_embeddings(self) -> nn.Module: ...

    @abstractmethod
    def rounded(self, dtype: torch.dtype) -> "ScoringModel":
        """A copy that rounds as an engine in `dtype` does."""


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make float32 products on a GPU use every bit: TF32 keeps no more than float16 does."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


class WideningLinear(nn.Linear):
    """Half-precision weights, inputs and outputs; many rows are multiplied in float32.

    That is the arithmetic of torch's kernels, on a CPU and on a GPU: they accumulate in float32
    and round once. Only the order of the sum differs, as it does between any two kernels.
    """

    def forward(self, input: Tensor) -> Tensor:
        few = input.numel() <= _NATIVE_ROWS * self.in_features
        if few or input.dtype == torch.float32 or input.device.type != "cpu":
            return super().forward(input)
        return widened_product(self, input, input.dtype)


def widened_product(layer: nn.Linear, input: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """What `layer` makes of `input`, computed in float32 and stored as `dtype`."""
    return product(input.float(), layer.weight, layer.bias, dtype)


def speed_up_half_precision(model: Any) -> Any:
    """Give a half-precision model on a CPU fast linear layers, in place.

    Most CPUs have no half-precision matrix unit, and GPT-2's `Conv1D` stores its weights in a
    layout that misses even torch's vectorised fallback.
    """
    if model.dtype == torch.float32 or model.device.type != "cpu":
        return model
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                setattr(parent, name, _widening(layer.weight, layer.bias))
            elif type(layer).__name__ == "Conv1D":
                weight = layer.weight.transpose(0, 1)
                if not isinstance(weight, StoredWeight):
                    weight = weight.contiguous()
                setattr(parent, name, _widening(nn.Parameter(weight, False), layer.bias))
    return model


def rounded_copy(model: Any, dtype: torch.dtype) -> Any:
    """`model` as it would load in `dtype`: buffers, such as rotary frequencies, stay as is."""
    if isinstance(model, ScoringModel):
        return model.rounded(dtype)
    return speed_up_half_precision(light_copy(model, dtype))


def light_copy(model: Any, dtype: torch.dtype | None = None) -> Any:
    """A copy that can be hooked or moved without harm. It shares the weights, in any `dtype`."""
    device = execution_device(model)
    return _copy(model, lambda weight: read_as(weight, dtype or weight.dtype, device))


def ordinary_copy(model: Any) -> Any:
    """A copy that converts no weight as it runs. It takes `converted_size` more bytes."""
    copies: dict[tuple[int, torch.Size], Tensor] = {}

    def convert(weight: Tensor) -> Tensor:
        if not isinstance(weight, StoredWeight):
            return weight.detach()
        key = weight.stored().data_ptr(), weight.shape  # tied weights stay one
        if key not in copies:
            copies[key] = weight.whole().contiguous()
        return copies[key]

    return _copy(model, convert)


def converted_size(model: Any) -> int:
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    return sum(each.nbytes for each in weights if isinstance(each, StoredWeight))


def _copy(model: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    weights, device = weights_of(model), execution_device(model)
    replaced: dict[int, Any] = idle_hooks(model)
    for name, weight in model.named_parameters():
        replaced[id(weight)] = nn.Parameter(convert(weights[name]), requires_grad=False)
    for name, buffer in model.named_buffers():
        replaced[id(buffer)] = in_memory(weights[name]).to(device, buffer.dtype, copy=True)
    copied = copy.deepcopy(model, replaced)
    for name in ("to", "cuda"):  # accelerate's stand-ins, which would move the original
        vars(copied).pop(name, None)
    return copied


def _widening(weight: Any, bias: Any) -> WideningLinear:
    layer = WideningLinear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = weight, bias
    return layer.eval()
