"""A gated delta layer (arXiv 2412.06464), with one key head."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from losscheck.probes.circuits import STATE_HEAD_SIZE

_CHUNK = 32


def gated_delta(weights: Mapping[str, Tensor], x: Tensor, epsilon: float) -> Tensor:
    """The layer's output for `[B, T, WIDTH]`. Channels that no head uses are left out."""
    length, size, dtype, wide = x.shape[1], STATE_HEAD_SIZE, x.dtype, weights["norm"].dtype

    def rounded(value: Tensor) -> Tensor:
        return value.to(dtype).to(wide)

    x = x.to(wide)
    projection = weights["in_proj_qkv"].unflatten(0, (-1, size))  # query, key, each value head
    used = projection.any(2).any(0)
    taps = weights["conv1d"].view(len(projection), size, -1)[:, used].flatten(0, 1)
    mixed = rounded(functional.linear(x, projection[:, used].flatten(0, 1)))
    mixed = functional.pad(mixed, (0, 0, taps.shape[1] - 1, 0))
    convolved = mixed[:, :length] * taps[:, 0]
    for i in range(1, taps.shape[1]):
        convolved.addcmul_(mixed[:, i : i + length], taps[:, i])
    heads = rounded(functional.silu(convolved)).unflatten(-1, (len(projection), -1)).transpose(1, 2)
    query, key = (h * (h.square().sum(-1, True) + 1e-6).rsqrt() for h in heads[:, :2].split(1, 1))
    rate = functional.linear(x, weights["in_proj_b"]).sigmoid()
    step = functional.softplus(functional.linear(x, weights["in_proj_a"]) + weights["dt_bias"])
    decay = -weights["A_log"].exp() * step
    read = _delta_rule(query / size**0.5, key, heads[:, 2:], rate.mT, decay.mT).transpose(1, 2)
    read = rounded(read)
    read = read * (read.square().sum(-1, True) / size + epsilon).rsqrt() * weights["norm"][used]
    kept = used.repeat(read.shape[2])
    gate = functional.silu(rounded(functional.linear(x, weights["in_proj_z"][kept])))
    return functional.linear(
        rounded(rounded(read).flatten(2) * gate), weights["out_proj"][:, kept]
    ).to(dtype)


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, rate: Tensor, decay: Tensor) -> Tensor:
    """`q S` for `S <- a S + k' u`, where `u = rate (v - a k S)` and `a = exp(decay)`.

    Tensors are `[B, heads, T, ...]`. Inside a chunk the updates u solve a triangular system, and
    are linear in the state that the chunk starts from.
    """
    length = query.shape[2]
    query, key, value, rate, decay = (
        functional.pad(x, (0, 0, 0, -length % _CHUNK)).unflatten(2, (-1, _CHUNK))
        for x in (query, key, value, rate[..., None], decay[..., None])
    )
    total = decay.cumsum(-2)
    between, since_start = (total - total.mT).clamp_(max=0).exp_().tril_(), total.exp()
    known = torch.cat([value, key * since_start], -1) * rate
    solved = torch.linalg.solve_triangular(
        key @ key.mT * between * rate, known, upper=False, unitriangular=True
    )
    fresh, through_state = solved.split([value.shape[-1], key.shape[-1]], -1)
    to_end = (key * between[..., -1, :, None]).mT
    starts = value.new_zeros(*value.shape[:3], key.shape[-1], value.shape[-1])
    for i in range(starts.shape[2] - 1):
        state = starts[:, :, i]
        updates = fresh[:, :, i] - through_state[:, :, i] @ state
        starts[:, :, i + 1] = since_start[:, :, i, -1:] * state + to_end[:, :, i] @ updates
    read = query * since_start @ starts + query @ key.mT * between @ (
        fresh - through_state @ starts
    )
    return read.flatten(2, 3)[:, :, :length]
