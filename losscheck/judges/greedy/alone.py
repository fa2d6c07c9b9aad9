"""Judging greedy generations against the model, with no second side to compare them with."""

from collections.abc import Iterable

import torch

from losscheck.judges.greedy.findings import describe_allowance, judge_side
from losscheck.judges.greedy.outputs import output_of
from losscheck.judges.greedy.scorer import GreedyScorer
from losscheck.judges.greedy.texts import assess_texts
from losscheck.judges.results import Results
from losscheck.judges.rounding import Precision
from losscheck.keywords import Progress
from losscheck.models.loading import ModelCopies
from losscheck.transcript import Generation


def judge_greedy(
    generations: Iterable[Generation],
    model: ModelCopies,
    *,
    dtype: str | torch.dtype | None = None,
    logit_tolerance: float | None = None,
    alpha: float = 1e-6,
    progress: Progress | None = None,
) -> Results:
    """The `greedy` findings. Ids that were guessed from text never give a fail."""
    precision = Precision.of(dtype, logit_tolerance)
    answered = ((index, one) for index, one in enumerate(generations) if not one.failure)
    outputs = [output_of(index, one, model, "the subject") for index, one in answered]
    if not outputs:
        return Results()
    scorer = GreedyScorer(model, progress)
    side, noise = assess_texts(scorer, outputs, precision)
    judged, _ = judge_side("", side, scorer, precision, alpha)
    judged.notes += describe_allowance(side, noise, precision)
    return judged
