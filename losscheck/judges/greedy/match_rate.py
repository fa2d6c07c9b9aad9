"""The share of greedy tokens that are the model's best, beside that of an honest copy.

It counts every flip, however close, so it sees extra noise sooner than any one gap does. An honest
engine may be noisier than the copy too, so this makes a note and never a verdict.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import ndtr

from losscheck.judges.greedy.leniency import fresh_positions
from losscheck.judges.greedy.ranking import Array
from losscheck.judges.greedy.scorer import Assessed
from losscheck.judges.rounding import Precision
from losscheck.stats.counts import binomial_at_least


def note_if_low(
    role: str, side: Sequence[Assessed], precision: Precision, alpha: float
) -> list[str]:
    """The binomial tail bounds that of unequal chances with the same mean (Hoeffding, 1956)."""
    fresh = fresh_positions(side)
    if precision.assumed == torch.float32 or not fresh.any():
        return []
    scored = [each for each in side if len(each.gaps)]
    flips = np.concatenate([each.gaps > 0 for each in scored])[fresh]
    honest = np.concatenate([_flip_chances(each) for each in scored])[fresh].mean()
    if binomial_at_least(int(flips.sum()), len(flips), honest) > alpha:
        return []
    return [
        f"Match rate: {1 - flips.mean():.1%} of the {role or 'subject'}'s tokens are the best, "
        f"where {precision} would leave {1 - honest:.1%}. It rounds more than the copy does, as "
        "with quantised weights or a quantised cache."
    ]


def _flip_chances(assessed: Assessed) -> Array:
    """By normal noise. Storing each of two logits adds a variance of a squared step over 12."""
    logits = assessed.ranking.logits.astype(float)
    margins = logits[:, :1] - logits[:, 1:-1]
    steps = assessed.steps[:, 1:2].astype(float)
    spread = np.sqrt(assessed.deviations[:, None] ** 2 + steps**2 / 6)
    return 1 - np.nan_to_num(ndtr(margins / spread), nan=1).prod(1)
