"""The states of a hybrid's recurrent layers, each kept as a few random projections of it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from losscheck.models import compat, stateful
from losscheck.models.toy import Array, Toy

PARTS = ("the recurrent state", "the recurrent layer's convolution state")
_PROJECTIONS = 16  # they give the distance between two states to within a fifth


def sketch_of_cache(module: Any, cache: Any, rows: int) -> Array | None:
    """`[rows, len(PARTS), N]`; None for a model with no such layer. An empty state is all 0."""
    kinds = compat.layer_types(module)
    if "linear_attention" not in kinds or not getattr(cache, "layers", None):
        return None
    convolution, recurrent = compat.states_of(cache)[kinds.index("linear_attention")]
    if convolution is None or recurrent is None:
        return np.zeros((rows, len(PARTS), _PROJECTIONS))
    return _sketch(module, recurrent, convolution)


def sketch_after(toy: Toy, tokens: Sequence[int]) -> Array:
    """`[len(PARTS), N]`, for the state that `tokens` leave when they are read in one pass."""
    module = _unwatched(toy)
    layer = next(each for each in stateful.advance(module, tokens)[1].layers if "recurrent" in each)
    states = (torch.from_numpy(layer[name])[None] for name in ("recurrent", "convolution"))
    return _sketch(module, *states)[0]


def differ(ours: Array, theirs: Array, share: float) -> Array:
    """Along the last axis, whether they are further apart than that share of `theirs`."""
    return np.linalg.norm(ours - theirs, axis=-1) > share * np.linalg.norm(theirs, axis=-1)


def _sketch(module: Any, recurrent: Tensor, convolution: Tensor) -> Array:
    # A cache may keep more of the convolution's inputs than the next token reads.
    read = convolution[..., 1 - module.config.linear_conv_kernel_dim :]
    flat = (each.detach().float().cpu().flatten(1).numpy() for each in (recurrent, read))
    return np.stack([each @ _directions(each.shape[1]) for each in flat], 1)


@functools.lru_cache(maxsize=4)
def _directions(size: int) -> Array:
    return np.random.default_rng(size).standard_normal((size, _PROJECTIONS), np.float32)


@functools.lru_cache(maxsize=4)
def _unwatched(toy: Toy) -> Any:
    return toy.build(torch.float32, "cpu")
