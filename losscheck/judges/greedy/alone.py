"""Judging greedy generations against the model, with no second side to compare them with."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from losscheck.judges.endings import Limits, ending_findings, violation_of
from losscheck.judges.greedy.findings import Judgement, describe_allowance, judge_side
from losscheck.judges.greedy.outputs import output_of
from losscheck.judges.greedy.ranking import Track
from losscheck.judges.greedy.scorer import GreedyScorer
from losscheck.judges.greedy.texts import assess_texts
from losscheck.judges.rounding import Precision
from losscheck.models.compat import context_length
from losscheck.models.devices import resolve_dtype
from losscheck.models.loading import ModelCopies
from losscheck.transcript import Generation


def judge_greedy(
    generations: Iterable[Generation],
    model: ModelCopies,
    *,
    dtype: str | torch.dtype | None = None,
    logit_tolerance: float | None = None,
    alpha: float = 1e-6,
    progress: Track | None = None,
) -> Judgement:
    """The findings `greedy`, and `length` or `stopping` where an output ends wrongly.

    Ids that were guessed from text never give a fail.
    """
    precision = Precision(resolve_dtype(dtype) if dtype else None, logit_tolerance)
    outputs = [output_of(i, one, model, "the subject") for i, one in enumerate(generations)]
    if not outputs:
        return Judgement([])
    side, noise = assess_texts(GreedyScorer(model, progress), outputs, precision)
    judgement = judge_side("", side, model, precision, alpha)
    limits = Limits(model.eos_token_ids, context_length(model.config))
    violations = [
        (output.index, output.generation, violation)
        for output in outputs
        if (violation := violation_of(output.generation, None, limits))
    ]
    return replace(
        judgement,
        findings=judgement.findings + ending_findings("", violations),
        notes=describe_allowance(side, noise, precision),
    )
