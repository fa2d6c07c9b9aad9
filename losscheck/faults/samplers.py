"""Samplers whose faults show at a real vocabulary size, or only in a mixed batch."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from losscheck import reference


def float16_noise(logits: Tensor, generator: Generator | None = None) -> Tensor:
    """The noise underflows to 0, and 0 / 0 wins the race."""
    noise = torch.empty_like(logits).exponential_(generator=generator).half()
    return (logits.softmax(-1) / noise).argmax(-1)


def bfloat16_cumulative_sum(logits: Tensor, generator: Generator | None = None) -> Tensor:
    cdf = logits.softmax(-1).bfloat16().cumsum(-1).float()
    u = torch.rand(len(logits), 1, generator=generator, device=logits.device)
    return torch.searchsorted(cdf, u * cdf[:, -1:], right=True)[:, 0]


def bfloat16_softmax(logits: Tensor, generator: Generator | None = None) -> Tensor:
    return reference.draw(logits.bfloat16().softmax(-1).float(), generator)


def unseeded_noise_unwritten(logits: Tensor, seeds: Sequence[int | None]) -> Tensor:
    """Once any row has a seed, the others keep what the buffer held."""
    noise = torch.ones_like(logits)
    if all(seed is None for seed in seeds):
        noise.exponential_()
    for row, seed in enumerate(seeds):
        if seed is not None:
            noise[row].exponential_(generator=Generator(logits.device).manual_seed(seed))
    return (logits.softmax(-1) / noise).argmax(-1)


def noise_shared_by_rows(logits: Tensor, generator: Generator | None = None) -> Tensor:
    noise = torch.empty_like(logits[0]).exponential_(generator=generator)
    return (logits.softmax(-1) / noise).argmax(-1)


def top_p_drops_the_crossing_token(logits: Tensor, top_p: float = 1.0) -> Tensor:
    ordered, order = logits.softmax(-1).sort(descending=True)
    kept = (ordered.cumsum(-1) <= top_p) | (top_p == 1)
    kept[:, 0] = True
    return order.gather(1, reference.draw(ordered * kept)[:, None])[:, 0]


def top_k_of_another_row(logits: Tensor, top_ks: Tensor) -> Tensor:
    """The rows are sorted by their top_k, and the logits are not."""
    ks = top_ks.where(top_ks > 0, logits.shape[-1]).clamp(max=logits.shape[-1]).sort().values
    edges = logits.sort(descending=True).values.gather(-1, ks[:, None] - 1)
    return reference.draw(logits.softmax(-1) * (logits >= edges))


def greedy_row_divided_by_zero(logits: Tensor, temperatures: Tensor) -> Tensor:
    if not temperatures.any():
        return logits.argmax(-1)
    noise = torch.empty_like(logits).exponential_()
    return ((logits / temperatures[:, None]).softmax(-1) / noise).argmax(-1)


def last_row_untempered(logits: Tensor, temperature: float = 1.0) -> Tensor:
    tokens = reference.sample(logits, temperature)
    if temperature and len(logits) > 2:
        tokens[-1:] = reference.sample(logits[-1:])
    return tokens
