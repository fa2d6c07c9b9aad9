"""Rollouts of a toy model, with a sampler's and a trainer's logprobs."""

import functools
import json

import torch

from losscheck.faults import rollouts
from losscheck.settings import Settings
from tests.judges import toys

LINES, LENGTH = 48, 32


@functools.cache
def sampled(**settings):
    return toys.sampled(Settings(**settings), lines=LINES, length=LENGTH, draft=None)


def columns(trainer=rollouts.honest, sampler=rollouts.honest, weights=None, **settings):
    """The keywords of `check_rollouts`. The sampler runs in float32, the trainer in bfloat16."""
    lines = sampled(**settings)
    own = rollouts.forward_of(toys.model(), lines)
    return {
        "rollout_logprobs": sampler(own),
        "trainer_logprobs": trainer(
            rollouts.forward_of(weights or toys.model(torch.bfloat16), lines)
        ),
        "token_ids": own.tokens,
        "prompt_token_ids": [line.prompt_token_ids for line in lines],
        "settings": {"temperature": 1.0} | settings,
    }


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def labelled(report, label="logprobs[trainer]"):
    return next(each for each in report.findings if each.label == label)
