"""Which fault fits the evidence best, and which token shows it most."""

from dataclasses import dataclass

import numpy as np

from losscheck.judges.sampled.alternatives import ALTERNATIVES
from losscheck.judges.sampled.evidence import BetEvidence, Evidence

_AS_GOOD = 2.0  # nats: a free fraction gains more than this by chance in one run of 40


@dataclass(frozen=True)
class Strongest:
    """The token that speaks most against the model."""

    line: int  # the generation's place among those added, from 0
    index: int  # the token's place in its output
    bet: str
    ratio: float  # how many times likelier that alternative makes it than the model does


def cause_of(evidence: Evidence) -> str:
    kind, leading = evidence.leading
    log_e_value, token = evidence.by_token
    if token is not None and log_e_value > leading.log_e_values.max():
        seen, expected, _ = evidence.counts[:, token]
        return (
            f"some ids are favoured or suppressed, as by a logit bias: id {token} came "
            f"{seen:,.0f} times, where {expected:,.1f} were expected"
        )
    cause = ALTERNATIVES[_best_fit(leading)].cause
    return f"in {kind}, {cause}" if kind else cause


def strongest(evidence: Evidence) -> Strongest | None:
    """A token that the settings forbid, or else the best token of the bet that fits best."""
    if example := evidence.totals.impossible.first:
        return Strongest(example.line, example.index, "outside the support", np.inf)
    leading = evidence.leading[1]
    if not leading.tokens or leading.log_e_values.max() <= 0:
        return None
    best = _best_fit(leading)
    ratio, line, index = leading.totals.peaks.table[:, best].tolist()
    return Strongest(int(line), int(index), ALTERNATIVES[best].name, ratio)


def _best_fit(evidence: BetEvidence) -> int:
    # The floor is not the same for every bet, so the best fit is sought without it.
    fits = np.where(evidence.log_e_values[:, None] > 0, evidence.bets.plain, -np.inf)
    best = int(fits.max(-1).argmax())
    # A kindred fault in every token is simpler than a mixture, and wins unless it fits worse.
    kindred = [each.family == ALTERNATIVES[best].family for each in ALTERNATIVES]
    whole = np.where(kindred, fits[:, -1], -np.inf)
    return int(whole.argmax()) if whole.max() >= fits.max() - _AS_GOOD else best
