"""Following noise through `float(u)` and `math.log(u)`, which insist on a plain float.

The functions of `math` are wrapped. `float` is a type that the whole interpreter relies on, so it
is shadowed only in a module that is seen to call it on noise, and the enumeration starts again.
"""

import builtins
import inspect
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from losscheck.exact import compat, hooks
from losscheck.exact.patches import Patches
from losscheck.exact.path import Path

_MATH = ("log", "log1p", "log2", "log10", "exp", "sqrt", "isnan")
_OURS = ("losscheck.exact.", *compat.DISPATCH_MODULES)


def refuse_float(path: Path) -> NoReturn:
    """Refuse a conversion of noise to a plain float, noting the module that asked for it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame = frame.f_back
    if frame is not None:
        path.wants_float = frame.f_globals
    path.refuse("continuous noise is turned into a plain float by a call that is not modelled")


def _unwrap(value: Any) -> Any:
    """A proxy for `value` if it is noise, else None."""
    if hooks.current_path() is None:
        return None
    if isinstance(value, torch.Tensor) and value.numel() == 1 and value.is_floating_point():
        value = value.item()
    return value if hasattr(type(value), "_unmodelled") else None


class _LikeFloat(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, builtins.float)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, builtins.float)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is builtins.float

    def __hash__(cls) -> int:
        return hash(builtins.float)


class _Float(float, metaclass=_LikeFloat):
    dtype = np.dtype(np.float64)  # so that numpy takes it for a dtype, as it does `float`

    def __new__(cls, value: Any = 0.0) -> Any:
        proxy = _unwrap(value)
        return builtins.float(value) if proxy is None else proxy.item()


def _wrap(name: str) -> Callable[..., Any]:
    original = getattr(math, name)

    def wrapper(value: Any, /, *base: Any) -> Any:
        if type(value) is builtins.float or (proxy := _unwrap(value)) is None:
            return original(value, *base)
        result = proxy.item().apply(name, original)
        return result / original(*base) if base else result

    return wrapper


_WRAPPERS = {getattr(math, name): _wrap(name) for name in _MATH}


def patch_math(patches: Patches) -> None:
    for original, wrapper in _WRAPPERS.items():
        patches.attribute(math, original.__name__, wrapper)


def shadow_float(patches: Patches, namespace: dict[str, Any]) -> bool:
    """Make one module's `float` and imported math functions let noise by. False if done before."""
    if "float" in namespace:
        return False
    patches.item(namespace, "float", _Float)
    for name, value in list(namespace.items()):
        if type(value) is type(math.sin) and value in _WRAPPERS:
            patches.item(namespace, name, _WRAPPERS[value])
    return True
