"""A toy's forward pass in torch, on its own parameters. It reads no value, so it never waits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from losscheck.models.toy import HEADS, LAYERS, NORM_EPSILON, WIDTH


def forward(
    weights: Mapping[str, Tensor],
    ids: Tensor,
    positions: Tensor | None,
    mask: Tensor | None,
    cache: Any,
    past: int,
) -> Tensor:
    """Logits `[B, T, V]` for ids `[B, T]` that follow the `past` slots of a transformers cache."""

    def norm(name: str, x: Tensor) -> Tensor:
        gain, bias = weights[f"transformer.{name}.weight"], weights[f"transformer.{name}.bias"]
        return functional.layer_norm(x, (WIDTH,), gain, bias, NORM_EPSILON)

    def linear(name: str, x: Tensor) -> Tensor:
        return weights[f"transformer.{name}.bias"].addmm(x, weights[f"transformer.{name}.weight"])

    (batch, length), places = ids.shape, weights["transformer.wpe.weight"]
    x = functional.embedding(ids, weights["transformer.wte.weight"])
    if positions is None:
        x += places[past : past + length]
    else:
        x += functional.embedding(positions, places)
    x, added = x.view(-1, WIDTH), _added_to_scores(mask, past, length, x)
    for layer in range(LAYERS):
        heads = linear(f"h.{layer}.attn.c_attn", norm(f"h.{layer}.ln_1", x))
        query, key, value = heads.view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind()
        if cache is not None:
            key, value = cache.update(key, value, layer)
        attended = functional.scaled_dot_product_attention(
            query, key, value, added, is_causal=added is None and length > 1
        )
        x = x + linear(f"h.{layer}.attn.c_proj", attended.transpose(1, 2).reshape(x.shape))
        wide = linear(f"h.{layer}.mlp.c_fc", norm(f"h.{layer}.ln_2", x))
        x = x + linear(f"h.{layer}.mlp.c_proj", wide.relu())
    return functional.linear(norm("ln_f", x), weights["lm_head.weight"]).view(batch, length, -1)


def _added_to_scores(mask: Tensor | None, past: int, length: int, like: Tensor) -> Tensor | None:
    """-inf where a new token must not look, and 0 elsewhere. None if attention needs no telling."""
    if mask is None and (length == 1 or not past):
        return None
    slots = torch.arange(past + length, device=like.device)
    own = slots[past:, None]
    hidden = slots > own
    if mask is not None:  # padding sees itself, since a row that sees nothing is NaN
        hidden = hidden | ((mask == 0)[:, None, None] & (slots != own))
    return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
