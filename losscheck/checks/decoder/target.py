"""What a toy target gives for a case: computed in float64, with no loop and no cache."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from losscheck.checks.decoder.calling import DecoderCase
from losscheck.checks.harness.distribution import (
    Rows,
    SequenceDistribution,
    next_token_distribution,
)
from losscheck.models.toy import Toy, exact_logits
from losscheck.settings import Context, Settings, contexts_along, probabilities


def logit_error(toy: Toy, dtype: torch.dtype) -> float:
    """A bound on what rounding does to one of a toy's logits.

    The largest errors seen are 1.4e-6 in float32 and 6 epsilons in half precision, times the
    scale. tests/models/test_toy.py holds these bounds to three times what it measures.
    """
    return toy.rounding * (2e-5 if dtype == torch.float32 else 18 * torch.finfo(dtype).eps)


def token_rounding(case: DecoderCase, dtype: torch.dtype) -> float:
    """The TV that rounding causes at one token: four times the mean of a quarter epsilon.

    A low temperature and the repetition penalty stretch the logits, and their errors with them.
    """
    settings = case.settings
    stretch = max(settings.repetition_penalty, 1) / min(settings.temperature or 1, 1)
    return torch.finfo(dtype).eps * case.target.rounding * stretch


def rows_along(
    toy: Toy, settings: Sequence[Settings], outputs: Sequence[Context], error: float
) -> list[Rows]:
    """Under each of `settings`, the distribution of every token of each (prompt, output)."""
    logits, contexts = _logits_along(toy, outputs)
    return [next_token_distribution(logits, each, contexts, error) for each in settings]


def probabilities_along(toy: Toy, settings: Settings, outputs: Sequence[Context]) -> NDArray:
    """As `rows_along`, without the cost of working out what rounding could do."""
    logits, contexts = _logits_along(toy, outputs)
    return probabilities(torch.from_numpy(logits), settings, contexts).numpy()


def _logits_along(toy: Toy, outputs: Sequence[Context]) -> tuple[NDArray, list[Context]]:
    logits = np.concatenate(
        [
            exact_logits(toy, [[*prompt, *tokens[:-1]]])[0, len(prompt) - 1 :]
            for prompt, tokens in outputs
        ]
    )
    return logits, [context for output in outputs for context in contexts_along(*output)]


def prefix_logits(toy: Toy, prompts: Sequence[Sequence[int]], length: int) -> list[NDArray]:
    """For each depth below `length`, the logits `[prompts * V ** depth, V]` after every prefix."""
    size = toy.vocabulary
    whole = [
        [*p, *rest] for p in prompts for rest in itertools.product(range(size), repeat=length - 1)
    ]
    logits = exact_logits(toy, whole)[:, len(prompts[0]) - 1 :]
    return [logits[:: size ** (length - 1 - depth), depth] for depth in range(length)]


def sequence_distributions(
    logits: Sequence[NDArray], prompts: Sequence[Sequence[int]], settings: Settings, error: float
) -> list[SequenceDistribution]:
    """One for each prompt, from `prefix_logits`. A stopped output goes on with token 0."""
    size = logits[0].shape[-1]
    steps = []
    for depth, rows in enumerate(logits):
        prefixes = list(itertools.product(range(size), repeat=depth))
        distribution = next_token_distribution(
            np.ascontiguousarray(rows), settings, itertools.product(prompts, prefixes), error
        )
        stopped = [settings.ends(settings.cut(prefix)) for prefix in prefixes]
        over = np.tile(stopped, len(prompts))
        p = np.where(over[:, None], np.arange(size) == 0, distribution.p)
        parts = (
            np.split(part, len(prompts))
            for part in (p, distribution.possible, distribution.slack * ~over)
        )
        steps.append([Rows(*each) for each in zip(*parts, strict=True)])
    return [SequenceDistribution(each) for each in zip(*steps, strict=True)]


def without(settings: Settings, name: str) -> Settings:
    return dataclasses.replace(settings, **{name: getattr(Settings(), name)})


def in_order(settings: Settings, order: str) -> Settings:
    return dataclasses.replace(settings, order=order)
