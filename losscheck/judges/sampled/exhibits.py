"""The tables, details and chart that go with a `distribution` finding."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from losscheck.judges.sampled.alternatives import ALTERNATIVES
from losscheck.judges.sampled.candidates import Candidate
from losscheck.judges.sampled.causes import strongest
from losscheck.judges.sampled.config import (
    SUSPICION,
)
from losscheck.judges.sampled.evidence import Evidence
from losscheck.report import Chart, Series, Table
from losscheck.report.exhibits import against_the_target

History = Sequence[tuple[int, float]]
"""Tokens judged and nats of evidence, after each batch."""


def required_alternatives(evidence: Evidence) -> list[int]:
    return [
        j for j, each in enumerate(ALTERNATIVES) if each.required and evidence.distances[j] > 1e-9
    ]


def ruled_out(evidence: Evidence) -> Table:
    rows = [
        [
            ALTERNATIVES[j].name,
            f"{evidence.fractions[j]:.1%}" if evidence.fractions[j] <= 1 else "not ruled out",
            f"{evidence.reaches[j]:.3f}",
        ]
        for j in required_alternatives(evidence)
    ]
    columns = ["Alternative", "Largest share of tokens", "Largest total variation"]
    return Table(title="What the tokens rule out", columns=columns, rows=rows)


def leading_bets(evidence: Evidence) -> Table:
    bets = [
        (float(w), each.name) for w, each in zip(evidence.log_e_values, ALTERNATIVES, strict=True)
    ]
    bets.append((evidence.by_token[0], "single ids"))
    bets += [(each.mixed, f"any fault in {kind}") for kind, each in evidence.by_position.items()]
    rows = [
        [name, in_odds(log_e_values)]
        for log_e_values, name in sorted(bets, reverse=True)[:5]
        if log_e_values > 0
    ]
    return Table(title="The bets that won most", columns=["Bet", "Odds"], rows=rows)


def details_of(candidate: Candidate, verdict: str) -> dict[str, Any]:
    evidence = candidate.evidence
    details: dict[str, Any] = {
        "tokens": evidence.tokens,
        "distinct_prefixes": evidence.totals.distinct_bets.tokens,
        "log_e_value": evidence.log_e_value,
        "log_e_value_needed": candidate.needed,
        "order" if candidate.config.basis == "model" else "reading": candidate.name,
    }
    if verdict == "pass":
        details["bound"] = evidence.bound
        details["ruled_out"] = {
            ALTERNATIVES[j].name: float(evidence.reaches[j])
            for j in required_alternatives(evidence)
        }
    elif evidence.log_e_value > SUSPICION and (peak := strongest(evidence)):
        details["strongest"] = asdict(peak)
    if evidence.low_precision and evidence.tokens:
        details["temperature_floor"] = evidence.temperature_floor
    return details


def charts_of(candidate: Candidate, history: History) -> list[Chart]:
    if not candidate.evidence.tokens:
        return []
    return [*_by_token(candidate.evidence), _by_sample_size(candidate, history)]


def _by_token(evidence: Evidence) -> list[Chart]:
    if not evidence.counts.ndim or not (total := evidence.counts[0].sum()):
        return []
    seen, expected, _ = evidence.counts / total
    return [
        against_the_target(
            "The tokens against the target, over all positions", "id", expected, seen
        )
    ]


def _by_sample_size(candidate: Candidate, history: History) -> Chart:
    points = dict([(0, 0.0), *history, (candidate.evidence.tokens, candidate.evidence.log_e_value)])
    tokens = sorted(points)
    series = [
        Series(name="evidence", y=[points[count] / math.log(10) for count in tokens]),
        Series(name="proof", y=[candidate.needed / math.log(10)] * len(tokens), style="limit"),
    ]
    title, x = "Evidence against the stated distribution", [float(count) for count in tokens]
    return Chart(title=title, x_label="tokens", y_label="log10 of the odds", x=x, series=series)


def in_odds(nats: float) -> str:
    digits = nats / math.log(10)
    return f"{math.exp(nats):,.0f} to 1" if digits < 5 else f"10^{digits:,.1f} to 1"
