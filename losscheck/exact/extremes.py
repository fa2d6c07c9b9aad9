"""Forces the random values that sampling almost never meets, such as a coin of exactly 0."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from losscheck.errors import UsageError
from losscheck.exact import compat, hooks, reach
from losscheck.exact.patches import Patches

Extreme = Literal["zero_coin", "top_coin", "zero_noise"]

_BITS = {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8}
# An exponential is 0 when its uniform is, or when it underflows, as it does in float16.
_ZERO_NOISE_BITS = {"float64": 53, "float32": 24, "float16": 25, "bfloat16": 24}
_COINS = frozenset({"rand", "rand_like", "uniform_", "random", "random_sample", "uniform"})
_NOISE = frozenset({"exponential_", "exponential", "standard_exponential"})
# A subject that redraws until its coin is not 0 must still finish.
_MAX_CALLS = 20_000


@dataclass
class Forced:
    """How many values were forced, and how often one such value arises unforced.

    With several dtypes in use, `rate` and `dtype` are those of the coarsest.
    """

    extreme: Extreme
    count: int = 0
    rate: float = 0.0
    dtype: str | None = None


class _Forcer(TorchFunctionMode, hooks.Listener):
    def __init__(self, record: Forced, column: int | None, call: int | None) -> None:
        super().__init__()
        self.record = record
        self.column = column
        self.call = call
        self.calls = 0
        self.names = _NOISE if record.extreme == "zero_noise" else _COINS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in self.names and isinstance(result, torch.Tensor):
            limits = _limits(args[1:], kwargs, "from", "to") if name == "uniform_" else (0, 1)
            self._force(result.detach(), str(result.dtype).removeprefix("torch."), *limits)
        return result

    def draw(
        self, generator: Any, name: str, real: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        result = real(*args, **kwargs)
        low, high = _limits(args, kwargs, "low", "high") if name == "uniform" else (0, 1)
        if name not in self.names or np.ndim(low) or np.ndim(high):
            return result
        array = np.asarray(result)
        self._force(array, array.dtype.name, low, high)
        return result if isinstance(result, np.ndarray) else type(result)(array)

    def _force(self, values: Any, dtype: str, low: float, high: float) -> None:
        """Overwrite a tensor or an array in place."""
        index, self.calls = self.calls, self.calls + 1
        if dtype not in _BITS or index >= _MAX_CALLS or self.call not in (None, index):
            return
        if self.column is not None and values.ndim > 0:
            if not -values.shape[-1] <= self.column < values.shape[-1]:
                return
            values = values[..., self.column :][..., :1]
        record = self.record
        share = 1 - 2.0 ** -_BITS[dtype] if record.extreme == "top_coin" else 0.0
        values[...] = low + (high - low) * share
        record.count += math.prod(values.shape)
        rate = 2.0 ** -(_ZERO_NOISE_BITS if record.extreme == "zero_noise" else _BITS)[dtype]
        if rate > record.rate:
            record.rate, record.dtype = rate, dtype


def _limits(args: Any, kwargs: Any, low: str, high: str) -> tuple[Any, Any]:
    given = dict(zip((low, high), args, strict=False)) | kwargs
    return given.get(low, 0.0), given.get(high, 1.0)


@contextmanager
def forced(
    extreme: Extreme, *, column: int | None = None, call: int | None = None, subject: Any = None
) -> Iterator[Forced]:
    """Force the uniforms, or the exponential noise, that this thread draws inside the block.

    `zero_coin` makes uniforms exactly 0, `top_coin` the largest value below 1 in their dtype, and
    `zero_noise` makes exponentials exactly 0. `column` forces only that index of each draw's last
    dimension, and `call` only the draw of that kind with that number, counted from 0. With
    `subject`, the generators and random functions that it bound early are forced too. Noise
    inside one call, such as `torch.multinomial`, is out of reach. Raises `NotEnumerable` if this
    release of torch, numpy or Python cannot be followed.
    """
    if extreme not in get_args(Extreme):
        raise UsageError(f"unknown extreme {extreme!r}; choose from {', '.join(get_args(Extreme))}")
    compat.require()
    forcer = _Forcer(Forced(extreme), column, call)
    with hooks.exclusive, Patches() as patches:
        reach.rebind_and_collect(patches, subject)
        hooks.install(patches)
        if compat.compiler_is_loaded():
            patches.enter_context(torch.compiler.set_stance("force_eager"))
        with hooks.listening(forcer), forcer:
            yield forcer.record
