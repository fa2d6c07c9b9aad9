"""Rollouts with two columns of logprobs, and the usual ways in which the trainer's goes wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from losscheck.settings import Settings, process_logits
from losscheck.transcript import Generation


@dataclass(frozen=True)
class Forward:
    """One pass over a batch: logits `[B, T, V]`, and the tokens `[B, T]` that they led to."""

    logits: Tensor
    tokens: Tensor
    settings: Settings

    def logprobs(self, **changes: Any) -> Tensor:
        processed = process_logits(self.logits, replace(self.settings, **changes))
        return processed.log_softmax(-1).gather(-1, self.tokens[..., None])[..., 0]


Column = Callable[[Forward], Tensor]


def honest(forward: Forward) -> Tensor:
    return forward.logprobs()


def changed(**settings: Any) -> Column:
    """The logprobs are taken under these settings, in place of the sampler's."""
    return lambda forward: forward.logprobs(**settings)


def shifted(places: int) -> Column:
    return lambda forward: forward.logprobs().roll(places, 1)


def drifting(deviation: float) -> Column:
    """The logits' error grows from nothing to `deviation` at the last token."""

    def column(forward: Forward) -> Tensor:
        noise = torch.randn(forward.logits.shape, generator=torch.Generator().manual_seed(0))
        ramp = torch.linspace(0, deviation, forward.logits.shape[1])[:, None]
        return replace(forward, logits=forward.logits + noise * ramp).logprobs()

    return column


@torch.no_grad()
def forward_of(model: Any, lines: Sequence[Generation]) -> Forward:
    """`lines` have the same lengths and settings."""
    prompts = torch.tensor([line.prompt_token_ids for line in lines])
    tokens = torch.tensor([line.token_ids for line in lines])
    logits = model(torch.cat([prompts, tokens], 1)).logits[:, prompts.shape[1] - 1 : -1]
    return Forward(logits.float(), tokens, Settings.from_mapping(lines[0].settings))
