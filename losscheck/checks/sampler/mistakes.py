"""The rows that a sampler would draw from, under each known mistake."""

import dataclasses

import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.settings import Settings, probabilities, process_logits

# Over fewer tokens, any faint bias lies close to one rounding or another.
_FEWEST_FOR_ROUNDING = 8


def known_mistakes(logits: Tensor, settings: Settings) -> dict[str, NDArray]:
    """For each cause, the distribution `[R, V]` that it gives."""
    logits, off = logits.cpu().double(), Settings().to_dict()
    rows = {
        f"{name} is ignored.": probabilities(
            logits, dataclasses.replace(settings, **{name: off[name]})
        )
        for name in settings.active()
    }
    if logits.shape[-1] >= _FEWEST_FOR_ROUNDING:
        rows |= _rounded(logits, settings, "bfloat16") | _rounded(logits, settings, "float16")
    return {cause: _normalised(each) for cause, each in rows.items()}


def _rounded(logits: Tensor, settings: Settings, name: str) -> dict[str, Tensor]:
    dtype: torch.dtype = getattr(torch, name)
    p = probabilities(logits.float(), settings)
    order = p.argsort(-1, descending=True)

    def summed(rows: Tensor) -> Tensor:
        return rows.to(dtype).cumsum(-1).double().diff(prepend=logits.new_zeros(len(rows), 1))

    return {
        f"the logits are rounded to {name}.": probabilities(logits.to(dtype).double(), settings),
        f"the softmax is taken in {name}.": process_logits(logits, settings).to(dtype).softmax(-1),
        f"the probabilities are rounded to {name}.": p.to(dtype),
        f"the cumulative sum is taken in {name}.": summed(p),
        f"the cumulative sum of the sorted row is taken in {name}.": p.double().scatter(
            -1, order, summed(p.gather(-1, order))
        ),
    }


def _normalised(rows: Tensor) -> NDArray:
    weights = rows.double().numpy().clip(min=0)
    return weights / weights.sum(-1, keepdims=True)
