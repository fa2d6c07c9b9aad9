"""The `distribution` and `support` findings."""

import math
from typing import Any

from losscheck.judges.sampled.alternatives import ALTERNATIVES
from losscheck.judges.sampled.candidates import Candidate, best_candidate
from losscheck.judges.sampled.causes import cause_of
from losscheck.judges.sampled.config import (
    DUPLICATES_SHARE,
    SUSPICION,
    JudgeConfig,
)
from losscheck.judges.sampled.evidence import RISK
from losscheck.judges.sampled.exhibits import (
    History,
    charts_of,
    details_of,
    in_odds,
    leading_bets,
    required_alternatives,
    ruled_out,
)
from losscheck.judges.sampled.lines import EMPTY, NO_TEMPERATURE, SHARED_SEED, UNLISTED
from losscheck.judges.totals import Totals
from losscheck.report import Finding

_AMPLE = 25  # over the resolution squared: four times the tokens that a pass takes at most
_LEAST_LISTED = 0.5  # the share of tokens that top logprobs must cover for a pass to mean much


def sampling_findings(totals: Totals, config: JudgeConfig, history: History = ()) -> list[Finding]:
    """Nothing, where no line was sampled."""
    kinds = [trust for trust, sampled in totals.sampled.items() if sampled.lines]
    if not kinds and (totals.skipped[EMPTY] or totals.skipped[UNLISTED]):
        kinds = ["ids"]
    if not kinds:
        if not totals.skipped[NO_TEMPERATURE]:
            return []
        return [Finding(check="distribution", verdict="inconclusive", message=_unstated(totals))]
    main, *others = (best_candidate(totals, config, trust) for trust in kinds)
    findings = [_distribution(main, history), *_support(main), *_duplicates(totals, config)]
    for candidate in others:  # a few re-tokenised lines need not pass by themselves
        if candidate.doubt > SUSPICION:
            findings.append(_distribution(candidate, ()).model_copy(update={"scenario": "text"}))
    return findings


def _distribution(candidate: Candidate, history: History) -> Finding:
    evidence = candidate.evidence
    fields: dict[str, Any] = {"verdict": "inconclusive"}
    if evidence.log_e_value > SUSPICION:
        fields["cause"], fields["tables"] = cause_of(evidence), [leading_bets(evidence)]
    if evidence.log_e_value >= candidate.needed:
        fields["message"] = (
            f"{evidence.tokens:,} tokens do not follow {_subject(candidate)}: "
            f"the odds against it are {in_odds(evidence.log_e_value)}, "
            f"where {in_odds(candidate.needed)} is proof."
        )
        if caveat := _caveat(candidate):
            fields["message"] += f" {caveat}"
        else:
            fields["verdict"] = "fail"
    elif obstacle := _obstacle(candidate):
        fields["message"] = obstacle
    else:
        fields |= {
            "verdict": "pass",
            "message": _passed(candidate),
            "tables": [ruled_out(evidence)],
        }
    return Finding(
        check="distribution",
        method="sample",
        details=details_of(candidate, fields["verdict"]),
        charts=charts_of(candidate, history),
        **fields,
    )


def _caveat(candidate: Candidate) -> str | None:
    """Why proof against the distribution would not be proof against the subject."""
    if candidate.trust == "text":
        return (
            "That is no proof of a fault, because the ids were made from text, which can split "
            "differently. Record the subject's own token ids."
        )
    if candidate.totals.displaced.other_start:
        return (
            "That is no proof of bias: the subject read another prompt than the one recorded, "
            "with a BOS token more or fewer. Record the ids that it read."
        )
    if candidate.config.basis == "own logprobs" and candidate.totals.structure.unusable:
        return "But those logprobs are themselves faulty. Give a model to judge against."
    return None


def _obstacle(candidate: Candidate) -> str | None:
    """What stands in the way of a pass."""
    evidence, config, totals = candidate.evidence, candidate.config, candidate.totals
    if config.basis == "own logprobs" and totals.structure.unusable:
        return "The subject's logprobs are faulty, so they cannot stand in for the model. Give one."
    if evidence.log_e_value > SUSPICION:
        wanted = evidence.tokens * 1.5 * candidate.needed / evidence.log_e_value
        return (
            f"{evidence.tokens:,} tokens hint at a fault, at odds of "
            f"{in_odds(evidence.log_e_value)}, where {in_odds(candidate.needed)} is proof. "
            f"About {_rounded(wanted)} in all would settle it."
        )
    if evidence.support_log_e_value >= candidate.support_needed:
        return "The tokens that the settings allow show no fault, but others came too: see support."
    if totals.skipped[NO_TEMPERATURE]:
        return _unstated(totals)
    if config.basis != "model":
        positions, listed = evidence.totals.positions, evidence.totals.listed
        if not positions or listed < _LEAST_LISTED * positions:
            return (
                f"Top logprobs give the distribution of only {listed:,} tokens, "
                "under half of them. Give a model, or ask for 20 top logprobs at temperature 1, "
                "with no filter or penalty."
            )
        # With less variety, a pass would rest on the subject's word that it had no choice.
        certain = evidence.expected_variety < -math.log(RISK) / config.resolution
        if certain and config.basis == "own logprobs" and evidence.bound <= config.resolution:
            return (
                "The subject's own logprobs leave it almost no choice: they expect "
                f"{evidence.expected_variety:,.0f} of {evidence.tokens:,} tokens to be other "
                "than the best. Placeholders look the same. Give a model, or more tokens."
            )
        if candidate.distribution == "processed":
            return (
                "The tokens follow the logprobs as they stand. Either those are taken after the "
                "settings, or the settings are ignored. Give a model, or sample at temperature 1."
            )
    return _too_few(candidate) if evidence.bound > config.resolution else None


def _too_few(candidate: Candidate) -> str:
    evidence, resolution = candidate.evidence, candidate.config.resolution
    tokens = evidence.tokens
    message = (
        f"No fault is shown, but {tokens:,} independent tokens do not rule out a total variation "
        f"of {resolution:g} a token."
    )
    wanted = evidence.tokens_for(resolution)
    if tokens > _AMPLE / resolution**2:
        message += " The tokens may be that far off, yet within the rounding that is allowed."
    elif wanted:
        message += f" About {_rounded(wanted)} in all should settle it."
    else:
        message += " They are too few to tell how many would."
    if shared := candidate.totals.skipped[SHARED_SEED]:
        message += f" {shared:,} lines reuse a seed and were left out: give each its own."
    if evidence.copies:
        message += " Some lines are copies of others, and count once."
    return message


def _passed(candidate: Candidate) -> str:
    evidence = candidate.evidence
    names = [
        ALTERNATIVES[j].name for j in required_alternatives(evidence) if evidence.fractions[j] <= 1
    ]
    message = (
        f"{evidence.tokens:,} tokens follow {_subject(candidate)}. "
        f"No fault in the table can be moving them by more than {evidence.bound:.3f} a token "
        f"in total variation, at {1 - RISK:.0%} confidence."
    )
    if names:
        message += f" Ruled out: {', '.join(names)}."
    if candidate.config.basis == "own logprobs":
        message += " That tests the sampler among the listed tokens, and not the model behind it."
    if candidate.config.basis != "model" and evidence.support.tokens:
        message += " Without a model, a filter that keeps a token too few can go unseen."
    if not candidate.config.draft:
        message += " Without the draft model, faults that lean towards it can go unseen."
    return message


def _support(candidate: Candidate) -> list[Finding]:
    evidence = candidate.evidence
    tokens, outside = evidence.support.tokens, evidence.support.outside
    impossible = evidence.totals.impossible.count
    if not tokens and not impossible:
        return []
    message = f"{outside:,} of {tokens:,} tokens lie outside what the settings allow."
    if outside:
        counted = evidence.totals.distinct_support if evidence.low_precision else evidence.support
        message += (
            f" Rounding could put {evidence.allowed_outside(counted):,.0f} near the edge there; "
            f"{impossible:,} lie far beyond it."
        )
    fields: dict[str, Any] = {"verdict": "inconclusive"}
    if evidence.support_log_e_value >= candidate.support_needed:
        example = evidence.totals.impossible.first or evidence.totals.first_outside
        assert example
        message += f" The first is in {example}. {_caveat(candidate) or ''}"
        fields = {
            "verdict": "inconclusive" if _caveat(candidate) else "fail",
            "witness": example.witness,
            "cause": "a filter is ignored or too wide, or some tokens bypass it",
        }
    elif (
        evidence.support_log_e_value > SUSPICION
        or evidence.support_bound > candidate.config.resolution
    ):
        message += f" About {_rounded(max(3 * tokens, 200))} in all would settle it."
    else:
        fields["verdict"] = "pass"
    fields["details"] = {"tokens": tokens, "outside": outside, "bound": evidence.support_bound}
    return [Finding(check="support", method="sample", message=message.strip(), **fields)]


def _duplicates(totals: Totals, config: JudgeConfig) -> list[Finding]:
    odds, example = totals.duplicates.log_odds, totals.duplicates.example
    if odds <= SUSPICION or not example:
        return []
    needed = -math.log(config.alpha * DUPLICATES_SHARE)
    finding = Finding(
        check="distribution",
        scenario="repeats",
        method="sample",
        verdict="fail" if odds >= needed else "inconclusive",
        message=f"{example.text}. However the text was split into tokens, the odds against that "
        f"are {in_odds(odds)}, where {in_odds(needed)} is proof.",
        cause="requests share one random stream or a cached reply, or nothing is sampled",
        details={"log_e_value": odds, "log_e_value_needed": needed},
    )
    return [finding]


def _subject(candidate: Candidate) -> str:
    if candidate.config.basis != "model":
        owner = "their own" if candidate.config.basis == "own logprobs" else "the second server's"
        return f"{owner} top logprobs"
    sampled = candidate.totals.sampled[candidate.trust]
    if sampled.candidates_differ or sampled.stated_orders:
        best = ", which fits best" if sampled.candidates_differ else ""
        return f"the model with its settings in the order of {candidate.name}{best}"
    return "the model"


def _unstated(totals: Totals) -> str:
    return (
        f"{totals.skipped[NO_TEMPERATURE]:,} lines state no temperature, so the distribution "
        'that they should follow is unknown. Add "temperature" to their settings.'
    )


def _rounded(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"
