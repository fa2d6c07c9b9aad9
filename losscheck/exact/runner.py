"""Runs the subject along one path, with every source of randomness watched."""

import concurrent.futures
import os
import random
import subprocess
import threading
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from losscheck.errors import UsageError
from losscheck.exact import compat, escapes, hooks, library_draws, reach, streams
from losscheck.exact.memory import Memory
from losscheck.exact.patches import Patches
from losscheck.exact.path import REPLAYS_DISAGREE, Abandon, BranchPoint, NotEnumerable, Path
from losscheck.exact.torch_mode import EnumeratingMode

_OUT_OF_SIGHT: list[tuple[Any, str, str]] = [
    (os, "urandom", "`os.urandom`"),
    (*compat.PYTHON_ENTROPY, "`os.urandom`"),
    (threading.Thread, "start", "a thread"),
    (concurrent.futures.ThreadPoolExecutor, "submit", "a thread pool"),
    (subprocess.Popen, "__init__", "a subprocess"),
]
# Frames of ours in which an exception is the real call's own.
_PASS_THROUGH = frozenset({"call_real", "__torch_function__", "unheard", "method", "wrapper"})


class FloatWanted(NotEnumerable):
    """The run ended at a `float(u)` that will be followed if the enumeration starts again."""


class Raised(Exception):
    """The function raised `error` on `path`. With `suspect`, there is a sign that we caused it."""

    def __init__(self, error: Exception, path: Path, suspect: bool) -> None:
        self.error, self.path, self.suspect = error, path, suspect


class Runner(hooks.Listener):
    """Holds the patches and the generators' history for one enumeration."""

    path: Path

    def __init__(self, function: Callable[[], Hashable], patches: Patches, max_paths: int) -> None:
        self._function = function
        self._patches = patches
        self._max_paths = max_paths
        self._memory: Memory | None = None
        self._unadopted = 0
        self._shadowed = False
        found = reach.rebind_and_collect(patches, function)
        self._streams = streams.Streams([*streams.global_generators(), *found])
        hooks.install(patches)
        escapes.patch_math(patches)
        self._install_alarms()

    def _install_alarms(self) -> None:
        patch = self._patches.attribute
        for owner, name, what in _OUT_OF_SIGHT:
            patch(owner, name, _alarm(getattr(owner, name), what))
        for scripted in (torch.jit.ScriptFunction, compat.ScriptMethod):
            patch(scripted, "__call__", self._settling(scripted.__call__))
        if compat.compiler_is_loaded():
            self._patches.enter_context(torch.compiler.set_stance("force_eager"))
        # Every numpy bit generator makes a lock, and an unseeded one asks for entropy.
        for module, name in compat.numpy_locks():
            patch(module, name, self._counting(getattr(module, name)))
        # A refusal must not unwind an import half way, and some modules draw as they load.
        for module, name in (compat.NUMPY_ENTROPY, compat.IMPORTER):
            patch(module, name, _unheard(getattr(module, name)))

    def _counting(self, make_lock: Callable[[], Any]) -> Callable[[], Any]:
        def wrapper() -> Any:
            self._unadopted += hooks.current() is self
            return make_lock()

        return wrapper

    def _settling(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if hooks.current_path() is not None and self._memory is not None:
                values = [*args, *kwargs.values()]
                with compat.without_torch_modes():
                    self._memory.settle(values, "TorchScript")
                    for value in values:
                        if isinstance(value, torch.Generator):
                            self._streams.watch(value)
            return call(*args, **kwargs)

        return wrapper

    def adopt(self, generator: Any) -> None:
        self._unadopted -= self._streams.watch(generator)

    def draw(
        self, generator: Any, name: str, real: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if not self.path.live or isinstance(generator, random.SystemRandom):
            if self.path.live:
                self.path.refuse("randomness comes from `os.urandom`, out of sight")
            return real(*args, **kwargs)
        if name == compat.RANDBELOW and type(generator).random is not random.Random.random:
            self.path.refuse("a subclass of `random.Random` with its own source is not modelled")
        before = self._streams.before_draw(self.path, generator)
        result = real(*args, **kwargs)
        self._streams.after_draw(generator, before)
        return library_draws.model(self.path, generator, name, result, args, kwargs)

    def run(self, prefix: Sequence[BranchPoint]) -> tuple[Path, Hashable]:
        """The path that extends `prefix`, and the subject's outcome on it."""
        path = self.path = Path(prefix, self._max_paths)
        self._memory = Memory(path, self._memory)
        self._unadopted = 0
        self._streams.begin()
        outcome = None
        try:
            with hooks.listening(self), EnumeratingMode(self._memory, self._streams):
                outcome = self._function()
                _check_outcome(path, outcome)
            self._check_run(path)
        except Abandon:
            if path.refusal is None:
                raise
        except Exception as error:
            if path.refusal is None:
                if isinstance(error, UsageError):
                    raise
                raise Raised(error, path, self._may_be_ours(error)) from error
        finally:
            path.live = False
        if path.refusal is None:
            return path, outcome
        if path.wants_float is not None and escapes.shadow_float(self._patches, path.wants_float):
            self._shadowed = True
            raise FloatWanted(path.refusal)
        raise NotEnumerable(path.refusal)

    def _check_run(self, path: Path) -> None:
        assert self._memory
        self._memory.require_views_unchanged()
        self._streams.end(path)
        if self._unadopted > 0:
            path.refuse("a numpy generator is made out of sight")
        if len(path.choices) < len(path.prefix):
            path.refuse(REPLAYS_DISAGREE)

    def _may_be_ours(self, error: Exception) -> bool:
        """Whether the untouched subject might not have raised `error` on this path."""
        if compat.crossed_transform(error):
            return True
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        module = frame.f_globals.get("__name__", "")
        if module.startswith("losscheck.exact.") and frame.f_code.co_name not in _PASS_THROUGH:
            return True
        if not (self.path.lent_proxies or self._shadowed):
            return isinstance(error, RecursionError)
        return isinstance(error, TypeError | AttributeError) or not compat.raise_statement(error)


def _check_outcome(path: Path, outcome: Any) -> None:
    if isinstance(outcome, tuple | frozenset):
        for item in outcome:
            _check_outcome(path, item)
    elif isinstance(outcome, torch.Tensor):
        path.refuse(
            "the outcome holds a tensor, which hashes by identity: use .item() or .tolist()"
        )
    try:
        hash(outcome)
    except TypeError:
        raise UsageError(
            f"the outcome must be hashable, such as a tuple; got a {type(outcome).__name__}"
        ) from None


def _alarm(original: Callable[..., Any], what: str) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # The call goes ahead, so that no pool or lock is left half set up.
        if (path := hooks.current_path()) is not None:
            path.refusal = f"the function uses {what}, where randomness is out of sight"
            path.live = False
        return original(*args, **kwargs)

    return wrapper


def _unheard(original: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any) -> Any:
        with hooks.listening(None), compat.without_torch_modes():
            return original(*args)

    return wrapper
