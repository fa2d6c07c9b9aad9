"""What the loop knows about each prompt, while it runs and afterwards."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple


class Round(NamedTuple):
    """One pass of the target over one row."""

    drafted: int
    accepted: int
    expected: float  # the sum, over the drafts tested, of the chance of acceptance: sum min(p, q)

    @property
    def tested(self) -> int:
        """The drafts up to and including the first that was rejected."""
        return min(self.accepted + 1, self.drafted)


@dataclass
class Output:
    """The continuation of one prompt."""

    index: int  # of the prompt in its batch
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the target's, before any setting
    rounds: list[Round] = field(default_factory=list)
    stopped: bool = False  # by an EOS or a stop sequence, not by the budget


@dataclass(frozen=True)
class Result:
    """The outputs of a batch, and how well speculation went. A rate of nothing is NaN."""

    outputs: list[Output]

    @property
    def tokens(self) -> list[list[int]]:
        return [output.tokens for output in self.outputs]

    @property
    def logprobs(self) -> list[list[float]]:
        return [output.logprobs for output in self.outputs]

    @property
    def rounds(self) -> list[Round]:
        return [one for output in self.outputs for one in output.rounds]

    @property
    def drafted(self) -> int:
        return sum(one.drafted for one in self.rounds)

    @property
    def accepted(self) -> int:
        return sum(one.accepted for one in self.rounds)

    @property
    def acceptance(self) -> float:
        """The share of the drafts tested that were accepted."""
        return _rate(self.accepted, sum(one.tested for one in self.rounds))

    @property
    def expected_acceptance(self) -> float:
        """What speculative sampling accepts in theory at the same positions: 1 - TV(p, q)."""
        rounds = self.rounds
        return _rate(sum(one.expected for one in rounds), sum(one.tested for one in rounds))

    @property
    def tokens_per_pass(self) -> float:
        """The tokens that one pass of the target adds to one row, on average."""
        return _rate(sum(map(len, self.tokens)), len(self.rounds))


def _rate(amount: float, total: int) -> float:
    return amount / total if total else math.nan
