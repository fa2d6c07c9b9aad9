"""The distribution of a drafted position under each known mistake in speculation.

Each function takes the target's rows `p` and the draft's rows `q`, both `[..., V]`.
"""

import torch
from torch import Tensor


def residual(p: Tensor, q: Tensor) -> Tensor:
    """max(p - q, 0), normalised; p itself where that is empty."""
    excess = (p - q).clamp(min=0)
    mass = excess.sum(-1, keepdim=True)
    return torch.where(mass > 0, excess / mass.clamp(min=torch.finfo(p.dtype).tiny), p)


def after_verifying(p: Tensor, q: Tensor, drawn_from: Tensor, fallback: Tensor) -> Tensor:
    """Draft from `drawn_from`, accept with min(1, p/q), and otherwise draw from `fallback`."""
    accepted = drawn_from * torch.where(p < q, p / q, (p > 0).to(p.dtype))
    return accepted + (1 - accepted.sum(-1, keepdim=True)).clamp(min=0) * fallback


def point_mass(rows: Tensor) -> Tensor:
    """All the mass on the first maximiser."""
    return torch.zeros_like(rows).scatter_(-1, rows.argmax(-1, keepdim=True), 1.0)


def resample_from_p(p: Tensor, q: Tensor) -> Tensor:
    return after_verifying(p, q, q, p)


def argmax_drafts(p: Tensor, q: Tensor) -> Tensor:
    return after_verifying(p, q, point_mass(q), residual(p, q))


def shared_noise(p: Tensor, q: Tensor) -> Tensor:
    """The residual is drawn by the same exponential race that chose the draft. For a small V.

    Given that the draft won at time t, each other token's noise is q t plus a fresh exponential.
    The distribution follows from a fixed sample of those.
    """
    fallback, rejected = residual(p, q), (q - p).clamp(min=0).sum(-1, keepdim=True)
    seeded = torch.Generator(p.device).manual_seed(0)
    noise = p.new_empty(4000, *[1] * (p.ndim - 1), p.shape[-1]).exponential_(generator=seeded)
    wait = p.new_empty(*noise.shape[:-1], 1).exponential_(generator=seeded)
    return p.minimum(q) + rejected * point_mass(fallback / (q * wait + noise)).mean(0)
