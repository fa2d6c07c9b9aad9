"""Everything that `SampledJudge` has seen so far. The findings are made from these sums alone."""

from dataclasses import dataclass, field
from typing import Literal, Self, get_args

import numpy as np

from losscheck.judges.sums import Array, Example, Occurrences, Sums, zero

SkipReason = Literal[
    "failed",
    "refused",
    "greedy",
    "no temperature",
    "shared seed",
    "prompt",
    "empty",
    "no top logprobs",
]
"""Why a line says nothing about the distribution."""

Trust = Literal["ids", "text"]
"""Whether a line's ids are the subject's own, or were made from its text."""

ValueKind = Literal["output", "unstated", "text", "prompt"]
"""Logprobs that are judged apart: "unstated" is an output whose line states no temperature."""


@dataclass(slots=True)
class BetTotals(Sums):
    """Over tokens that the settings allow. J counts the alternatives, and V the vocabulary."""

    tokens: int = 0
    plain: Array = field(default_factory=zero)  # [J, FRACTIONS]: log e-values against p
    bounded: Array = field(default_factory=zero)  # the same, less the worst rounding
    distance: Array = field(default_factory=zero)  # [J]: total variation from p
    variance: Array = field(default_factory=zero)  # [J]: the square of r / p - 1
    by_token: Array = field(default_factory=zero)  # [3, V]: count, expectation, slack


@dataclass(slots=True)
class Drift(Sums):
    """`[copies, J]`: the mean of r / p - 1 under the low-precision copy, over distinct prefixes."""

    total: Array = field(default_factory=zero)
    size: Array = field(default_factory=zero)  # of the absolute values
    square: Array = field(default_factory=zero)


@dataclass(slots=True)
class Peaks(Sums):
    """`[3, J]`: for each alternative, the largest r / p of any token, and its line and index."""

    table: Array = field(default_factory=zero)

    def add(self, other: Self) -> None:
        if self.table.ndim and other.table.ndim:
            self.table = np.where(other.table[0] > self.table[0], other.table, self.table)
        else:
            self.table = self.table + other.table


@dataclass(slots=True)
class SupportTotals(Sums):
    tokens: int = 0
    outside: int = 0  # those that the settings filter out
    beyond: int = 0  # those of them that lie further out than rounding reaches
    worst_case: float = 0.0  # how many the worst rounding would put outside
    measured: float = 0.0  # how many the low-precision copy would


@dataclass(slots=True)
class TokenTotals(Sums):
    """The bets on some tokens. "Distinct" leaves out draws after a repeated prefix."""

    bets: BetTotals = field(default_factory=BetTotals)
    distinct_bets: BetTotals = field(default_factory=BetTotals)
    drift: Drift = field(default_factory=Drift)
    peaks: Peaks = field(default_factory=Peaks)


@dataclass(slots=True)
class CandidateTotals(TokenTotals):
    """What all the tokens say of one candidate."""

    by_position: dict[str, TokenTotals] = field(default_factory=dict)  # for each kind
    support: SupportTotals = field(default_factory=SupportTotals)
    distinct_support: SupportTotals = field(default_factory=SupportTotals)
    impossible: Occurrences = field(default_factory=Occurrences)  # on lines that do not count too
    illegal: int = 0  # those of them that a grammar forbids, which no rounding explains
    first_outside: Example | None = None
    positions: int = 0  # without a model: those with top logprobs
    listed: int = 0  # those of them whose token is in its list


@dataclass(slots=True)
class SampledTotals(Sums):
    lines: int = 0
    stated_orders: dict[str, int] = field(default_factory=dict)  # lines that state each
    candidates_differ: int = 0  # how often the choice of a candidate mattered
    candidates: dict[str, CandidateTotals] = field(default_factory=dict)


@dataclass(slots=True)
class StructureTotals(Sums):
    values: int = 0
    bare_zeros: int = 0  # logprobs of 0.0 on lines without top logprobs
    unusable: int = 0  # flaws that make the values unfit to stand in for a model
    flaws: dict[str, Occurrences] = field(default_factory=dict)  # the kinds that were seen


@dataclass(slots=True)
class ReadingTotals(Sums):
    """Reported logprobs against the model's under one convention."""

    misfits: Occurrences = field(default_factory=Occurrences)
    gross: Occurrences = field(default_factory=Occurrences)
    omissions: int = 0  # the misfits whose only flaw is a token missing from the list
    # The rest are over distinct prefixes.
    distinct_misfits: int = 0
    error: float = 0.0
    usual_error: float = 0.0
    allowed: float = 0.0
    doubtful: int = 0
    jumps: Array = field(default_factory=zero)
    copy_jumps: Array = field(default_factory=zero)


@dataclass(slots=True)
class ValueTotals(Sums):
    tokens: int = 0
    distinct: int = 0
    unexplained: int = 0  # by any convention
    zeros: int = 0  # those of them that are 0.0
    readings: dict[str, ReadingTotals] = field(default_factory=dict)


@dataclass(slots=True)
class DisplacementTotals(Sums):
    """Lines whose logprobs are wrong, and those of them that would be right somewhere else."""

    wrong: int = 0
    shifted: int = 0
    swapped: int = 0
    starts_tried: int = 0
    other_start: int = 0  # right with a BOS token more or fewer


@dataclass(slots=True)
class RankFit(Sums):
    """Reported ranks under one convention."""

    contradicted: Occurrences = field(default_factory=Occurrences)  # by their own top logprobs
    at_ties: int = 0
    misfits: Occurrences = field(default_factory=Occurrences)  # against the model
    distinct_misfits: int = 0


@dataclass(slots=True)
class RankTotals(Sums):
    listed: int = 0
    tied: int = 0
    scored: int = 0
    distinct: int = 0
    fits: dict[str, RankFit] = field(default_factory=dict)


@dataclass(slots=True)
class Duplicates(Sums):
    """The strongest case of separate draws that gave one output."""

    log_odds: float = 0.0
    example: Example | None = None

    def add(self, other: Self) -> None:
        if other.log_odds > self.log_odds:
            self.log_odds, self.example = other.log_odds, other.example


@dataclass(slots=True)
class Totals(Sums):
    sampled: dict[Trust, SampledTotals] = field(
        default_factory=lambda: {trust: SampledTotals() for trust in get_args(Trust)}
    )
    skipped: dict[SkipReason, int] = field(
        default_factory=lambda: dict.fromkeys(get_args(SkipReason), 0)
    )
    hidden_stops: int = 0
    improbable_duplicates: int = 0  # whether separate draws or copies
    duplicates: Duplicates = field(default_factory=Duplicates)
    structure: StructureTotals = field(default_factory=StructureTotals)
    values: dict[ValueKind, ValueTotals] = field(
        default_factory=lambda: {kind: ValueTotals() for kind in get_args(ValueKind)}
    )
    displaced: DisplacementTotals = field(default_factory=DisplacementTotals)
    ranks: RankTotals = field(default_factory=RankTotals)
