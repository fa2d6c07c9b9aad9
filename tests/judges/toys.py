"""Toy models with uneven distributions, and shorthand for recording and judging their samples."""

import functools

import numpy as np
import torch

from losscheck.faults import transcripts
from losscheck.judges.judge import SampledJudge
from losscheck.judges.options import Options
from losscheck.models.toy import Toy
from losscheck.models.toy_module import build_module
from losscheck.settings import Settings

VOCABULARY = 120  # more than the judge's head of 100, so that its tail cells are used
PLAIN = Settings()


@functools.cache
def model(dtype=torch.float32, noise=0.0, offset=0.0):
    """An `offset` of -100 puts the logits where GPT-2's are, and bfloat16 has steps of 0.5."""
    built = build_module(Toy(VOCABULARY, noise=noise, scale=3.0), dtype, "cpu")
    built.lm_head.weight[:, 0] += offset
    return built


def prompts(count):
    return np.random.default_rng(0).integers(VOCABULARY, size=(count, 4)).tolist()


def sampled(
    settings=PLAIN, distribution=transcripts.honest, *, lines=150, length=20, engine=None, **more
):
    more = {"prompts": prompts(lines), "draft": model(noise=0.5)} | more
    return transcripts.record(engine or model(), settings, distribution, length=length, **more)


def judge(lines, *, dtype="float32", **more):
    made = SampledJudge(**{"target": model()} | more, options=Options(dtype=dtype))
    made.add(lines)
    return made


def finding(judged, label):
    return next(each for each in judged.findings() if each.label == label)


def edited(lines, **update):
    return [line.model_copy(update=update) for line in lines]
