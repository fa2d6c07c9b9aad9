"""The search over a function's tree of random choices, heaviest paths first."""

import contextlib
import heapq
import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from losscheck.errors import UsageError
from losscheck.exact import compat, hooks
from losscheck.exact.patches import Patches
from losscheck.exact.path import REPLAYS_DISAGREE, BranchPoint, NotEnumerable, Path, over_budget
from losscheck.exact.runner import FloatWanted, Raised, Runner
from losscheck.generators import preserved_generators

MAX_PATHS = 10_000
# A branch this unlikely is a rounding artefact: a coin above a cumulative sum of 0.9999998, or a
# rejection where p equals q. Sampling never meets it, and a crash there is a matter for `forced`.
_SLIVER = 1e-6
_MAX_CRASHED = 3e-6
# An exception that the untouched function should have raised this often, and never did, was caused
# by following it: chance explains that once in a million. Rarer ones are judged by their traceback.
_EXPECTED_CRASHES, _MOST_UNTOUCHED_CALLS = 14, 1000
_MIN_REPLAYS = 10
_PATHS_PER_REPLAY = 16


@dataclass(frozen=True)
class Enumeration:
    """The probability of each outcome, and the number of paths that were weighed.

    `crashed` is the mass, at most 3e-6, of rounding slivers on which the function raised. The
    distribution is conditional on avoiding them.
    """

    law: dict[Hashable, float]  # the released name of `distribution`
    paths: int
    crashed: float = 0.0

    @property
    def distribution(self) -> dict[Hashable, float]:
        return self.law


def enumerate_distribution(f: Callable[[], Hashable], *, max_paths: int = MAX_PATHS) -> Enumeration:
    """Weigh every path through the random choices of `f`, or raise `NotEnumerable`.

    `f` may seed once on entry, with a seed that differs from call to call. That seed must not come
    from a random generator inside `f`, which would be one more choice to enumerate.
    """
    if not callable(f):
        raise UsageError(f"expected a function of no arguments, got a {type(f).__name__}")
    if max_paths < 1:
        raise UsageError(f"max_paths must be at least 1, got {max_paths}")
    if hooks.current() is not None:
        raise NotEnumerable("an enumeration cannot start inside another, or inside `forced`")
    compat.require()
    with hooks.exclusive, preserved_generators():
        for last_try in (False, True):
            modules = len(sys.modules)
            try:
                return _enumerate(f, max_paths)
            except NotEnumerable:
                # An import on first use may start threads or make generators of its own.
                if last_try or len(sys.modules) == modules:
                    raise
    raise AssertionError("unreachable")


def _enumerate(f: Callable[[], Hashable], max_paths: int) -> Enumeration:
    try:
        with Patches() as patches:
            runner = Runner(f, patches, max_paths)
            while True:
                with contextlib.suppress(FloatWanted):
                    return _search(runner, max_paths)
    except Raised as raised:
        error, mass, suspect = raised.error, raised.path.mass, raised.suspect
    if isinstance(error, NotEnumerable):
        raise error
    conclusive = mass * _MOST_UNTOUCHED_CALLS >= _EXPECTED_CRASHES
    for _ in range(math.ceil(_EXPECTED_CRASHES / mass) if conclusive else _MOST_UNTOUCHED_CALLS):
        f()  # an exception here is beyond doubt its own
    if not (suspect or conclusive):
        raise error
    raise NotEnumerable(
        f"the function raised {type(error).__name__} ({error}), "
        "but only while its random values were being followed"
    ) from error


def _search(runner: Runner, max_paths: int) -> Enumeration:
    frontier = _Frontier()
    leaves: list[tuple[Path, Hashable]] = []
    crashed = 0.0
    while frontier.heap:
        try:
            path, outcome = runner.run(frontier.pop())
        except Raised as raised:
            path = raised.path
            crashed += path.mass
            sliver = any(c.probabilities[c.taken] < _SLIVER for c in path.choices)
            if raised.suspect or not sliver or crashed > _MAX_CRASHED:
                raise
        else:
            leaves.append((path, outcome))
        frontier.extend(path)
        if len(leaves) + frontier.estimate() > max_paths:
            raise NotEnumerable(over_budget(max_paths))
    _replay(runner, leaves)
    masses = defaultdict(list)
    for path, outcome in leaves:
        masses[outcome].append(path.mass)
    total = math.fsum(path.mass for path, _ in leaves)
    if abs(total + crashed - 1) > 1e-9:
        raise NotEnumerable(f"the paths' probabilities sum to {total!r}, not 1")
    distribution = {outcome: math.fsum(parts) / total for outcome, parts in masses.items()}
    return Enumeration(distribution, len(leaves), crashed)


class _Frontier:
    """The branches not yet taken."""

    def __init__(self) -> None:
        self.heap: list[tuple[float, int, list[BranchPoint], int, int]] = [(-1.0, 0, [], -1, 0)]
        self._order = itertools.count(1)
        self._mass = 1.0
        self._recent: list[float] = []

    def pop(self) -> list[BranchPoint]:
        _, _, choices, depth, option = heapq.heappop(self.heap)
        if depth < 0:
            return []
        return [*choices[:depth], BranchPoint(choices[depth].probabilities, option)]

    def extend(self, path: Path) -> None:
        mass = 1.0
        for depth, (probabilities, taken) in enumerate(path.choices):
            if depth >= len(path.prefix):
                for option, probability in enumerate(probabilities):
                    if option != taken and probability > 0:
                        entry = (
                            -mass * probability,
                            next(self._order),
                            path.choices,
                            depth,
                            option,
                        )
                        heapq.heappush(self.heap, entry)
            mass *= probabilities[taken]
        self._mass -= path.mass
        self._recent = [*self._recent[-15:], path.mass]

    def estimate(self) -> float:
        """A cautious guess at the paths to come, which are mostly lighter than the recent ones."""
        if len(self._recent) < 16 or self._mass < 1e-9:
            return len(self.heap)
        return max(len(self.heap), self._mass / max(self._recent) / 2)


def _replay(runner: Runner, leaves: list[tuple[Path, Hashable]]) -> None:
    """Run whole paths again. The search itself has replayed only their prefixes."""
    repeats = itertools.islice(itertools.cycle(leaves), _MIN_REPLAYS)
    for path, outcome in (*repeats, *leaves[_MIN_REPLAYS::_PATHS_PER_REPLAY]):
        again, repeated = runner.run(path.choices)
        if len(again.choices) != len(path.choices) or repeated != outcome:
            raise NotEnumerable(REPLAYS_DISAGREE)
