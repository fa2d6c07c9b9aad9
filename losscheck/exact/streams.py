"""Proof that the draws are independent, read from the states of the real generators.

Every modelled draw also makes the real draw. So a draw that starts from a state seen before
repeats a stream (a fixed seed, a restored state, two generators with one seed), and a state that
changes between modelled draws was reseeded or used out of sight. No seeding call is patched.
"""

import random
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from losscheck.exact import compat
from losscheck.exact.path import Path

_TWISTER_WORDS = 624
_get_python_state = random.Random.getstate
_RandomState, _Generator = np.random.RandomState, np.random.Generator


class StreamState(NamedTuple):
    """`mark` identifies a point in a stream, alike in every library that uses MT19937."""

    mark: Hashable
    just_seeded: bool


def source(generator: Any) -> Any:
    """The object that holds `generator`'s state. Several numpy generators can share one."""
    if isinstance(generator, _RandomState | _Generator):
        return compat.bit_generator(generator)
    return generator


def global_generators() -> list[Any]:
    return [torch.default_generator, compat.python_generator, compat.numpy_generator]


def read(generator: Any) -> StreamState:
    if isinstance(generator, torch.Generator):
        with compat.without_torch_modes():
            state = generator.get_state().numpy().tobytes()
        if generator.device.type != "cpu":
            return StreamState(state, False)
        left, position, *key = compat.torch_state(state)
        fresh = left == 1 and position == 0
        return StreamState((*key, _TWISTER_WORDS if fresh else position), fresh)
    if isinstance(generator, random.Random):
        words = _get_python_state(generator)[1]
        return StreamState((*words[1:4], words[-1]), words[-1] == _TWISTER_WORDS)
    full = generator.state
    inner = full["state"]
    if "pos" in inner:
        return StreamState((*inner["key"][1:4].tolist(), inner["pos"]), inner["pos"] >= 623)
    return StreamState((repr(inner), full.get("has_uint32"), repr(full.get("buffer_pos"))), False)


def _describe(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return "a torch generator"
    return "a Python generator" if isinstance(generator, random.Random) else "a numpy generator"


@dataclass
class _Watch:
    generator: Any
    at_entry: Hashable
    expected: Hashable
    drawn: bool = False
    seeded: bool = False


class Streams:
    """The generators of one enumeration."""

    def __init__(self, long_lived: Iterable[Any]) -> None:
        self._long_lived = [source(generator) for generator in long_lived]
        self._used: set[Hashable] = set()
        self._left_at: set[Hashable] = set()
        self._watches: dict[int, _Watch] = {}
        self._runs = 0

    def begin(self) -> None:
        """Start a run."""
        self._runs += 1
        self._watches = {}
        for generator in self._long_lived:
            self.watch(generator)

    def watch(self, generator: Any) -> bool:
        """Let only modelled draws move `generator` for the rest of the run. True if it is new."""
        generator = source(generator)
        if id(generator) in self._watches:
            return False
        mark = read(generator).mark
        self._watches[id(generator)] = _Watch(generator, mark, mark)
        return True

    def before_draw(self, path: Path, generator: Any) -> Hashable:
        path.count_call()
        generator = source(generator)
        mark, just_seeded = read(generator)
        watch = self._watches.get(id(generator))
        if watch is None:
            watch = self._watches[id(generator)] = _Watch(generator, mark, mark)
            if not (just_seeded or mark in self._left_at or self._runs == 1):
                self._refuse_moved(path, generator)
        elif mark != watch.expected:
            if watch.drawn or not just_seeded:
                self._refuse_moved(path, generator)
            watch.seeded = True
        if mark in self._used:
            path.refuse(
                f"{_describe(generator)} repeats a stream: a fixed seed, a restored state, "
                "or two generators with the same seed (those of torch and numpy count too)"
            )
        return mark

    def after_draw(self, generator: Any, before: Hashable) -> None:
        watch = self._watches[id(source(generator))]
        watch.expected = read(watch.generator).mark
        if watch.expected != before:
            watch.drawn = True
            self._used.add(before)

    def end(self, path: Path) -> None:
        """Finish a run, and refuse if anything but a modelled draw moved a generator."""
        for watch in self._watches.values():
            mark, just_seeded = read(watch.generator)
            self._left_at.add(mark)
            seeded_only = just_seeded and not watch.drawn
            forked = watch.seeded and mark == watch.at_entry
            if mark != watch.expected and not (seeded_only or forked):
                self._refuse_moved(path, watch.generator)

    @staticmethod
    def _refuse_moved(path: Path, generator: Any) -> None:
        path.refuse(
            f"{_describe(generator)} was used by a call that is not modelled, "
            "or was reseeded or rewound in mid-run"
        )
