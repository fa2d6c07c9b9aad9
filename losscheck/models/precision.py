"""Running a model precisely, and running it in half precision at a bearable speed."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# Up to this many rows torch's own half-precision kernel is as fast as widening the weights.
_NATIVE_ROWS = 4
_WIDENED_WEIGHTS = 2**20  # widened at a time, so that they stay in the processor's cache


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
    wide = input.float()
    output = input.new_empty(*input.shape[:-1], layer.out_features, dtype=dtype)
    step = max(1, _WIDENED_WEIGHTS // layer.in_features)
    for start in range(0, layer.out_features, step):
        part = slice(start, start + step)
        bias = None if layer.bias is None else layer.bias[part].float()
        output[..., part] = nn.functional.linear(wide, layer.weight[part].float(), bias)
    return output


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
                weight = nn.Parameter(layer.weight.T.contiguous(), requires_grad=False)
                setattr(parent, name, _widening(weight, layer.bias))
    return model


def rounded_copy(model: Any, dtype: torch.dtype) -> Any:
    """`model` as it would load in `dtype`: buffers, such as rotary frequencies, stay as is."""
    if isinstance(model, ScoringModel):
        return model.rounded(dtype)
    return speed_up_half_precision(light_copy(model, dtype))


def light_copy(model: Any, dtype: torch.dtype | None = None) -> Any:
    """A copy that can be hooked, moved or cast without harm. Unless cast, it shares memory."""
    weights = {
        id(weight): nn.Parameter(weight.detach().to(dtype or weight.dtype), requires_grad=False)
        for weight in model.parameters()
    }
    return copy.deepcopy(model, weights)


def _widening(weight: Any, bias: Any) -> WideningLinear:
    layer = WideningLinear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = weight, bias
    return layer.eval()
