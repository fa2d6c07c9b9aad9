"""One run of the subject along one path through its tree of random choices."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

# More draws than this on one path is an unbounded loop, or a tree that no budget would hold.
MAX_DRAWS = 100
# A loop can also run for ever without branching, on a sliver that real runs never meet. The first
# limit allows 100 discarded draws for each that counts; the second, a walk of 1,000 for each.
MAX_CALLS, MAX_COMPARISONS = 10_000, 100_000
REPLAYS_DISAGREE = (
    "replays of the same random choices disagree: the function keeps state between calls, "
    "or draws randomness out of sight"
)


class NotEnumerable(Exception):
    """The function's randomness cannot be enumerated. The message gives the reason."""


class Abandon(BaseException):
    """Unwinds the subject after a refusal. It is not an `Exception`, so handlers let it by."""


class BranchPoint(NamedTuple):
    """A branch point: the probability of each option, and the option taken."""

    probabilities: tuple[float, ...]
    taken: int


class Path:
    """Follows `prefix`, then takes the likeliest option at each new branch point."""

    def __init__(self, prefix: Sequence[BranchPoint], max_paths: int) -> None:
        self.prefix = prefix
        self.max_paths = max_paths
        self.choices: list[BranchPoint] = []
        self.mass = 1.0
        self.draws = self.calls = self.comparisons = 0
        self.refusal: str | None = None
        self.live = True
        # Whether the subject was handed a stand-in for a float or an array.
        self.lent_proxies = False
        # The globals of a module whose call of `float` on noise ended the run.
        self.wants_float: dict[str, Any] | None = None

    def refuse(self, reason: str) -> NoReturn:
        """Abandon the run. The reason is kept, so catching the exception changes nothing."""
        if self.refusal is None:
            self.refusal = reason
        self.live = False
        raise Abandon(reason)

    def refuse_budget(self) -> NoReturn:
        self.refuse(over_budget(self.max_paths))

    def count_draw(self) -> None:
        """Note that the path depends on one more random value."""
        self.draws += 1
        if self.draws > MAX_DRAWS:
            self.refuse(
                f"one path depends on more than {MAX_DRAWS} random values: "
                "an unbounded loop, or far beyond the path budget"
            )

    def count_call(self) -> None:
        self.calls += 1
        if self.calls > MAX_CALLS:
            self.refuse(f"one path makes more than {MAX_CALLS:,} random calls: an unbounded loop")

    def count_comparison(self) -> None:
        self.comparisons += 1
        if self.comparisons > MAX_COMPARISONS:
            self.refuse(f"one path compares noise {MAX_COMPARISONS:,} times: an unbounded loop")

    def choose(self, weights: Sequence[float]) -> int:
        """Branch: an index, with probability proportional to its weight."""
        total = sum(weights)
        if not 0 < total < float("inf") or min(weights) < 0:
            self.refuse("a draw has weights that are negative, not finite or all zero")
        probabilities = tuple([weight / total for weight in weights])
        options = len(probabilities) - probabilities.count(0.0)
        likeliest = probabilities.index(max(probabilities))
        if options == 1:
            return likeliest
        depth = len(self.choices)
        if depth >= len(self.prefix):
            choice = BranchPoint(probabilities, likeliest)
        else:
            choice = self.prefix[depth]
            if choice.probabilities != probabilities:
                self.refuse(REPLAYS_DISAGREE)
        self.choices.append(choice)
        self.mass *= probabilities[choice.taken]
        if options > self.max_paths or depth >= self.max_paths:
            self.refuse_budget()
        return choice.taken

    def draw(self, weights: Sequence[float]) -> int:
        """Branch on a fresh categorical draw."""
        if sum(weight > 0 for weight in weights) > 1:
            self.count_draw()
        return self.choose(weights)

    def draw_below(self, count: int) -> int:
        """Branch on a fresh integer, uniform in `range(count)`."""
        if count > self.max_paths:
            self.refuse_budget()
        return self.draw([1.0] * count)


def over_budget(max_paths: int) -> str:
    return f"the random choices would exceed the budget of {max_paths} paths (max_paths)"
