"""Measuring one position again, before a lone token is held against a subject.

One run of the low-precision copy is one draw of the rounding errors. Where a position is
ill-conditioned, as when rounding decides between two experts, another honest run can land far from
it.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from losscheck.judges.greedy.outputs import GreedyOutput
from losscheck.judges.greedy.ranking import Ranking, Track, low_precision_logits

MOST_LOOKS = 4  # more unexplained tokens than this are not bad luck
_DRAWS = 8
_DENSE_REACH = 3  # allowances; honest dense models have not been seen past 1.4
_EXPERT_FIELDS = ("num_experts", "num_local_experts", "n_routed_experts")


def deserves_a_look(config: Any, gap: float, allowance: float) -> bool:
    text = getattr(config, "text_config", None) or config
    routes = any(getattr(text, name, None) for name in _EXPERT_FIELDS)
    return bool(np.isfinite(gap) and (routes or gap <= _DENSE_REACH * allowance))


def largest_error(
    low_precision: Any, output: GreedyOutput, ranking: Ranking, index: int, track: Track
) -> float:
    """The most that the margin of token `index` moves, over copies that each round differently."""
    generator = torch.Generator(low_precision.device).manual_seed(0)

    def round_anew(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
        # Up to one step either way, which sends every later rounding down another path.
        spread = torch.rand(embedded.shape, generator=generator, device=embedded.device) - 0.5
        return (embedded * (1 + spread * torch.finfo(embedded.dtype).eps)).to(embedded.dtype)

    prefix = replace(output, tokens=output.tokens[: index + 1])
    with low_precision.get_input_embeddings().register_forward_hook(round_anew):
        draws = low_precision_logits(low_precision, [prefix] * _DRAWS, [ranking] * _DRAWS, track)
    gaps = np.array([draw[index, 0] - draw[index, -1] for draw in draws])
    return float(np.abs(gaps - ranking.gaps[index])[np.isfinite(gaps)].max(initial=0))
