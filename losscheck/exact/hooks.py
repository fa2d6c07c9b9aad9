"""Routes the draws of Python's `random` and of `numpy.random` to a listener.

The wrappers hold no state and pass straight through when nobody listens, so one that a module
imports by name while it is installed stays harmless afterwards.
"""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from losscheck.exact import compat
from losscheck.exact.patches import Patches
from losscheck.exact.path import Path

NUMPY_DRAWS = (
    *("random", "random_sample", "rand", "uniform", "exponential", "standard_exponential"),
    *("gumbel", "integers", "randint", "choice", "multinomial", "binomial", "permutation"),
)
RealGenerator, RealRandomState = np.random.Generator, np.random.RandomState
_real_default_rng = np.random.default_rng


class Listener:
    """Receives the draws of the thread that installed it."""

    path: Path | None = None

    def draw(
        self, generator: Any, name: str, real: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Return the result of the draw `real(*args, **kwargs)`."""
        raise NotImplementedError

    def adopt(self, generator: Any) -> None:
        """A numpy generator was made whose draws will be reported."""


class _Thread(threading.local):
    listener: Listener | None = None


_thread = _Thread()
# The patches are global, so only one thread at a time may install them.
exclusive = threading.RLock()


def current() -> Listener | None:
    return _thread.listener


def current_path() -> Path | None:
    listener = _thread.listener
    path = None if listener is None else listener.path
    return path if path is not None and path.live else None


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    previous = _thread.listener
    try:
        _thread.listener = listener
        yield
    finally:
        _thread.listener = previous


def _report(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def method(generator: Any, /, *args: Any, **kwargs: Any) -> Any:
        listener = _thread.listener
        if listener is None:
            return real(generator, *args, **kwargs)

        def unheard(*args: Any, **kwargs: Any) -> Any:
            with listening(None):  # one draw may be built on another
                return real(generator, *args, **kwargs)

        return listener.draw(generator, name, unheard, args, kwargs)

    method.__name__ = name
    return method


class _LikeBase(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        ours = cls.__module__ == __name__
        return isinstance(instance, cls.__mro__[1]) if ours else super().__instancecheck__(instance)


def _reporting(base: type) -> Any:
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, *args, **kwargs)  # type: ignore[misc]
        if _thread.listener is not None:
            _thread.listener.adopt(self)

    methods = {
        name: _report(name, getattr(base, name)) for name in NUMPY_DRAWS if name in dir(base)
    }
    return _LikeBase(
        base.__name__, (base,), {**methods, "__init__": initialise, "__module__": __name__}
    )


Generator, RandomState = _reporting(RealGenerator), _reporting(RealRandomState)


def _default_rng(seed: Any = None) -> Any:
    generator = _real_default_rng(seed)
    if _thread.listener is None or type(generator) is Generator:
        return generator
    return Generator(generator.bit_generator)


_PYTHON_METHODS = {
    "random": _report("random", random.Random.random),
    "getrandbits": _report("getrandbits", random.Random.getrandbits),
    compat.RANDBELOW: _report(compat.RANDBELOW, compat.randbelow),
}
_python, _numpy = compat.python_generator, compat.numpy_generator
_MODULE_NAMES: list[tuple[Any, str, Any]] = [
    *(
        (random, name, partial(_PYTHON_METHODS[name], _python))
        for name in ("random", "getrandbits")
    ),
    *(
        (np.random, name, partial(getattr(RandomState, name), _numpy))
        for name in NUMPY_DRAWS
        if hasattr(RandomState, name)
    ),
    (np.random, "default_rng", _default_rng),
    (np.random, "Generator", Generator),
    (np.random, "RandomState", RandomState),
]
# By the identity of each original, which the module that owns it keeps alive.
_REPLACEMENTS = {id(getattr(module, name)): ours for module, name, ours in _MODULE_NAMES}


def install(patches: Patches) -> None:
    for name, method in _PYTHON_METHODS.items():
        patches.attribute(random.Random, name, method)
    for module, name, ours in _MODULE_NAMES:
        patches.attribute(module, name, ours)


def replacement(value: Any) -> Any:
    """A reporting equivalent of a function or generator that was bound early, or None."""
    if type(value) is RealGenerator:
        return Generator(value.bit_generator)
    if type(value) is RealRandomState:
        return RandomState(compat.bit_generator(value))
    return _REPLACEMENTS.get(id(value))
