"""The `distribution` and `support` findings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from losscheck.judges.sampled.alternatives import ALTERNATIVES
from losscheck.judges.sampled.ledger import Ledger
from losscheck.judges.sampled.lines import NO_TEMPERATURE, SHARED_SEED
from losscheck.judges.sampled.standing import RISK, Standing
from losscheck.judges.sampled.terms import DISTRIBUTION_SHARE, SUPPORT_SHARE, Terms
from losscheck.report import Chart, Finding, Series, Table

# Evidence short of proof still forbids a pass. Honest tokens end above 50 to 1 in at most one run
# in 50, and far more seldom in practice, since nearly every bet has lost its stake by then.
SUSPICION = math.log(50)

_AS_GOOD = 2.0  # nats: a free stake gains more than this by chance in one run of 40
_USUAL_TOKENS = 2500  # what a pass takes, for when there are too few to extrapolate from
_LEAST_LISTED = 0.5  # the share of tokens that top logprobs must cover for a pass to mean much

History = Sequence[tuple[int, float]]
"""Tokens judged and nats of evidence, after each batch."""


@dataclass(frozen=True)
class Case:
    """The candidate law that fits best, among lines of one kind."""

    terms: Terms
    ledger: Ledger
    trust: str
    law: str
    standing: Standing

    @property
    def needed(self) -> float:
        return -math.log(self.terms.alpha * DISTRIBUTION_SHARE)

    @property
    def support_needed(self) -> float:
        return -math.log(self.terms.alpha * SUPPORT_SHARE)

    @property
    def refuted(self) -> bool:
        standing = self.standing
        return standing.evidence >= self.needed or standing.support_evidence >= self.support_needed

    @property
    def doubt(self) -> float:
        return max(self.standing.evidence, 0) + min(max(self.standing.support_evidence, 0), 1e9)


def best_case(ledger: Ledger, terms: Terms, trust: str) -> Case:
    """A fail needs every candidate refuted, the true one included, so having several is free."""
    copies = terms.copied or bool(ledger.count("improbable duplicates"))
    hidden = bool(ledger.count("hidden stops"))
    cases: list[Case] = []
    for law in terms.laws if ledger.count(f"{trust}/laws differ") else terms.laws[:1]:
        standing = Standing(ledger.page(trust).page(law), terms.twin, terms.exact, copies, hidden)
        cases.append(Case(terms, ledger, trust, law, standing))
    return min(
        cases,
        key=lambda case: (
            case.refuted,
            max(case.doubt, SUSPICION),
            case.standing.bound > terms.resolution,
        ),
    )


def sampling_findings(ledger: Ledger, terms: Terms, history: History = ()) -> list[Finding]:
    """Nothing, where no line was sampled."""
    kinds = [trust for trust in ("ids", "text") if ledger.count(f"{trust}/lines")]
    if not kinds:
        if not ledger.count(NO_TEMPERATURE):
            return []
        return [Finding(check="distribution", verdict="inconclusive", message=_unstated(ledger))]
    main, *others = (best_case(ledger, terms, trust) for trust in kinds)
    findings = [_distribution(main, history), *_support(main)]
    for case in others:  # a few re-tokenised lines need not pass by themselves
        if case.doubt > SUSPICION:
            findings.append(_distribution(case, ()).model_copy(update={"scenario": "text"}))
    return findings


def _distribution(case: Case, history: History) -> Finding:
    standing = case.standing
    fields: dict[str, Any] = {"verdict": "inconclusive"}
    if standing.evidence > SUSPICION:
        fields["cause"], fields["tables"] = _cause(standing), [_leading_bets(standing)]
    if standing.evidence >= case.needed:
        fields["message"] = (
            f"{standing.tokens:,} tokens do not follow {_subject(case)}: the odds against it are "
            f"{_odds(standing.evidence)}, where {_odds(case.needed)} is proof."
        )
        if excuse := _excuse(case):
            fields["message"] += f" {excuse}"
        else:
            fields["verdict"] = "fail"
    elif obstacle := _obstacle(case):
        fields["message"] = obstacle
    else:
        fields |= {"verdict": "pass", "message": _passed(case), "tables": [_ruled_out(standing)]}
    return Finding(
        check="distribution",
        method="sample",
        details=_details(case, fields["verdict"]),
        charts=_charts(case, history),
        **fields,
    )


def _excuse(case: Case) -> str | None:
    """Why proof against the law would not be proof against the subject."""
    if case.trust == "text":
        return (
            "That is no proof of a fault, because the ids were made from text, which can split "
            "differently. Record the subject's own token ids."
        )
    if case.ledger.count("other start"):
        return (
            "That is no proof of bias: the subject read another prompt than the one recorded, "
            "with a BOS token more or fewer. Record the ids that it read."
        )
    if case.terms.basis == "own logprobs" and case.ledger.count("structure/faults"):
        return "But those logprobs are themselves faulty. Give a model to judge against."
    return None


def _obstacle(case: Case) -> str | None:
    """What stands in the way of a pass."""
    standing, terms, ledger = case.standing, case.terms, case.ledger
    if terms.basis == "own logprobs" and ledger.count("structure/faults"):
        return "The subject's logprobs are faulty, so they cannot stand in for the model. Give one."
    if standing.evidence > SUSPICION:
        wanted = standing.tokens * 1.5 * case.needed / standing.evidence
        return (
            f"{standing.tokens:,} tokens hint at a fault, at odds of {_odds(standing.evidence)}, "
            f"where {_odds(case.needed)} is proof. About {_rounded(wanted)} in all would settle it."
        )
    if standing.support_evidence >= case.support_needed:
        return "The tokens that the settings allow show no fault, but others came too: see support."
    if ledger.count(NO_TEMPERATURE):
        return _unstated(ledger)
    if terms.basis != "model":
        positions, listed = standing.page.count("positions"), standing.page.count("listed")
        if not positions or listed < _LEAST_LISTED * positions:
            return (
                f"Top logprobs give the law of only {listed:,} tokens, under half of them. Give a "
                "model, or ask for 20 top logprobs at temperature 1, with no filter or penalty."
            )
        if case.law == "processed":
            return (
                "The tokens follow the logprobs as they stand. Either those are taken after the "
                "settings, or the settings are ignored. Give a model, or sample at temperature 1."
            )
    return _too_few(case) if standing.bound > terms.resolution else None


def _too_few(case: Case) -> str:
    standing, resolution = case.standing, case.terms.resolution
    tokens = standing.tokens
    usual = _USUAL_TOKENS * (0.05 / resolution) ** 2
    wanted = max(usual, 1.5 * tokens * (standing.bound / resolution) ** 2 * (tokens > usual / 10))
    message = (
        f"No fault is shown, but {tokens:,} independent tokens do not rule out a total variation "
        f"of {resolution:g} a token. About {_rounded(wanted)} in all would settle it."
    )
    if tokens > 4 * usual:
        message += " The tokens may be that far off, yet within the rounding that is allowed."
    if shared := case.ledger.count(SHARED_SEED):
        message += f" {shared:,} lines reuse a seed and were left out: give each its own."
    if standing.copies:
        message += " Some lines are copies of others, and count once."
    return message


def _passed(case: Case) -> str:
    standing = case.standing
    names = [ALTERNATIVES[j].name for j in _required(standing) if standing.stakes[j] <= 1]
    message = (
        f"{standing.tokens:,} tokens follow {_subject(case)}. No fault in the table can be moving "
        f"them by more than {standing.bound:.3f} a token in total variation, at {1 - RISK:.0%} "
        "confidence."
    )
    if names:
        message += f" Ruled out: {', '.join(names)}."
    if case.terms.basis == "own logprobs":
        message += " That tests the sampler among the listed tokens, and not the model behind it."
    if case.terms.basis != "model" and standing.book["filtered"]:
        message += " Without a model, a filter that keeps a token too few can go unseen."
    if not case.terms.draft:
        message += " Without the draft model, faults that lean towards it can go unseen."
    return message


def _support(case: Case) -> list[Finding]:
    standing, book = case.standing, case.standing.book
    tokens, outside = book.count("filtered"), book.count("outside")
    impossible = standing.page.count("impossible")
    if not tokens and not impossible:
        return []
    message = f"{outside:,} of {tokens:,} tokens lie outside what the settings allow."
    if outside:
        counted = standing.page.page("distinct") if standing.twin else book
        message += (
            f" Rounding could put {standing.allowed_outside(counted):,.0f} near the edge there; "
            f"{impossible:,} lie far beyond it."
        )
    fields: dict[str, Any] = {"verdict": "inconclusive"}
    if standing.support_evidence >= case.support_needed:
        example = standing.page.example("beyond") or standing.page.example("outside")
        assert example
        message += f" The first is in {example}. {_excuse(case) or ''}"
        fields = {
            "verdict": "inconclusive" if _excuse(case) else "fail",
            "witness": example.witness,
            "cause": "a filter is ignored or too wide, or some tokens bypass it",
        }
    elif standing.support_evidence > SUSPICION or standing.support_bound > case.terms.resolution:
        message += f" About {_rounded(max(3 * tokens, 200))} in all would settle it."
    else:
        fields["verdict"] = "pass"
    fields["details"] = {"tokens": tokens, "outside": outside, "bound": standing.support_bound}
    return [Finding(check="support", method="sample", message=message.strip(), **fields)]


def _subject(case: Case) -> str:
    if case.terms.basis != "model":
        owner = "their own" if case.terms.basis == "own logprobs" else "the second server's"
        return f"{owner} top logprobs"
    if case.ledger.count(f"{case.trust}/laws differ"):
        best = "" if len(case.terms.laws) == 1 else ", which fits best"
        return f"the model with its settings in the order of {case.law}{best}"
    return "the model"


def _unstated(ledger: Ledger) -> str:
    return (
        f"{ledger.count(NO_TEMPERATURE):,} lines state no temperature, so the law that they should "
        'follow is unknown. Add "temperature" to their settings.'
    )


def _cause(standing: Standing) -> str:
    wealth, token = standing.by_token
    if token is not None and wealth > standing.wealth.max():
        seen, expected, _ = standing.counts[:, token]
        return (
            f"some ids are favoured or suppressed, as by a logit bias: id {token} came "
            f"{seen:,.0f} times, where {expected:,.1f} were expected"
        )
    # The floor is not the same for every bet, so the best fit is sought without it.
    fits = np.where(standing.wealth[:, None] > 0, standing.book["plain"], -np.inf)
    best = ALTERNATIVES[int(fits.max(-1).argmax())]
    # A kindred fault in every token is simpler than a mixture, and wins unless it fits worse.
    whole = np.where([each.family == best.family for each in ALTERNATIVES], fits[:, -1], -np.inf)
    return (ALTERNATIVES[whole.argmax()] if whole.max() >= fits.max() - _AS_GOOD else best).cause


def _required(standing: Standing) -> list[int]:
    return [
        j for j, each in enumerate(ALTERNATIVES) if each.required and standing.distances[j] > 1e-9
    ]


def _ruled_out(standing: Standing) -> Table:
    rows = [
        [
            ALTERNATIVES[j].name,
            f"{standing.stakes[j]:.1%}" if standing.stakes[j] <= 1 else "not ruled out",
            f"{standing.reaches[j]:.3f}",
        ]
        for j in _required(standing)
    ]
    columns = ["Alternative", "Largest share of tokens", "Largest total variation"]
    return Table(title="What the tokens rule out", columns=columns, rows=rows)


def _leading_bets(standing: Standing) -> Table:
    bets = [(float(w), each.name) for w, each in zip(standing.wealth, ALTERNATIVES, strict=True)]
    bets.append((standing.by_token[0], "single ids"))
    rows = [[name, _odds(wealth)] for wealth, name in sorted(bets, reverse=True)[:5] if wealth > 0]
    return Table(title="The bets that won most", columns=["Bet", "Odds"], rows=rows)


def _details(case: Case, verdict: str) -> dict[str, Any]:
    standing = case.standing
    details: dict[str, Any] = {
        "tokens": standing.tokens,
        "distinct_prefixes": standing.page.count("distinct/tokens"),
        "log_e_value": standing.evidence,
        "log_e_value_needed": case.needed,
        "order" if case.terms.basis == "model" else "reading": case.law,
    }
    if verdict == "pass":
        details["bound"] = standing.bound
        details["ruled_out"] = {
            ALTERNATIVES[j].name: float(standing.reaches[j]) for j in _required(standing)
        }
    if standing.twin and standing.tokens:
        details["temperature_floor"] = standing.temperature_floor
    return details


def _charts(case: Case, history: History) -> list[Chart]:
    points = dict([(0, 0.0), *history, (case.standing.tokens, case.standing.evidence)])
    if len(points) < 2:
        return []
    tokens = sorted(points)
    series = [
        Series(name="evidence", y=[points[count] / math.log(10) for count in tokens]),
        Series(name="proof", y=[case.needed / math.log(10)] * len(tokens), style="limit"),
    ]
    title, x = "Evidence against the stated law", [float(count) for count in tokens]
    return [Chart(title=title, x_label="tokens", y_label="log10 of the odds", x=x, series=series)]


def _odds(nats: float) -> str:
    digits = nats / math.log(10)
    return f"{math.exp(nats):,.0f} to 1" if digits < 5 else f"10^{digits:,.1f} to 1"


def _rounded(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"
