"""Judging the greedy tokens of a mixture of experts, where no single gap proves a fault.

Rounding can swap two experts, and the logits then jump. So several honest copies choose a token
at each of the subject's positions. Each of them, like the subject, is allowed the most that any
other moved a margin there. What counts is how often the subject goes beyond that, against how
often the copies do.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from losscheck.judges import rounding
from losscheck.judges.greedy import second_look
from losscheck.judges.greedy.ranking import Array
from losscheck.judges.greedy.scorer import Assessed, GreedyScorer
from losscheck.judges.rounding import Precision
from losscheck.report import Finding

_LEVELS = np.array([1, 2, 4, 8])  # in allowances
_CONTEXT = 4  # a gap after the same few tokens, as in a loop, is not fresh evidence


def judge_by_rates(
    role: str, side: Sequence[Assessed], scorer: GreedyScorer, precision: Precision, alpha: float
) -> tuple[list[Finding], Sequence[Assessed]]:
    """The finding on the rate, and `side` with the allowances and the faults that follow."""
    filled = [assessed for assessed in side if len(assessed.gaps)]
    if not any(assessed.gaps.any() for assessed in filled):
        return [], side
    precision = replace(precision, dtype=precision.dtype or torch.bfloat16)
    gaps = np.concatenate([assessed.gaps for assessed in filled])
    for count in (1, second_look.DRAWS):  # one copy is enough to show that nothing is amiss
        least, jumps, theirs = _honest_runs(filled, scorer, precision, count)
        allowed = np.maximum(least, jumps.max(0))
        if not (gaps > allowed).any():
            return [], _allowing(side, allowed, math.inf)
    others = (np.maximum(least, np.delete(jumps, run, 0).max(0)) for run in range(count))
    sampled = np.concatenate([one.output.sampled for one in filled])
    ours, theirs = gaps / allowed, theirs * sampled / np.stack(list(others))
    contexts = np.array([hash(context) for one in filled for context in _contexts(one)])
    trusted = np.concatenate([np.arange(len(one.gaps)) < one.trusted for one in filled])

    def counts(sizes: Array, among: Array | bool = True) -> Array:
        return np.array([len(np.unique(contexts[(sizes > at) & among])) for at in _LEVELS])

    seen, honest = counts(ours), np.stack([*map(counts, theirs)]).mean(0)
    verdict = rounding.by_jumps(seen, honest, count, alpha)
    if (
        verdict == "fail"
        and rounding.by_jumps(counts(ours, trusted), honest, count, alpha) != "fail"
    ):
        verdict = "inconclusive"
    finding = Finding(
        check="greedy",
        scenario=f"{role} rate".strip(),
        verdict=verdict,
        message=f"Rounding can change an expert, so gaps are judged by their rate. Of "
        f"{sampled.sum():,} tokens, {_listed(seen)} lie beyond {_listed(_LEVELS)} allowances; for "
        f"an honest copy, {_listed(honest)} do on average.",
        details={"beyond": seen.tolist(), "honest": honest.tolist(), "largest": float(jumps.max())},
    )
    if verdict == "pass":  # a gap beyond every jump that was seen stays unexplained
        allowed = np.maximum(allowed, np.minimum(gaps, jumps.max()))
    return [finding], _allowing(side, allowed, 0.0 if verdict == "fail" else math.inf)


def _honest_runs(
    side: Sequence[Assessed], scorer: GreedyScorer, precision: Precision, count: int
) -> tuple[Array, Array, Array]:
    """The allowance where no expert changes; and by run, each position's jump and greedy gap."""
    outputs, rankings = [one.output for one in side], [one.ranking for one in side]
    drawn = second_look.draws(scorer.model, precision, outputs, rankings, count, scorer.track)
    runs = np.stack([np.concatenate(run) for run in drawn])
    precise = np.concatenate([ranking.logits for ranking in rankings])
    errors = [rounding.errors_of(run, precise, precision) for run in runs]
    steps = np.concatenate([ranking.steps(precision.assumed)[:, 1] for ranking in rankings])
    least = np.maximum(steps + rounding.usual_reach(errors), precision.logit_tolerance or 0)
    jumps = np.stack([rounding.margin_errors(each).max(1).filled(0) for each in errors])
    chosen = precise[np.arange(len(precise)), runs[..., :-1].argmax(-1)]
    return least, jumps, precise[:, 0] - chosen


def _contexts(assessed: Assessed) -> list[tuple[int, ...]]:
    output = assessed.output
    tokens = [-1] * _CONTEXT + output.prompt[-_CONTEXT:] + output.tokens
    ends = range(len(tokens) - len(output.tokens), len(tokens))
    return [tuple(tokens[end - _CONTEXT : end]) for end in ends]


def _allowing(side: Sequence[Assessed], allowed: Array, proof: float) -> list[Assessed]:
    parts = np.split(allowed, np.cumsum([len(assessed.gaps) for assessed in side])[:-1])
    return [
        replace(assessed, allowances=part, proof=proof)
        for assessed, part in zip(side, parts, strict=True)
    ]


def _listed(values: Array) -> str:
    return "/".join(f"{round(float(value), 1):g}" for value in values)
