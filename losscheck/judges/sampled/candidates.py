"""Choosing among the distributions that the lines may follow, as in each order of settings."""

import math
from dataclasses import dataclass

from losscheck.judges.sampled.config import (
    DISTRIBUTION_SHARE,
    SUPPORT_SHARE,
    SUSPICION,
    JudgeConfig,
)
from losscheck.judges.sampled.evidence import Evidence
from losscheck.judges.totals import CandidateTotals, Totals, Trust


@dataclass(frozen=True)
class Candidate:
    """The candidate distribution that fits best, among lines of one kind."""

    config: JudgeConfig
    totals: Totals
    trust: Trust
    distribution: str
    evidence: Evidence

    @property
    def name(self) -> str:
        """The order that the lines state, where no choice among the candidates was left."""
        sampled = self.totals.sampled[self.trust]
        stated = self.config.basis == "model" and not sampled.candidates_differ
        return (stated and " and ".join(sorted(sampled.stated_orders))) or self.distribution

    @property
    def needed(self) -> float:
        return -math.log(self.config.alpha * DISTRIBUTION_SHARE)

    @property
    def support_needed(self) -> float:
        return -math.log(self.config.alpha * SUPPORT_SHARE)

    @property
    def refuted(self) -> bool:
        evidence = self.evidence
        return (
            evidence.log_e_value >= self.needed
            or evidence.support_log_e_value >= self.support_needed
        )

    @property
    def doubt(self) -> float:
        return max(self.evidence.log_e_value, 0) + min(
            max(self.evidence.support_log_e_value, 0), 1e9
        )


def best_candidate(totals: Totals, config: JudgeConfig, trust: Trust) -> Candidate:
    """A fail needs every candidate refuted, the true one included, so having several is free."""
    copies = config.copied or bool(totals.improbable_duplicates)
    sampled, hidden = totals.sampled[trust], bool(totals.hidden_stops)
    candidates: list[Candidate] = []
    for distribution in config.distributions[: None if sampled.candidates_differ else 1]:
        sums = sampled.candidates[distribution] if sampled.candidates else CandidateTotals()
        evidence = Evidence(sums, config.low_precision, copies, config.router, config.exact, hidden)
        candidates.append(Candidate(config, totals, trust, distribution, evidence))
    return min(
        candidates,
        key=lambda candidate: (
            candidate.refuted,
            max(candidate.doubt, SUSPICION),
            candidate.evidence.bound > config.resolution,
        ),
    )
