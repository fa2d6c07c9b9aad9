"""A small engine that writes transcripts, and faults in the distribution that it samples from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from losscheck.judges import mechanisms
from losscheck.settings import Context, Settings, probabilities
from losscheck.transcript import Generation


@dataclass(frozen=True)
class Step:
    """One position of every line: logits `[B, V]`, and what came before them."""

    target: Tensor
    settings: Settings
    contexts: Sequence[Context] = ()
    draft: Tensor | None = None
    earlier: Tensor | None = None  # the target's logits at the position before

    def p(self, **changes: Any) -> Tensor:
        return probabilities(self.target, replace(self.settings, **changes), self.contexts)

    def of(self, logits: Tensor | None) -> Tensor:
        return self.p() if logits is None else probabilities(logits, self.settings, self.contexts)


Distribution = Callable[[Step], Tensor]
"""The weights `[B, V]` that the engine draws from."""


def honest(step: Step) -> Tensor:
    return step.p()


def changed(**settings: Any) -> Distribution:
    """The engine uses these settings in place of the stated ones."""
    return lambda step: step.p(**settings)


def sometimes(share: float, distribution: Distribution) -> Distribution:
    def mixed(step: Step) -> Tensor:
        weights = distribution(step)
        return (1 - share) * step.p() + share * weights / weights.sum(-1, keepdim=True)

    return mixed


def resamples_from_p(step: Step) -> Tensor:
    return mechanisms.resample_from_p(step.p(), step.of(step.draft))


def draft(step: Step) -> Tensor:
    return step.of(step.draft)


def earlier_row(step: Step) -> Tensor:
    return step.of(step.earlier)


def next_id(step: Step) -> Tensor:
    return step.p().roll(1, -1)


def swaps_the_best_two(step: Step) -> Tensor:
    values, tokens = step.p().topk(2)
    return step.p().scatter(-1, tokens, values.flip(-1))


def drops_the_last_kept(step: Step) -> Tensor:
    """Top-p that leaves out the token that crosses the threshold."""
    p = step.p()
    last = p.masked_fill(p == 0, 2).amin(-1, keepdim=True)
    return p * ((p > last) | (p == p.amax(-1, keepdim=True)))


@torch.no_grad()
def record(
    target: Any,
    settings: Settings,
    distribution: Distribution = honest,
    *,
    prompts: Sequence[Sequence[int]],
    length: int,
    draft: Any = None,
    seed: int = 0,
    reuses_coin: bool = False,
) -> list[Generation]:
    """One line for each of `prompts`, which are equally long. It keeps no cache: use toy models."""
    generator = torch.Generator(target.device).manual_seed(seed)
    ids, start = torch.tensor(prompts, device=target.device), len(prompts[0])
    earlier = coins = None
    for _ in range(length):
        contexts = [(row[:start], row[start:]) for row in ids.tolist()]
        logits = target(ids).logits[:, -1].float()
        proposal = None if draft is None else draft(ids).logits[:, -1].float()
        total = (
            distribution(Step(logits, settings, contexts, proposal, earlier)).double().cumsum(-1)
        )
        if coins is None or not reuses_coin:
            coins = torch.rand(len(ids), 1, generator=generator, device=ids.device).double()
        tokens = torch.searchsorted(total, coins * total[:, -1:], right=True)
        ids, earlier = torch.cat([ids, tokens], -1), logits
    stated = settings.active() | {"temperature": settings.temperature}
    return [
        Generation(
            prompt_token_ids=row[:start], token_ids=settings.cut(row[start:]), settings=stated
        )
        for row in ids.tolist()
    ]
