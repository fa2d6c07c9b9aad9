"""The random calls of torch. Each rule makes the real call, then marks its result as symbolic."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from losscheck.exact import cells, noise
from losscheck.exact.cells import Cell
from losscheck.exact.lazy import Lazy
from losscheck.exact.torch_calls import PRECISIONS, Call, convert, describe

UNMODELLED = frozenset(
    {
        *("randn", "randn_like", "normal", "normal_", "log_normal_", "cauchy_", "geometric_"),
        *("poisson", "binomial", "_standard_gamma", "_sample_dirichlet"),
    }
)


def argument(call: Call, position: int, name: str, default: Any = None) -> Any:
    return call.args[position] if position < len(call.args) else call.kwargs.get(name, default)


def _check(call: Call, tensor: torch.Tensor, *, needs_precision: bool) -> None:
    if tensor.device.type != "cpu":
        call.path.refuse(f"`{call.name}` on {tensor.device.type} is not modelled")
    if needs_precision and tensor.dtype not in PRECISIONS:
        call.path.refuse(f"`{call.name}` in {describe(tensor.dtype)} is not modelled")


def _fill(call: Call, make: Callable[[torch.dtype], Cell], *, continuous: bool) -> torch.Tensor:
    result = call.run()
    _check(call, result, needs_precision=continuous)
    if result.numel() > cells.MAX_CELLS:
        call.memory.refuse_size(result)
    call.memory.store(result, [make(result.dtype) for _ in range(result.numel())])
    return result


def _rand(call: Call) -> torch.Tensor:
    return _fill(call, lambda dtype: noise.uniform(call.path, PRECISIONS[dtype]), continuous=True)


def _uniform(call: Call) -> torch.Tensor:
    call.settle(call.args[1:])
    low, high = float(argument(call, 1, "from", 0.0)), float(argument(call, 2, "to", 1.0))
    if (low, high) == (0.0, 1.0):
        return _rand(call)

    def make(dtype: torch.dtype) -> Cell:
        if low == high:
            return low
        fresh = noise.uniform(call.path, PRECISIONS[dtype])
        return cells.chain(fresh, PRECISIONS[dtype], ("mul", high - low), ("add", low))

    return _fill(call, make, continuous=True)


def _exponential(call: Call) -> torch.Tensor:
    call.settle(call.args[1:])
    rate = float(argument(call, 1, "lambd", 1.0))

    def make(dtype: torch.dtype) -> Cell:
        fresh = noise.exponential(call.path)
        return convert(fresh if rate == 1 else fresh.then("div", rate, np.float64), dtype)

    return _fill(call, make, continuous=True)


def _bernoulli(call: Call) -> torch.Tensor:
    target = argument(call, 0, "input")
    chance = argument(call, 1, "p", 0.5 if call.name == "bernoulli_" else target)
    call.settle(chance)
    if isinstance(chance, torch.Tensor):
        _check(call, chance, needs_precision=True)
    chances = iter(call.memory.load(chance, target.shape))

    def make(dtype: torch.dtype) -> Cell:
        p = next(chances)
        return Lazy(lambda: call.path.draw((1 - p, p)), 0, 1)

    return _fill(call, make, continuous=False)


def _integers(call: Call) -> torch.Tensor:
    """`randint`, `randint_like` and `random_`: the limits are the arguments that are integers."""
    positional = call.args if call.name == "randint" else call.args[1:]
    call.settle(positional)
    limits = [int(x) for x in positional if x is not None and not isinstance(x, tuple | list)]
    names = ("from", "to") if call.name == "random_" else ("low", "high")
    limits += [int(call.kwargs[name]) for name in names if call.kwargs.get(name) is not None]
    if len(limits) not in (1, 2) or (call.name == "random_" and None in positional):
        call.path.refuse(f"`{call.name}` without an upper limit is not modelled")
    low, high = [0, *limits][-2:]

    def make(dtype: torch.dtype) -> Cell:
        return convert(Lazy(lambda: low + call.path.draw_below(high - low), low, high - 1), dtype)

    return _fill(call, make, continuous=False)


def _randperm(call: Call) -> torch.Tensor:
    call.settle(call.args)
    result = call.run()
    _check(call, result, needs_precision=False)
    if len(result) > cells.MAX_CELLS:
        call.memory.refuse_size(result)
    call.memory.store(result, cells.sample(call.path, [1.0] * len(result), len(result), False))
    return result


def _multinomial(call: Call) -> torch.Tensor:
    call.settle(call.args, list(call.kwargs.values()))
    weights = argument(call, 0, "input")
    result = call.run()
    _check(call, weights, needs_precision=True)
    if result.numel() > cells.MAX_CELLS:
        call.memory.refuse_size(result)
    rows = weights.tolist() if weights.dim() == 2 else [weights.tolist()]
    count, replacement = result.shape[-1], argument(call, 2, "replacement", False)
    drawn = [cell for row in rows for cell in cells.sample(call.path, row, count, replacement)]
    call.memory.store(result, drawn)
    return result


RULES: dict[Any, Callable[[Call], torch.Tensor]] = {
    torch.rand: _rand,
    torch.rand_like: _rand,
    torch.Tensor.uniform_: _uniform,
    torch.Tensor.exponential_: _exponential,
    torch.bernoulli: _bernoulli,
    torch.Tensor.bernoulli: _bernoulli,
    torch.Tensor.bernoulli_: _bernoulli,
    torch.randint: _integers,
    torch.randint_like: _integers,
    torch.Tensor.random_: _integers,
    torch.randperm: _randperm,
    torch.multinomial: _multinomial,
    torch.Tensor.multinomial: _multinomial,
}
