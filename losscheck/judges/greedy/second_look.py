"""Measuring again, with copies that each round differently.

One run of the low-precision copy is one draw of the rounding errors. Where a position is
ill-conditioned, as when rounding decides between two experts, another honest run can land far from
it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from losscheck.judges.greedy.outputs import GreedyOutput
from losscheck.judges.greedy.ranking import Array, Ranking, low_precision_logits
from losscheck.judges.rounding import Precision
from losscheck.keywords import Progress
from losscheck.models.compat import has_router
from losscheck.models.loading import ModelCopies

MOST_LOOKS = 4  # more unexplained tokens than this are not bad luck
DRAWS = 8
_DENSE_REACH = 3  # allowances; honest dense models have not been seen past 1.4


def deserves_a_look(config: Any, precision: Precision, gap: float, allowance: float) -> bool:
    if precision.assumed == torch.float32:
        return bool(precision.dtype and has_router(config) and np.isfinite(gap))
    return not has_router(config) and gap <= _DENSE_REACH * allowance  # routers go by rates


def draws(
    model: ModelCopies,
    precision: Precision,
    outputs: Sequence[GreedyOutput],
    rankings: Sequence[Ranking],
    count: int,
    track: Progress,
) -> list[list[Array]]:
    """For each of `count` honest runs, its logits for each ranking's tokens."""
    copy = model.at(precision.assumed)
    generator = torch.Generator(copy.device).manual_seed(0)

    def round_anew(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
        # Up to one step either way, which sends every later rounding down another path.
        spread = torch.rand(embedded.shape, generator=generator, device=embedded.device) - 0.5
        return (embedded * (1 + spread * precision.relative_error)).to(embedded.dtype)

    with copy.get_input_embeddings().register_forward_hook(round_anew):
        return [low_precision_logits(copy, outputs, rankings, track) for _ in range(count)]


def largest_error(
    model: ModelCopies,
    precision: Precision,
    output: GreedyOutput,
    ranking: Ranking,
    index: int,
    track: Progress,
) -> float:
    """The most that the margin of token `index` moves."""
    prefix = replace(output, tokens=output.tokens[: index + 1])
    drawn = draws(model, precision, [prefix], [ranking], DRAWS, track)
    gaps = np.array([logits[index, 0] - logits[index, -1] for (logits,) in drawn])
    return float(np.abs(gaps - ranking.gaps[index])[np.isfinite(gaps)].max(initial=0))
