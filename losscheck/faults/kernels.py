"""Subjects that cannot be enumerated, with a bias of a chosen size. A bias of 0 is correct.

Like a GPU kernel, each takes integer seeds from torch and makes its own uniforms of them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor

from losscheck.reference.verifiers import assemble, chance, leading, residual, row_at

_COMMON = 0.1  # a bias among rarer tokens than this would show in far fewer samples


def tilted_verifier(bias: float) -> Callable[..., Tensor]:
    """The first token of its output is off by a total variation of `bias`."""

    def verify(
        draft_tokens: Tensor,
        draft_probs: Tensor,
        target_probs: Tensor,
        generator: Generator,
        device: torch.device,
    ) -> Tensor:
        x, p, q = draft_tokens, target_probs, torch.nn.functional.pad(draft_probs, (0, 0, 0, 1))
        p = torch.cat([_tilted(p[:, :1], bias), p[:, 1:]], 1) if bias else p
        n = leading(_uniforms(x.shape, generator) * chance(q, x) < chance(p, x))
        return assemble(x, n, _draw(residual(row_at(p, n), row_at(q, n)), generator))

    return verify


def tilted_sampler(bias: float) -> Callable[..., Tensor]:
    """Its token is off by a total variation of `bias`."""

    def sample(logits: Tensor, generator: Generator, device: torch.device) -> Tensor:
        p = logits.softmax(-1)
        return _draw(_tilted(p, bias) if bias else p, generator)

    return sample


def _tilted(p: Tensor, bias: float) -> Tensor:
    """Moves `bias` from the even ids to the odd ones. Spread so evenly, it is hardest to see."""
    odd = torch.arange(p.shape[-1], device=p.device) % 2 == 1
    mass = p[..., 1::2].sum(-1, keepdim=True)
    factor = torch.where(odd, 1 + bias / mass, 1 - bias / (1 - mass))
    return p * factor.where((mass > _COMMON) & (mass < 1 - _COMMON), 1)


def _uniforms(shape: Sequence[int], generator: Generator) -> Tensor:
    seeds = torch.randint(2**53, tuple(shape), generator=generator, device=generator.device)
    return seeds.double() / 2**53


def _draw(weights: Tensor, generator: Generator) -> Tensor:
    cdf = weights.cumsum(-1, dtype=torch.float64)
    points = _uniforms((len(cdf), 1), generator) * cdf[:, -1:]
    tokens = torch.searchsorted(cdf, points, right=True)[:, 0]
    return tokens.where(tokens < cdf.shape[-1], -1)  # a NaN row
