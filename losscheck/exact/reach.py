"""Finds the generators, and the early-bound random functions, that a function can reach.

The search follows closures, defaults, the globals that the code names, attributes and containers.
It does not enter the code of the standard library or of the large numerical libraries.
"""

import gc
import random
import sys
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from losscheck.exact import hooks
from losscheck.exact.patches import Patches

_MAX_OBJECTS = 20_000
_LIBRARIES = sys.stdlib_module_names | {
    "torch",
    "numpy",
    "scipy",
    "transformers",
    "pydantic",
    "_pytest",
}
_OURS = tuple(
    f"losscheck.{package}"
    for package in ("exact", "checks", "auditing", "diagnosis", "judges", "models", "report")
)
_GENERATORS = (
    torch.Generator,
    random.Random,
    hooks.RealGenerator,
    hooks.RealRandomState,
    np.random.BitGenerator,
)
_LEAVES = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, CodeType)


def _is_library(module: Any) -> bool:
    if not isinstance(module, str):
        return False
    return module.partition(".")[0] in _LIBRARIES or module.startswith(_OURS)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _visit_names(patches: Patches, namespace: dict[str, Any], names: set[str]) -> Iterator[Any]:
    for name in names & namespace.keys():
        value = namespace[name]
        yield value
        if (ours := hooks.replacement(value)) is not None:
            patches.item(namespace, name, ours)


def _visit_attributes(patches: Patches, value: Any) -> Iterator[Any]:
    try:
        attributes = object.__getattribute__(value, "__dict__")  # runs no `__getattr__`
    except (AttributeError, TypeError):
        return
    if type(attributes) is dict:
        yield from _visit_names(patches, attributes, set(attributes))


def _visit_function(patches: Patches, function: FunctionType) -> Iterator[Any]:
    library = _is_library(function.__globals__.get("__name__"))
    for cell in function.__closure__ or ():
        for value in gc.get_referents(cell):
            yield value
            if not library and (ours := hooks.replacement(value)) is not None:
                patches.cell(cell, ours)
    if library:
        return
    yield from (function.__defaults__, function.__kwdefaults__, vars(function))
    names = set(_names(function.__code__))
    for value in _visit_names(patches, function.__globals__, names):
        yield value
        if type(value) is ModuleType and not _is_library(value.__name__):
            yield from _visit_names(patches, vars(value), names)


def rebind_and_collect(patches: Patches, function: Any) -> list[Any]:
    """Route what can be rebound through the hooks, and return every generator found."""
    generators = []
    seen: dict[int, Any] = {}
    queue = deque([function])
    while queue and len(seen) < _MAX_OBJECTS:
        value = queue.popleft()
        kind = type(value)
        if issubclass(kind, _LEAVES) or id(value) in seen:
            continue
        seen[id(value)] = value
        if issubclass(kind, _GENERATORS):
            if not issubclass(kind, random.SystemRandom):
                generators.append(value)
        elif kind is FunctionType:
            queue.extend(_visit_function(patches, value))
        elif issubclass(kind, type):
            if not _is_library(value.__module__):
                queue.extend((*vars(value).values(), *value.__bases__))
        elif kind is dict and "__builtins__" in value:
            continue  # a module's globals, reached through a frame
        elif not issubclass(kind, ModuleType) and not str(kind.__module__).startswith("_pytest"):
            queue.extend(gc.get_referents(value))
            if not _is_library(kind.__module__):
                queue.extend(_visit_attributes(patches, value))
    return generators
