"""From a ledger's sums to evidence: how the bets stand against one candidate distribution."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import SupportsFloat

import numpy as np
from scipy.special import logsumexp

from losscheck.judges.sampled.alternatives import ALTERNATIVES
from losscheck.judges.sampled.bets import LOW_PRECISION_FACTOR
from losscheck.judges.sampled.distributions import FLOAT32_MARGIN
from losscheck.judges.sampled.ledger import Ledger
from losscheck.judges.sampled.prior import FRACTION_PRIOR, PRIOR
from losscheck.stats import betting
from losscheck.stats.betting import FRACTIONS, Floats

# The chance that a pass rules out an alternative that is true. At 1e-3 a pass would take half as
# many tokens again, and a fault twice the size already gets through far less often than that.
RISK = 0.01

# Under rounding, tokens may leave the filter this many times as often as the low-precision copy's
# do, and at this rate besides: the low-precision copy's own escapes from top_p are too rare and too
# large to average well.
OUTSIDE_FACTOR = 3
OUTSIDE_RATE = 1e-3

_REQUIRED = np.array([each.required for each in ALTERNATIVES])
_WARMER = [each.name for each in ALTERNATIVES].index("temperature x1.1")
_BY_TOKEN_SHARE = 0.1  # of the starting wealth; a share of a tenth costs 2.3 nats


@dataclass(frozen=True)
class Evidence:
    page: Ledger
    low_precision: bool  # whether a low-precision copy measured the rounding
    exact: bool  # whether one impossible token is proof
    copies: bool  # whether lines were copied, so that a repeated prefix is no fresh draw
    stops_hidden: bool  # whether lines lack the token that ended them

    @property
    def book(self) -> Ledger:
        """The sums over every independent token."""
        return self.page.page("distinct" if self.copies else "all")

    @property
    def tokens(self) -> int:
        return self.book.count("tokens")

    @cached_property
    def floor(self) -> Floats:
        """For each alternative, the winnings for a unit of stake that are put down to rounding.

        Beside the low-precision copy's own drift, a quarter of its noise may be bias that the
        low-precision copy lacks, and its drift is an estimate, good to two standard errors.
        """
        distinct = self.page.page("distinct")
        total, size, square = distinct["drift"]
        measured = LOW_PRECISION_FACTOR * np.abs(total) + size / 4 + 2 * np.sqrt(square)
        return measured.max(0) + FLOAT32_MARGIN * distinct["distance"]

    @property
    def temperature_floor(self) -> float:
        """The factor on the temperature that the floor comes to, to first order."""
        distinct = self.page.page("distinct")
        spread = max(float(distinct["variance"][_WARMER]), 1e-12)
        return 1 + 0.1 * float(self.floor[_WARMER]) / spread

    @cached_property
    def log_e_values(self) -> Floats:
        """For each alternative, its bets' wealth beyond what rounding could have won."""
        if not self.tokens:
            return np.zeros(len(ALTERNATIVES))
        distinct = self.page["distinct/bounded"]
        if self.low_precision:
            distinct = self.page["distinct/plain"] - self.floor[:, None] * FRACTIONS
        # A repeated prefix repeats its rounding error, so it counts only against the worst case.
        every = np.full_like(distinct, -np.inf) if self.copies else self.page["all/bounded"]
        share = 0.9 if self.low_precision else 0.1
        mixed = np.logaddexp(distinct + math.log(share), every + math.log(1 - share))
        return logsumexp(mixed, -1, FRACTION_PRIOR)

    @property
    def counts(self) -> Floats:
        """`[3, V]`: how often each id came, how often it should have, and what rounding may add."""
        return (self.page.page("distinct") if self.low_precision else self.book)["by token"]

    @cached_property
    def by_token(self) -> tuple[float, int | None]:
        """The wealth of the bets on single ids, and the id that is furthest off."""
        if not self.counts.ndim:
            return 0.0, None
        seen, expected, slack = self.counts
        slack = slack + FLOAT32_MARGIN * expected
        least = np.zeros_like(seen) if self.stops_hidden else (expected - slack).clip(min=0)
        log_e_values = betting.count_log_e_values(seen, least, expected + slack)
        return betting.joint_log_e_value(log_e_values), int(log_e_values.max(0).argmax())

    @cached_property
    def log_e_value(self) -> float:
        """Nats against the distribution of the tokens that the settings allow."""
        named = logsumexp(self.log_e_values, b=PRIOR) + math.log(1 - _BY_TOKEN_SHARE)
        return float(np.logaddexp(named, self.by_token[0] + math.log(_BY_TOKEN_SHARE)))

    @cached_property
    def distances(self) -> Floats:
        """For each alternative, its mean total variation from p."""
        return self.book["distance"] / max(self.tokens, 1) + np.zeros(len(ALTERNATIVES))

    @cached_property
    def fractions(self) -> Floats:
        """For each alternative, the largest share of tokens that may follow it."""
        if not self.tokens:
            return np.full(len(ALTERNATIVES), np.inf)
        return betting.largest_fraction(self.book["plain"], RISK)

    @cached_property
    def reaches(self) -> Floats:
        """For each alternative, the largest total variation that is not ruled out."""
        return np.minimum(self.fractions, 1) * self.distances

    @property
    def bound(self) -> float:
        """The total variation ruled out for every required alternative, and for any rare event."""
        unseen = -math.log(RISK) / max(self.tokens, 1)
        return min(1.0, max(float(self.reaches[_REQUIRED].max()), unseen))

    def allowed_outside(self, book: Ledger) -> float:
        """How many of `book`'s tokens rounding may put outside the filter."""
        measured = self.low_precision and book.prefix.endswith("distinct/")
        expected = OUTSIDE_FACTOR * book["twin outside"] if measured else book["allowed outside"]
        return float(expected + OUTSIDE_RATE * book["filtered"])

    @cached_property
    def support_log_e_value(self) -> float:
        if self.exact and self.page.count("impossible"):
            return math.inf
        distinct = self.page.page("distinct")
        bets: list[tuple[SupportsFloat, SupportsFloat]] = [
            (distinct["beyond"], OUTSIDE_RATE * distinct["filtered"]),
            (distinct["outside"], self.allowed_outside(distinct)),
            (self.book["outside"], self.allowed_outside(self.book)),
        ]
        log_e_values = [
            betting.excess_log_e_value(float(count), float(most)) for count, most in bets
        ]
        return float(betting.log_mean(log_e_values))

    @property
    def support_bound(self) -> float:
        """The largest rate of tokens outside the filter, beyond the low-precision copy's own."""
        book = self.page.page("distinct") if self.page.count("distinct/twin outside") else self.book
        most = betting.largest_expectation(float(book["outside"]), RISK) - book["twin outside"]
        return float(np.clip(most / max(book.count("filtered"), 1), 0, 1))
