"""Inputs for a sampler: small and large vocabularies, each setting, ties and masks."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.mutation.mutants import Copy
from benchmarks.mutation.oracle.cases import Case

_OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}  # a default is not behaviour
_SETTINGS = (
    *({}, {"temperature": 0.3}, {"temperature": 1.7}, {"temperature": 1e-7}),
    *({"top_k": 1}, {"top_k": 3}, {"top_k": 10}, {"top_p": 0.3}, {"top_p": 0.93}, {"min_p": 0.15}),
    {"temperature": 1.3, "top_k": 6, "top_p": 0.8, "min_p": 0.05},
)


def cases() -> list[Case]:
    stream = torch.Generator().manual_seed(0)
    small, middle, large = (torch.randn(size, generator=stream) for size in (11, 300, 4500))
    ends = (3 * large).index_fill(0, torch.tensor([0, 255, 256, 4351, 4352, 4499]), 11.0)
    masked = small.index_fill(0, torch.tensor([0, 4, 10]), -math.inf)
    inputs: list[tuple[str, Tensor, dict[str, Any]]] = [
        *(("11 tokens", small, each) for each in _SETTINGS),
        ("masked", masked, {}),
        ("negative", small - 40, {"top_p": 0.6}),
        ("ties", small.round(), {"top_k": 2}),
        ("bfloat16", small.bfloat16(), {"temperature": 0.7}),
        ("300 tokens", 2 * middle, {"top_k": 20}),
        ("300 tokens", middle, {"top_k": 200}),
        ("4,500 tokens", ends, {}),
    ]
    found = [
        Case(f"{name} {settings}", partial(_draw, logits, settings), _sizes(len(logits)))
        for name, logits, settings in inputs
    ]
    rows = torch.randn(64, 11, generator=stream)
    return [*found, Case("greedy", partial(_greedy, torch.cat([rows, rows - 40, rows.round()])))]


def _sizes(vocabulary: int) -> tuple[int, int]:
    return min(5000, 1_000_000 // vocabulary), min(50_000, 8_000_000 // vocabulary)


def _draw(logits: Tensor, settings: dict[str, Any], copy: Copy, rows: int) -> np.ndarray:
    stream, sample = torch.Generator().manual_seed(1), copy("reference.sampling").sample
    tokens = sample(logits.expand(rows, -1), **_OFF | settings, generator=stream).numpy()
    ranks = logits.float().argsort(descending=True).argsort().numpy()[tokens % len(logits)]
    # Coarser views of a token, since no one token of a large vocabulary is drawn often.
    return np.column_stack([tokens, tokens % 2, tokens // 64, np.log2(ranks + 1).astype(int)])


def _greedy(logits: Tensor, copy: Copy, _: int) -> np.ndarray:
    return copy("reference.sampling").sample(logits, **_OFF | {"temperature": 0}).numpy()
