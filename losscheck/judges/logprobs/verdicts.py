"""The `logprobs` and `ranks` findings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from losscheck.judges.logprobs import ranking
from losscheck.judges.logprobs.structure import FAULTS, WARNINGS
from losscheck.judges.logprobs.values import CONVENTIONS, ONE_HOT
from losscheck.judges.rounding import FAULT_FACTOR, JUMP_RATE, STRAY_RATE, by_jumps
from losscheck.judges.sampled.config import LOGPROBS_SHARE, RANKS_SHARE, JudgeConfig
from losscheck.judges.sums import Example
from losscheck.judges.totals import (
    RankTotals,
    ReadingTotals,
    StructureTotals,
    Totals,
    ValueKind,
    ValueTotals,
)
from losscheck.report import Finding
from losscheck.stats.betting import excess_log_e_value

_SEVERITY = ("pass", "inconclusive", "fail")


def by_rate(strays: int, total: int, alpha: float, rate: float = STRAY_RATE) -> str:
    """The verdict on `strays` of `total` independent values lying beyond their allowance."""
    log_e_values = excess_log_e_value(strays, rate * total)
    if log_e_values >= -math.log(alpha):
        return "fail"
    return "inconclusive" if log_e_values > math.log(10) else "pass"


def logprob_findings(totals: Totals, config: JudgeConfig) -> list[Finding]:
    compared = [*_values(totals, config)]
    return [
        *_structure(totals.structure, bool(compared)),
        *compared,
        *_ranks(totals.ranks, config),
    ]


def _structure(totals: StructureTotals, compared: bool) -> list[Finding]:
    findings = [
        Finding(
            check="logprobs",
            scenario=kind,
            verdict="fail" if kind in FAULTS else "warning",
            message=f"In {example}. Places with this flaw: {flaws.count:,}.",
            cause=cause,
            witness=example.witness,
            details={"count": flaws.count},
        )
        for kind, cause in (FAULTS | WARNINGS).items()
        if (flaws := totals.flaws.get(kind)) and (example := flaws.first)
    ]
    values, zeros = totals.values, totals.bare_zeros
    if not values or any(finding.verdict == "fail" for finding in findings):
        return findings
    fields: dict[str, Any] = {
        "verdict": "pass",
        "message": f"The logprobs of {values:,} tokens are well formed.",
    }
    if not compared and zeros > max(2, values / 4):
        fields = {
            "verdict": "inconclusive",
            "message": f"{zeros:,} of {values:,} logprobs are exactly 0.0. Give a model, or ask "
            "for top logprobs, to tell certainty from a placeholder.",
        }
    return [*findings, Finding(check="logprobs", scenario="structure", **fields)]


@dataclass(frozen=True)
class _Fit:
    """How well one convention fits the values of one kind."""

    convention: str
    verdict: str
    misfits: int
    omissions: int  # the misfits whose only flaw is a token missing from the list
    mean_error: float
    example: Example | None


def _fit(values: ValueTotals, name: str, alpha: float, router: bool) -> _Fit:
    sums, distinct = values.readings[name], max(values.distinct, 1)
    verdict = by_rate(sums.distinct_misfits, distinct, alpha)
    # Five allowances on top, for the few values that can make up most of a short sum.
    usual = sums.usual_error + 5 * sums.allowed / distinct
    if sums.gross.count or 0 < usual < sums.error:
        verdict = "fail"
    elif verdict == "pass" and by_rate(sums.doubtful, distinct, alpha) != "pass":
        verdict = "inconclusive"
    if router and verdict != "pass":
        verdict = _with_a_router(sums, distinct, alpha)
    example = sums.gross.first or sums.misfits.first
    mean_error = sums.error / distinct
    counts = sums.misfits.count, sums.omissions
    return _Fit(name.partition("/")[0], verdict, *counts, mean_error, example)


def _with_a_router(sums: ReadingTotals, distinct: int, alpha: float) -> str:
    """Honest values jump where rounding changes an expert, so only their rate can fail."""
    if not sums.copy_jumps.ndim:
        failed = by_rate(sums.distinct_misfits, distinct, alpha, JUMP_RATE) == "fail"
        return "fail" if failed else "inconclusive"
    # An engine may jump twice as often as the copy, or err twice as far.
    smaller = np.concatenate([[distinct], sums.copy_jumps])
    honest = np.maximum(sums.copy_jumps, smaller[:-1] / FAULT_FACTOR)
    verdict = by_jumps(sums.jumps, honest, 1, alpha)
    unheard_of = sums.gross.count and (sums.jumps[2:] * (sums.copy_jumps[:-2] == 0)).any()
    return "inconclusive" if verdict == "pass" and unheard_of else verdict


def _values(totals: Totals, config: JudgeConfig) -> list[Finding]:
    findings = []
    for kind, values in totals.values.items():
        if not values.tokens:
            continue
        names = ["raw"] if kind == "prompt" else _names(config.conventions, config.distributions)
        alpha = config.alpha * LOGPROBS_SHARE / 4
        fits = [_fit(values, name, alpha, config.router) for name in names]
        best = min(fits, key=lambda fit: (_SEVERITY.index(fit.verdict), fit.misfits))
        findings.append(_value_finding(totals, config, kind, best, fits))
    return findings


def _names(conventions: Sequence[str], orders: Sequence[str]) -> list[str]:
    names = {
        "raw": ["raw"],
        "tempered": [f"tempered/{order}" for order in orders],
        "processed": [f"processed/{order}{end}" for end in ("", ONE_HOT) for order in orders],
    }
    return [name for convention in conventions for name in names[convention]]


def _value_finding(
    totals: Totals, config: JudgeConfig, kind: ValueKind, best: _Fit, fits: list[_Fit]
) -> Finding:
    tokens = totals.values[kind].tokens
    fitting = sorted({fit.convention for fit in fits if fit.verdict == "pass"})
    fields: dict[str, Any] = {"verdict": best.verdict}
    what = "prompt logprobs" if kind == "prompt" else "logprobs"
    if best.verdict == "pass":
        message = (
            f"The {what} of {tokens:,} tokens match the model's, with a mean error of "
            f"{best.mean_error:.2g}."
        )
        if len(fitting) < len(CONVENTIONS) and kind != "prompt":
            message += f" They are {CONVENTIONS[best.convention]}."
    else:
        message = (
            f"The {what} of {best.misfits:,} of {tokens:,} tokens are beyond rounding, and the "
            f"mean error is {best.mean_error:.2g}, if they are {CONVENTIONS[best.convention]}."
        )
        if len(config.conventions) > 1 and kind != "prompt":
            message += " No other convention fits better."
        if best.example:
            message += f" In {best.example}."
            fields["witness"] = best.example.witness
        fields["cause"] = cause = _value_cause(totals, kind, best)
        if kind == "text":
            message += (
                " The ids were made from text: the tokenisation, chat template or BOS may differ."
            )
        elif kind == "unstated" and cause is None:
            message += " These lines state no temperature, which could explain it."
        if kind == "text" or (kind == "unstated" and cause is None):
            fields["verdict"] = "inconclusive"
        elif best.verdict == "inconclusive":
            message += " A few times as many tokens would settle it."
    details: dict[str, Any] = {
        "tokens": tokens,
        "mean_error": best.mean_error,
        "conventions": fitting,
    }
    scenario = {"output": "values", "unstated": "values, no temperature"}.get(kind, kind)
    return Finding(check="logprobs", scenario=scenario, message=message, details=details, **fields)


def _value_cause(totals: Totals, kind: ValueKind, best: _Fit) -> str | None:
    unexplained, displaced = totals.values[kind].unexplained, totals.displaced
    if displaced.other_start:
        return "the subject read the prompt with a BOS token more or fewer than is recorded"
    if totals.values[kind].zeros > unexplained / 2:
        return FAULTS["placeholder"]
    if best.omissions > best.misfits / 2:
        return "the top logprobs leave out some of the best tokens"
    if kind == "prompt":
        return None
    if unexplained < best.misfits / 10:
        return "some logprobs or all are taken after the settings, where raw ones are expected"
    if displaced.shifted > displaced.wrong / 2:
        return "the logprobs are shifted by one position"
    if displaced.swapped > displaced.wrong / 2:
        return "the logprobs belong to another row of the batch"
    return None


def _ranks(totals: RankTotals, config: JudgeConfig) -> list[Finding]:
    checked = max(totals.listed, totals.scored)
    if not checked:
        return []
    results = []
    for name in map(str, ranking.CONVENTIONS):
        fit = totals.fits[name]
        rate = JUMP_RATE if config.router else STRAY_RATE
        verdict = by_rate(fit.distinct_misfits, totals.distinct, config.alpha * RANKS_SHARE, rate)
        if fit.contradicted.count or (config.exact and fit.misfits.count):
            verdict = "fail"
        example = fit.contradicted.first or fit.misfits.first
        results.append((verdict, fit.contradicted.count + fit.misfits.count, name, example))
    verdict, wrong, name, example = min(results, key=lambda s: (_SEVERITY.index(s[0]), s[1]))
    fitting = [result[2] for result in results if result[0] == "pass"]
    fields: dict[str, Any] = {
        "verdict": verdict,
        "details": {"tokens": checked, "conventions": fitting},
    }
    if verdict == "pass":
        message = (
            f"The ranks of {checked:,} tokens, {totals.tied:,} of them seen to tie, fit "
            f"{' or '.join(f'({each})' for each in fitting)}."
        )
    else:
        assert example
        message = (
            f"No one convention fits the ranks of {checked:,} tokens. The nearest ({name}) misses "
            f"{wrong:,}. In {example}."
        )
        fields["witness"] = example.witness
        if wrong == totals.fits[name].at_ties:
            fields["cause"] = "ties are counted with > on one path and with >= on another"
    return [Finding(check="ranks", message=message, **fields)]
