"""One scenario in progress: its options, its random stream and its share of alpha."""

import copy
import hashlib
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from losscheck.checks.harness.calls import Calls
from losscheck.errors import SubjectError, UsageError
from losscheck.judges.options import DEFAULT_RESOLUTION, FLOAT32_TOLERANCE, Options
from losscheck.judges.options import LEAST_TOKENS as LEAST_TOKENS
from losscheck.keywords import Progress
from losscheck.models.devices import resolve_dtype
from losscheck.probes.toys import TOYS
from losscheck.report import Finding
from losscheck.settings import ORDERS, USUAL_ORDERS, pinned_orders
from losscheck.subjects.function import Subject
from losscheck.subjects.tracebacks import with_traceback

MOST_RESERVED = 256  # a toy's vocabulary reaches the highest such id, and a larger one is slow


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """The keywords of the checks that call a function many times."""

    max_samples: int | None = None  # for each scenario
    shard: tuple[int, int] | None = None  # (i, n): draw the i-th of n parts of `max_samples`
    order: str = "auto"
    greedy: bool = False
    baseline: Callable[..., Any] | None = None
    families: Sequence[str] = ("attention",)
    reserved_ids: Sequence[int] = ()
    smaller_draft: bool = False
    settings: Sequence[str] | None = None  # those that a subject with `requests` supports
    batched: bool = True
    children: str | None = None
    fail_fast: bool = False  # start no scenario after one has failed
    timeout: float | None = None  # seconds, for one call of the subject
    workers: int | None = None  # processes; 0 is this one
    progress: Progress | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        most = self.max_samples
        if most is not None and not (isinstance(most, Integral) and most > 0):
            raise UsageError(f"max_samples must be a whole number above 0, not {most!r}")
        if self.shard is not None and not (most and 0 <= self.shard[0] < self.shard[1] <= most):
            raise UsageError("shard=(i, n) needs max_samples, and 0 <= i < n <= max_samples")
        if self.shard is not None and self.fail_fast:
            raise UsageError("shards are judged once they are added up, so none can fail fast")
        require_valid_workers(self.workers, self.timeout)
        if self.settings is not None:
            object.__setattr__(self, "settings", _names_of_settings(self.settings))
        spelled = {re.sub(r"\W", "", name): name for name in ("auto", *ORDERS)}
        order = spelled.get(re.sub(r"[\W_]", "", str(self.order)).lower())
        object.__setattr__(self, "order", order or self.order)
        if order is None:
            raise UsageError(f"unknown order {self.order!r}; known: auto, {', '.join(ORDERS)}")
        if self.dtype is not None:
            resolve_dtype(self.dtype)
        object.__setattr__(self, "families", _families(self.families))
        object.__setattr__(self, "reserved_ids", _reserved_ids(self.reserved_ids))

    @property
    def orders(self) -> list[str]:
        return list(USUAL_ORDERS) if self.order == "auto" else pinned_orders(self.order)

    @property
    def budget(self) -> int | None:
        """The samples that a scenario may draw here: all of `max_samples`, or a shard's part."""
        index, count = self.shard or (0, 1)
        return self.max_samples and len(range(index, self.max_samples, count))

    @property
    def precision(self) -> torch.dtype:
        return torch.float32 if self.dtype is None else resolve_dtype(self.dtype)

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        del values["progress"], values["workers"], values["fail_fast"]  # they change no finding
        return values | {
            "shard": self.shard and list(self.shard),
            "families": list(self.families),
            "reserved_ids": list(self.reserved_ids),
            "baseline": self.baseline and Subject(self.baseline).label,
        }


def _items(given: Any) -> list[str]:
    """From a list, or from text with commas as on the command line."""
    parts = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [item.strip() for part in parts for item in str(part).split(",")]


def _families(given: Any) -> tuple[str, ...]:
    names = _items(given)
    if not names or not set(names) <= TOYS.keys():
        raise UsageError(f"families must be one or more of {', '.join(TOYS)}, not {given!r}")
    return tuple(family for family in TOYS if family in names)


def _reserved_ids(given: Any) -> tuple[int, ...]:
    ids = _items(given)
    if not all(each.isdecimal() and int(each) < MOST_RESERVED for each in ids):
        raise UsageError(f"reserved_ids must be ids from 0 to {MOST_RESERVED - 1}, not {given!r}")
    return tuple(sorted(set(map(int, ids))))


def _names_of_settings(given: Any) -> list[str]:
    """From a list of names, or from one text with commas between them."""
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise UsageError(f"settings must be a list of names, such as ['top_k'], not {given!r}")
    return given.replace(",", " ").split() if isinstance(given, str) else list(given)


def require_valid_workers(workers: Any, timeout: Any) -> None:
    if workers is not None and not (isinstance(workers, Integral) and int(workers) >= 0):
        raise UsageError(f"workers must be a whole number, 0 or more, not {workers!r}")
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    if timeout and workers == 0:
        raise UsageError("a timeout needs a worker process to end, so workers cannot be 0")


@dataclass(frozen=True)
class Scenario:
    name: str
    checks: tuple[str, ...]  # those that it can report on; an error is filed under the first
    run: Callable[["Run"], Iterable[Finding]]
    main: bool = False  # if sampled, it draws enough to find a faint bias: see power.py


@dataclass
class Run:
    scenario: Scenario
    options: RunOptions
    alpha: float
    device: torch.device
    calls: Calls = field(default_factory=Calls)
    strided: bool = False  # whether a subject that takes tensors gets its rows as views with gaps
    rng: np.random.Generator = field(init=False)
    untested: list[str] = field(default_factory=list)
    _seeds: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        shard = self.options.shard[0] + 1 if self.options.shard else 0
        name = zlib.crc32(self.scenario.name.encode())
        self.rng = np.random.default_rng([int(self.options.seed) % 2**64, name, shard])
        self._chain = self.rng.bytes(16)

    @property
    def check(self) -> str:
        """The check that an error is filed under."""
        return next(check for check in self.scenario.checks if self.wants(check))

    def uncounted(self) -> "Run":
        """For calls that say nothing of how far the subject was judged, such as a baseline's."""
        other = copy.copy(self)
        other.calls = Calls(self.calls.watch)
        return other

    def wants(self, check: str) -> bool:
        return self.options.selects(check, self.scenario.name)

    def seed(self) -> int:
        """A seed that this scenario has not used, small enough for every library.

        It is a hash and not a draw, which enumeration would take for one of the subject's.
        """
        while True:
            digest = hashlib.blake2b(self._chain, digest_size=16).digest()
            self._chain, seed = digest, int.from_bytes(digest) % (2**31 - 2) + 1
            if seed not in self._seeds:
                self._seeds.add(seed)
                return seed

    def tolerance(self, rounding: float = 0.0, slack: float = 0.0) -> float:
        """The TV allowed: what the user set, or else what `rounding` in this dtype can do.

        `slack` is the mass on the edge of a filter, where either choice is right.
        """
        given = self.options.tolerance
        return slack + (max(FLOAT32_TOLERANCE, rounding) if given is None else given)

    @property
    def resolution(self) -> float:
        return self.options.resolution or max(DEFAULT_RESOLUTION, self.options.tolerance or 0)

    def finding(self, check: str, verdict: Any, message: str, **more: Any) -> Finding:
        return Finding(
            check=check, verdict=verdict, message=message, scenario=self.scenario.name, **more
        )

    def error(self, error: SubjectError) -> Finding:
        return self.finding(self.check, "error", with_traceback(str(error), error))
