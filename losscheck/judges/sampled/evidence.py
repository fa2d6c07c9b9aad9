"""From sums to evidence: the bets' log e-values against one candidate distribution."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp

from losscheck.judges.sampled.alternatives import ALTERNATIVES
from losscheck.judges.sampled.bets import LOW_PRECISION_FACTOR, STRAY_RATE
from losscheck.judges.sampled.distributions import FLOAT32_MARGIN
from losscheck.judges.sampled.positions import KINDS
from losscheck.judges.sampled.prior import FRACTION_PRIOR, PRIOR
from losscheck.judges.totals import BetTotals, CandidateTotals, SupportTotals, TokenTotals
from losscheck.stats import betting
from losscheck.stats.betting import FRACTIONS, Floats

# The chance that a pass rules out an alternative that is true. At 1e-3 a pass would take half as
# many tokens again, and a fault twice the size already gets through far less often than that.
RISK = 0.01

# Under rounding, tokens may leave the filter this many times as often as the low-precision copy's
# do, and at `STRAY_RATE` besides.
OUTSIDE_FACTOR = 3

_REQUIRED = np.array([each.required for each in ALTERNATIVES])
_WARMER = [each.name for each in ALTERNATIVES].index("temperature x1.1")
_GREEDY = [each.name for each in ALTERNATIVES].index("greedy tokens")
_FEW_TOKENS = 40  # too few to show a trend
_MULTIPLES = np.geomspace(0.1, 1e5, 80).tolist()  # of the tokens so far
_NOISE = 2.5  # deviations: a steeper slope is no noise, as when a rare token never comes
# Of the mixture. A share of a tenth costs its own bets 2.3 nats, and the others 0.1.
_BY_TOKEN_SHARE = _BY_POSITION_SHARE = 0.1


@dataclass(frozen=True)
class BetEvidence:
    """What the bets on the alternatives show, on all the tokens or on some."""

    totals: TokenTotals
    low_precision: bool  # whether a low-precision copy measured the rounding
    copies: bool  # whether lines were copied, so that a repeated prefix is no fresh draw
    router: bool  # whether logits can jump, so that a row's own margin is no worst case

    @property
    def bets(self) -> BetTotals:
        """The sums over every independent token."""
        return self.totals.distinct_bets if self.copies else self.totals.bets

    @property
    def tokens(self) -> int:
        return self.bets.tokens

    @cached_property
    def floor(self) -> Floats:
        """For each alternative, the log e-value that is put down to rounding, at a fraction of 1.

        Beside the low-precision copy's own drift, a quarter of its noise may be bias that the
        low-precision copy lacks, and its drift is an estimate, good to two standard errors.
        """
        drift = self.totals.drift
        measured = (
            LOW_PRECISION_FACTOR * np.abs(drift.total) + drift.size / 4 + 2 * np.sqrt(drift.square)
        )
        return measured.max(0) + FLOAT32_MARGIN * self.totals.distinct_bets.distance

    @property
    def temperature_floor(self) -> float:
        """The factor on the temperature that the floor comes to, to first order."""
        spread = max(float(self.totals.distinct_bets.variance[_WARMER]), 1e-12)
        return 1 + 0.1 * float(self.floor[_WARMER]) / spread

    @cached_property
    def log_e_values(self) -> Floats:
        """For each alternative, its bets' log e-value beyond what rounding could give."""
        if not self.tokens:
            return np.zeros(len(ALTERNATIVES))
        distinct = self.totals.distinct_bets.bounded
        if self.low_precision:
            distinct = self.totals.distinct_bets.plain - self.floor[:, None] * FRACTIONS
        # A repeated prefix repeats its rounding error, so it counts only against the worst case.
        unbounded = self.copies or (self.router and self.low_precision)
        every = np.full_like(distinct, -np.inf) if unbounded else self.totals.bets.bounded
        share = 0.9 if self.low_precision else 0.1
        mixed = np.logaddexp(distinct + math.log(share), every + math.log(1 - share))
        return logsumexp(mixed, -1, FRACTION_PRIOR)

    @cached_property
    def mixed(self) -> float:
        """The log e-value of all the alternatives together."""
        return float(logsumexp(self.log_e_values, b=PRIOR))


@dataclass(frozen=True)
class Evidence(BetEvidence):
    totals: CandidateTotals
    exact: bool  # whether one impossible token is proof
    stops_hidden: bool  # whether lines lack the token that ended them

    @property
    def support(self) -> SupportTotals:
        return self.totals.distinct_support if self.copies else self.totals.support

    @cached_property
    def by_position(self) -> dict[str, BetEvidence]:
        sums = {kind: self.totals.by_position.get(kind, TokenTotals()) for kind in KINDS}
        alike = self.low_precision, self.copies, self.router
        return {kind: BetEvidence(sums[kind], *alike) for kind in KINDS}

    @property
    def leading(self) -> tuple[str | None, BetEvidence]:
        """The kind of position that shows the most, unless all the tokens show about as much."""
        kind, best = max(self.by_position.items(), key=lambda item: item[1].mixed)
        ahead = best.mixed + math.log(_BY_POSITION_SHARE / len(KINDS)) > max(self.mixed, 0)
        return (kind, best) if ahead else (None, self)

    @property
    def counts(self) -> Floats:
        """`[3, V]`: how often each id came, how often it should have, and what rounding may add."""
        return (self.totals.distinct_bets if self.low_precision else self.bets).by_token

    @cached_property
    def by_token(self) -> tuple[float, int | None]:
        """The log e-value of the bets on single ids, and the id that is furthest off."""
        if not self.counts.ndim:
            return 0.0, None
        seen, expected, slack = self.counts
        slack = slack + FLOAT32_MARGIN * expected + self.router * STRAY_RATE * self.tokens
        least = np.zeros_like(seen) if self.stops_hidden else (expected - slack).clip(min=0)
        log_e_values = betting.count_log_e_values(seen, least, expected + slack)
        return betting.joint_log_e_value(log_e_values), int(log_e_values.max(0).argmax())

    @cached_property
    def log_e_value(self) -> float:
        """Nats against the distribution of the tokens that the settings allow."""
        by_position = betting.log_mean([each.mixed for each in self.by_position.values()])
        shares = [1 - _BY_TOKEN_SHARE - _BY_POSITION_SHARE, _BY_TOKEN_SHARE, _BY_POSITION_SHARE]
        return float(logsumexp([self.mixed, self.by_token[0], by_position], b=shares))

    @cached_property
    def distances(self) -> Floats:
        """For each alternative, its mean total variation from p."""
        return self.bets.distance / max(self.tokens, 1) + np.zeros(len(ALTERNATIVES))

    @cached_property
    def fractions(self) -> Floats:
        """For each alternative, the largest share of tokens that may follow it."""
        if not self.tokens:
            return np.full(len(ALTERNATIVES), np.inf)
        return betting.largest_fraction(self.bets.plain, RISK)

    @cached_property
    def reaches(self) -> Floats:
        """For each alternative, the largest total variation that is not ruled out."""
        return np.minimum(self.fractions, 1) * self.distances

    @property
    def bound(self) -> float:
        """The total variation ruled out for every required alternative, and for any rare event."""
        unseen = -math.log(RISK) / max(self.tokens, 1)
        return min(1.0, max(float(self.reaches[_REQUIRED].max()), unseen))

    def tokens_for(self, resolution: float) -> float | None:
        """About how many tokens in all would bring `bound` to `resolution`, if they are honest.

        Each required bet's log e-value is a trend, which grows with the tokens, and noise, which
        grows with their root. The tokens to come are given one deviation of bad luck.
        """
        if self.tokens < _FEW_TOKENS:
            return None
        plain, spread = self.bets.plain[_REQUIRED], np.sqrt(self.bets.variance[_REQUIRED, None])
        noise = (plain[:, :1] / FRACTIONS[0]).clip(-_NOISE * spread, _NOISE * spread)

        def suffices(more: float) -> bool:
            ahead = more * (plain - noise * FRACTIONS) + math.sqrt(more) * spread * FRACTIONS
            fractions = np.minimum(betting.largest_fraction(plain + ahead, RISK), 1)
            return bool((fractions * self.distances[_REQUIRED]).max() <= resolution)

        place = bisect_left(_MULTIPLES, True, key=suffices)
        if place == len(_MULTIPLES):
            return None
        return max(self.tokens * (1 + _MULTIPLES[place]), -math.log(RISK) / resolution)

    @property
    def expected_variety(self) -> float:
        """How many of the tokens should have been other than the best."""
        return float(self.distances[_GREEDY]) * self.tokens

    def allowed_outside(self, support: SupportTotals) -> float:
        """How many of `support`'s tokens rounding may put outside the filter."""
        measured = self.low_precision and support is self.totals.distinct_support
        expected = OUTSIDE_FACTOR * support.measured if measured else support.worst_case
        return expected + STRAY_RATE * support.tokens

    @cached_property
    def support_log_e_value(self) -> float:
        if self.totals.illegal or (self.exact and self.totals.impossible.count):
            return math.inf
        distinct = self.totals.distinct_support
        bets = [
            (distinct.outside, self.allowed_outside(distinct)),
            (distinct.beyond, STRAY_RATE * distinct.tokens),
            (self.support.outside, self.allowed_outside(self.support)),
        ]
        bets = bets[:1] if self.router and self.low_precision else bets
        return float(betting.log_mean([betting.excess_log_e_value(*bet) for bet in bets]))

    @property
    def support_bound(self) -> float:
        """The largest rate of tokens outside the filter, beyond the low-precision copy's own."""
        distinct = self.totals.distinct_support
        support = distinct if round(distinct.measured) else self.support
        most = betting.largest_expectation(support.outside, RISK) - support.measured
        return float(np.clip(most / max(support.tokens, 1), 0, 1))
