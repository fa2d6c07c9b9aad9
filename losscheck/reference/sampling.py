"""Drawing tokens, by inverse CDF unless a GPU is quicker another way.

A row with no mass, or with a NaN, gives -1. Nothing here waits for the device.
"""

import math

import torch
from torch import Generator, Tensor

from losscheck.settings import Settings, process_logits

NO_TOKEN = -1
_BLOCK = 256  # about the square root of a real vocabulary, which keeps both CDFs short

# A GPU takes some microseconds to launch a kernel, in which it could pass over a few million
# numbers. Up to about there the fewest kernels are fastest, and beyond it the fewest passes.
_FEW_NUMBERS = 2**23


def sample(
    logits: Tensor,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    generator: Generator | None = None,
) -> Tensor:
    """One token for each row of `logits [B,V]`."""
    settings = Settings(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    processed = process_logits(logits, settings)
    return best(processed) if settings.greedy else draw(processed.softmax(-1), generator)


def best(scores: Tensor) -> Tensor:
    """The first maximiser of each row of `scores [...,V]`."""
    highest, tokens = scores.max(-1)
    return tokens.where(highest > -math.inf, NO_TOKEN)


def draw(weights: Tensor, generator: Generator | None = None) -> Tensor:
    """One token from each row of `weights [...,V]`, which need not sum to 1."""
    vocabulary = weights.shape[-1]
    if vocabulary <= 16 * _BLOCK:
        return draw_many(weights, 1, generator).squeeze(-1)
    if not (weights.is_cpu or weights.is_mps) and weights.numel() <= _FEW_NUMBERS:
        return race(weights, generator)
    # Sums are far cheaper than a CDF, so draw a block of tokens, and then a token within it.
    whole = vocabulary - vocabulary % _BLOCK
    wide = torch.promote_types(weights.dtype, torch.float32)
    blocks = weights[..., :whole].unflatten(-1, (-1, _BLOCK)).sum(-1, dtype=wide)
    rest = weights[..., whole:].sum(-1, keepdim=True, dtype=wide)
    block = draw_many(torch.cat([blocks, rest], -1), 1, generator)
    ids = block * _BLOCK + torch.arange(_BLOCK, device=weights.device)
    real = ids.clamp(0, vocabulary - 1)
    within = draw_many(weights.gather(-1, real).where(ids == real, 0), 1, generator)
    return (block * _BLOCK + within).where(block != NO_TOKEN, NO_TOKEN).squeeze(-1)


def race(weights: Tensor, generator: Generator | None = None) -> Tensor:
    """As `draw`, in few kernels: each token waits an exponential time, at its weight as a rate."""
    # float32 noise is never far below 1e-7, so a lighter token would never win.
    noise = torch.empty_like(weights, dtype=torch.float64).exponential_(generator=generator)
    fastest, tokens = (weights / noise).max(-1)
    return tokens.where(fastest > 0, NO_TOKEN)


def draw_many(probs: Tensor, draws: int, generator: Generator | None = None) -> Tensor:
    """Independent tokens `[R,draws]` from the rows of `probs [R,V]`, in O(R (V + draws)) memory."""
    # Near 1, float32 moves in steps of 6e-8: more than most tokens of a real vocabulary weigh.
    precise = torch.float32 if probs.is_mps else torch.float64
    cdf = probs.cumsum(-1, dtype=precise)
    u = torch.rand((*cdf.shape[:-1], draws), generator=generator, dtype=precise, device=cdf.device)
    # The first token whose CDF exceeds u * total. That token has mass even if u is 0, and it
    # exists, since u < 1 keeps the rounded product below any finite total above 0.
    tokens = torch.searchsorted(cdf, u * cdf[..., -1:], right=True)
    return tokens.masked_fill(tokens == cdf.shape[-1], NO_TOKEN)
