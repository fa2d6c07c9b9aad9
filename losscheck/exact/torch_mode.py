"""The mode that sees every torch call of one run and hands it to a rule."""

import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from losscheck.exact import cells, compat, escapes, torch_draws, torch_math, torch_moves, torch_rows
from losscheck.exact.lazy import Lazy
from losscheck.exact.memory import Memory
from losscheck.exact.proxies import Proxy, lend
from losscheck.exact.streams import Streams
from losscheck.exact.torch_calls import Call, NoRule, call_real, convert

# These read a tensor's shape and type, never its elements.
_BLIND = frozenset(
    """
    shape dtype device ndim layout names size dim ndimension numel nelement stride storage_offset
    element_size __len__ __hash__ is_contiguous is_floating_point is_complex is_cuda is_cpu is_meta
    is_sparse is_nested is_leaf requires_grad requires_grad_ grad_fn grad result_type get_device
    empty_like zeros_like ones_like new new_empty new_zeros new_ones
    """.split()  # noqa: SIM905
)
# A third of all calls read one of these, so they are let through first.
_COMMON_PROPERTIES = frozenset(
    getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")
)
_SHARE_WITH_NUMPY = ("as_tensor", "asarray", "from_numpy")


def _export(call: Call) -> Any:
    """`item`, `tolist` and `numpy`: noise leaves torch as a proxy."""
    tensor = call.args[0]
    symbols = call.memory.symbols(tensor)
    if all(isinstance(cell, Lazy) for cell in symbols.values()):
        raise NoRule
    if tensor.dtype not in (torch.float32, torch.float64):
        raise NoRule
    loaded = [cell.force() if isinstance(cell, Lazy) else cell for cell in call.memory.load(tensor)]
    if call.name == "numpy":
        call.memory.stands_for_a_view(tensor)
        return lend(call.path, call_real(call.function, [tensor.clone()], call.kwargs), loaded)
    if call.name == "item":
        return lend(call.path, call.run(), loaded)
    values = np.array(call.run(), dtype=np.float64)
    array = lend(call.path, values, loaded)
    return array.tolist() if values.ndim else lend(call.path, float(values), loaded)


def _to_float(call: Call) -> Any:
    if all(isinstance(cell, Lazy) for cell in call.memory.symbols(call.args[0]).values()):
        raise NoRule
    escapes.refuse_float(call.path)


def _gumbel_softmax(
    logits: torch.Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> torch.Tensor:
    """torch hands this function to a mode whole, so its steps are spelled out for the rules."""
    soft = ((logits - torch.empty_like(logits).exponential_().log()) / tau).softmax(dim)
    if not hard:
        return soft
    return torch.zeros_like(logits).scatter_(dim, soft.argmax(dim, keepdim=True), 1.0)


def _shaped_like(call: Call) -> Any:
    call.settle(call.args[1:], list(call.kwargs.values()))
    return call.run()


_RULES: dict[str, Callable[[Call], Any]] = {
    **torch_math.RULES,
    **torch_moves.RULES,
    **torch_rows.RULES,
    **dict.fromkeys(("item", "tolist", "numpy"), _export),
    **dict.fromkeys(("full_like", "new_full", "new_tensor"), _shaped_like),
    "__float__": _to_float,
}
_WATCHED = frozenset({*torch_draws.RULES, functional.gumbel_softmax}) | {
    getattr(owner, name)
    for owner in (torch, torch.Tensor)
    for name in torch_draws.UNMODELLED
    if hasattr(owner, name)
}


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name == "__get__":  # a property
        return getattr(function.__self__, "__name__", name)
    return name


class EnumeratingMode(TorchFunctionMode):
    """Calls that touch no randomness pay for one set lookup and a scan of their arguments."""

    def __init__(self, memory: Memory, streams: Streams) -> None:
        super().__init__()
        self.memory = memory
        self.path = memory.path
        self.streams = streams

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _COMMON_PROPERTIES:
            return func(*args)
        kwargs = kwargs or {}
        path, memory = self.path, self.memory
        if path.lent_proxies and _holds_proxy((args, list(kwargs.values()))):
            args, kwargs = self._absorb(func, args, kwargs)
        if not path.live:
            return func(*args, **kwargs)
        if func in _WATCHED or (kwargs and kwargs.get("generator") is not None):
            return self._follow(self._draw, Call(memory, func, _name(func), args, kwargs))
        if memory.shadows and (memory.touches(args) or memory.touches(kwargs.values())):
            return self._follow(self._apply, Call(memory, func, _name(func), args, kwargs))
        return func(*args, **kwargs)

    def _follow(self, rule: Callable[[Call], Any], call: Call) -> Any:
        """An exception of our own is a refusal: a subject that caught it would go another way."""
        if compat.in_transform():
            self.path.refuse("random values under `vmap` or `torch.func` are not modelled")
        try:
            return rule(call)
        except Exception as error:
            frames = traceback.walk_tb(error.__traceback__)
            if any(frame.f_code is call_real.__code__ for frame, _ in frames):
                raise
            self.path.refuse(f"`{call.name}` could not be followed ({type(error).__name__})")

    def _draw(self, call: Call) -> Any:
        if call.function is functional.gumbel_softmax:
            with self:
                return _gumbel_softmax(*call.args, **call.kwargs)
        rule = torch_draws.RULES.get(call.function)
        if rule is None:
            self.path.refuse(f"the random call `{call.name}` is not modelled")
        generator = call.kwargs.get("generator") or torch.default_generator
        if rule is torch_draws.RULES[torch.rand]:
            call.settle(call.args if call.name == "rand" else ())
        before = self.streams.before_draw(self.path, generator)
        result = rule(call)
        self.streams.after_draw(generator, before)
        return result

    def _apply(self, call: Call) -> Any:
        if call.name in _BLIND and not self.memory.touches(call.args[1:]):
            return call.run()
        rule = _RULES.get(call.name)
        if rule is not None:
            try:
                return rule(call)
            except NoRule:
                pass
        call.settle(call.args, list(call.kwargs.values()))
        return call.run()

    def _absorb(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Replace proxies by symbolic tensors. A Python float takes the dtype of its company."""
        company = [x.dtype for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()]
        builds = _name(func) in ("tensor", "as_tensor")
        scalar = kwargs.get("dtype") or torch.get_default_dtype() if builds else torch.float64

        def absorb(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(absorb, value))
            if not issubclass(type(value), Proxy):
                return value
            dtype = None
            if type(value.real_value) is float:
                dtype = company[0] if company else scalar
            tensor = torch.tensor(value.real_value, dtype=dtype)
            if self.path.live:
                stale = cells.Opaque("a random value kept from an earlier call")
                held = value.cells if value.path is self.path else [stale] * len(value.cells)
                self.memory.store(tensor, [convert(cell, tensor.dtype) for cell in held])
                if _name(func) in _SHARE_WITH_NUMPY and isinstance(value.real_value, np.ndarray):
                    self.memory.stands_for_a_view(tensor)
            return tensor

        return absorb(tuple(args)), {key: absorb(value) for key, value in kwargs.items()}


def _holds_proxy(values: Any) -> bool:
    for value in values:
        kind = type(value)
        if issubclass(kind, Proxy) or (kind in (list, tuple) and _holds_proxy(value)):
            return True
    return False
