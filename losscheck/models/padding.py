"""Models of one family share a tokenizer, but often pad its vocabulary to different sizes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_USUAL_PADDING = 128  # what llama.cpp allows between a target and its draft


def padded_alike(size: int, other: int) -> bool:
    """Whether padding can explain the difference. Some large vocabularies have 2% of it."""
    larger = max(size, other)
    return abs(size - other) <= min(larger / 4, max(_USUAL_PADDING, larger / 32))


def fitted(logits: Tensor, size: int) -> Tensor:
    """A draft's `logits [..., V]` over the target's vocabulary."""
    missing = size - logits.shape[-1]
    return torch.nn.functional.pad(logits, (0, missing), value=-math.inf) if missing else logits


def readable(ids: Sequence[int], size: int) -> list[int]:
    """With a stand-in for each id that a draft lacks. Any draft is lossless, if less accepted."""
    return [min(token, size - 1) for token in ids]
