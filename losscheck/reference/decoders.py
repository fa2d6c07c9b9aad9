"""The loop as subjects: plain functions that name every setting, so that each one is tested."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from losscheck.reference.drafters import Drafter, LookupDrafter
from losscheck.reference.loop import STEPS, Steps, generate
from losscheck.settings import Settings


def decode(
    target: Any,
    draft: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    num_draft_tokens: int = 4,
    *,
    seed: int | None = None,
    device: Any = None,
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    min_new_tokens: int = 0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    eos_token_ids: Sequence[int] = (),
    stop_sequences: Sequence[Sequence[int]] = (),
    steps: Steps = STEPS,
) -> list[int]:
    """Speculative decoding with a draft model."""
    return _run(locals(), [prompt], steps.drafter(draft))[0]


def decode_batch(
    target: Any,
    draft: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    num_draft_tokens: int = 4,
    *,
    seed: int | None = None,
    device: Any = None,
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    min_new_tokens: int = 0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    eos_token_ids: Sequence[int] = (),
    stop_sequences: Sequence[Sequence[int]] = (),
    steps: Steps = STEPS,
) -> list[list[int]]:
    """Speculative decoding of a ragged batch, whose rows share one generator."""
    return _run(locals(), prompts, steps.drafter(draft))


def decode_lookup(
    target: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    num_draft_tokens: int = 4,
    *,
    seed: int | None = None,
    device: Any = None,
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    min_new_tokens: int = 0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    eos_token_ids: Sequence[int] = (),
    stop_sequences: Sequence[Sequence[int]] = (),
    steps: Steps = STEPS,
) -> list[int]:
    """Speculative decoding with drafts looked up in the text so far."""
    return _run(locals(), [prompt], LookupDrafter())[0]


def decode_plain(
    target: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    *,
    seed: int | None = None,
    device: Any = None,
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    min_new_tokens: int = 0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    eos_token_ids: Sequence[int] = (),
    stop_sequences: Sequence[Sequence[int]] = (),
    steps: Steps = STEPS,
) -> list[int]:
    """One token for each pass of the target."""
    return _run(locals(), [prompt], None)[0]


def _run(
    given: Mapping[str, Any], prompts: Sequence[Sequence[int]], drafter: Drafter | None
) -> list[list[int]]:
    """Generate with the arguments `given`. Without a seed, draw from torch's global generator."""
    generator = None
    if given["seed"] is not None:
        generator = torch.Generator(given["device"] or given["target"].device)
        generator.manual_seed(int(given["seed"]) % 2**64)
    return generate(
        given["target"],
        prompts,
        Settings.from_mapping(given),
        given["max_new_tokens"],
        drafter=drafter,
        num_draft_tokens=given.get("num_draft_tokens", 0),
        generator=generator,
        steps=given["steps"],
    ).tokens
