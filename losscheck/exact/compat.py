"""Every private name of torch, numpy and CPython that exact mode relies on.

Importing this module never fails: a missing name is None. `require` tests them all on first use,
and whatever uses one calls it first.
"""

import dis
import functools
import pkgutil
import random
import struct
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

import numpy as np
import torch

from losscheck.exact.path import NotEnumerable

_missing: list[str] = []


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        _missing.append(name.replace(":", "."))
        return None


def _slot(name: str) -> tuple[Any, str]:
    """The owner and the name of an attribute that exact mode replaces while it runs."""
    module, _, attribute = name.partition(":")
    return _find(name) and sys.modules[module], attribute


storage_id = _find("torch._C:_storage_id")
without_torch_modes = _find("torch._C:DisableTorchFunction")
ScriptMethod = _find("torch._C:ScriptMethod")
_storage_use_count = _find("torch._C:_storage_Use_Count")
_is_wrapped = _find("torch._C:_functorch.is_functorch_wrapped_tensor")
_unwrapped = _find("torch._C:_functorch.get_unwrapped")
_innermost_transform = _find("torch._C:_functorch.peek_interpreter_stack")

python_generator = _find("random:_inst")
numpy_generator = _find("numpy.random.mtrand:_rand")
RANDBELOW = "_randbelow"  # the method of `random.Random` on which its integers are built
PYTHON_ENTROPY = _slot("random:_urandom")
NUMPY_ENTROPY = _slot("numpy.random.bit_generator:randbits")
IMPORTER = _slot("importlib._bootstrap:_find_and_load")
randbelow = _find(f"random:Random.{RANDBELOW}")

# Modules whose frames lie between a subject's torch call and a mode.
DISPATCH_MODULES = ("torch.overrides", "torch.utils._device")
# Modules that trace or transform a function, and so may trip over a mode.
_TRANSFORM_MODULES = ("torch._functorch", "torch._dynamo", "torch._higher", "torch.jit", "torch.fx")
_TORCH_STATE = struct.Struct("8xi4xQ8x3Q")


def bit_generator(generator: Any) -> Any:
    """What holds the state of a numpy `Generator` or `RandomState`."""
    return generator._bit_generator


def numpy_locks() -> list[tuple[Any, str]]:
    """The slots through which every numpy bit generator makes its lock."""
    module = NUMPY_ENTROPY[0]
    return [(module, name) for name in ("Lock", "RLock") if hasattr(module, name)]


def torch_state(state: bytes) -> tuple[int, ...]:
    """Of a CPU generator: the words left, the next word, and words 1 to 3 of the key."""
    return _TORCH_STATE.unpack_from(state)


def storage_is_shared(key: int) -> bool:
    """Whether more than one tensor uses a storage, whose Python object counts as a use too."""
    return _storage_use_count(key) > 2


def under_wrapper(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `vmap` or `grad` has wrapped as `tensor`, if one has."""
    return _unwrapped(tensor) if _is_wrapped(tensor) else None


def in_transform() -> bool:
    """Whether the caller runs under `vmap` or another transform of `torch.func`."""
    return _innermost_transform() is not None


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def crossed_transform(error: BaseException) -> bool:
    """Whether `error` came out of code that torch was tracing or transforming."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(f.f_globals.get("__name__", "").startswith(_TRANSFORM_MODULES) for f, _ in frames)


def raise_statement(error: BaseException) -> TracebackType | None:
    """The `raise` statement at which `error` began. None if it began inside compiled code."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return None
    return last


def require() -> None:
    """Raise `NotEnumerable` unless every name is there, and does what exact mode expects."""
    if problem := _first_problem():
        versions = f"torch {torch.__version__}, numpy {np.__version__}, Python {sys.version[:4]}"
        raise NotEnumerable(f"losscheck cannot follow random calls under {versions}: {problem}")


@functools.cache
def _first_problem() -> str | None:
    if _missing:
        return f"{', '.join(_missing)} {'is' if len(_missing) == 1 else 'are'} missing"
    for what, works in _SELF_TESTS.items():
        try:
            if not works():
                return f"{what} changed"
        except Exception as error:
            return f"{what} changed ({type(error).__name__}: {error})"
    return None


def _storages_are_told_apart() -> bool:
    first, second = torch.zeros(2, device="cpu"), torch.zeros(2, device="cpu")
    return storage_id(first) == storage_id(first[1:]) != storage_id(second)


def _uses_are_counted() -> bool:
    tensor = torch.zeros(2, device="cpu")
    key = storage_id(tensor)
    other = torch.empty(0, device="cpu").set_(tensor.untyped_storage())
    shared = storage_is_shared(key)
    del other
    return shared and not storage_is_shared(key)


def _modes_are_suspended() -> bool:
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, *_: Any, **__: Any) -> None:
            seen.append(func)

    with Watching(), without_torch_modes():
        torch.zeros(1)
    return not seen


def _transforms_are_seen() -> bool:
    plain, seen = torch.zeros(2, device="cpu"), []

    def look(row: torch.Tensor) -> torch.Tensor:
        seen.append(in_transform() and storage_id(under_wrapper(row)) == storage_id(plain))
        return row

    torch.vmap(look)(plain)
    return seen == [True] and under_wrapper(plain) is None


def _torch_state_is_read() -> bool:
    state = torch.Generator().manual_seed(7).get_state().numpy().tobytes()
    same_stream: Any = np.random.RandomState(7).get_state()
    return torch_state(state) == (1, 0, *same_stream[1][1:4].tolist())


def _global_generators_are_found() -> bool:
    python, numpy = (getattr(f, "__self__", None) for f in (random.getstate, np.random.get_state))
    return (
        python is python_generator
        and numpy in (numpy_generator, None)  # some releases do not expose it as a bound method
        and isinstance(bit_generator(numpy_generator), np.random.BitGenerator)
        and isinstance(bit_generator(np.random.default_rng(0)), np.random.BitGenerator)
        and bool(numpy_locks())
    )


def _raise_statements_are_seen() -> bool:
    def on_purpose() -> None:
        raise ValueError

    seen = []
    for call in (on_purpose, lambda: int("")):
        try:
            call()
        except ValueError as error:
            seen.append(raise_statement(error) is not None)
    return seen == [True, False]


_SELF_TESTS: dict[str, Callable[[], bool]] = {
    "torch._C._storage_id": _storages_are_told_apart,
    "torch._C._storage_Use_Count": _uses_are_counted,
    "torch._C.DisableTorchFunction": _modes_are_suspended,
    "torch._C._functorch": _transforms_are_seen,
    "the layout of a torch generator's state": _torch_state_is_read,
    "the generators of `random` and `numpy.random`": _global_generators_are_found,
    "the bytecode of `raise`": _raise_statements_are_seen,
}
