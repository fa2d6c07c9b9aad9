"""The speculative decoding of `transformers`, as subjects. The library itself is unchanged.

    losscheck.check_decoder(assisted)
    losscheck.check_decoder(functools.partial(assisted, assistant_ensemble_weight=0.999))
    losscheck.check_verifier(verify)

Further keywords go to `generate`. An empty `eos_token_ids` means that nothing stops the output.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from losscheck.models.compat import vocabulary_size


def assisted(
    target: Any,
    draft: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    num_draft_tokens: int = 4,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    min_new_tokens: int = 0,
    eos_token_ids: Sequence[int] = (),
    **options: Any,
) -> list[int]:
    """`generate(assistant_model=draft)`, drafting `num_draft_tokens` in every round."""
    settings = _sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    settings |= _lengths(max_new_tokens, min_new_tokens, eos_token_ids)
    try:
        with _fixed_draft_length(draft, num_draft_tokens):
            return _generate(target, prompt, assistant_model=draft, **settings | options)
    except ValueError as error:
        if "MinLengthLogitsProcessor" not in str(error):
            raise
        raise NotImplementedError("this release refuses min_new_tokens with an assistant") from None


def prompt_lookup(
    target: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    num_draft_tokens: int = 3,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    min_new_tokens: int = 0,
    eos_token_ids: Sequence[int] = (),
    **options: Any,
) -> list[int]:
    """`generate(prompt_lookup_num_tokens=num_draft_tokens)`."""
    settings = _sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    settings |= _lengths(max_new_tokens, min_new_tokens, eos_token_ids)
    settings["prompt_lookup_num_tokens"] = num_draft_tokens
    if not eos_token_ids:  # older releases crash without an EOS, so name one that cannot occur
        settings["eos_token_id"] = settings["pad_token_id"] = vocabulary_size(target)
    return _generate(target, prompt, **settings | options)


def plain(
    target: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    min_new_tokens: int = 0,
    eos_token_ids: Sequence[int] = (),
    **options: Any,
) -> list[int]:
    """`generate` with no speculation: the `baseline` for options that losscheck does not know."""
    settings = _sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    settings |= _lengths(max_new_tokens, min_new_tokens, eos_token_ids)
    return _generate(target, prompt, **settings | options)


def verify(draft_tokens: Tensor, draft_logits: Tensor, target_logits: Tensor) -> Tensor:
    """The verifier inside `generate`, called on one row at a time, as it requires."""
    from transformers.generation.utils import _speculative_sampling

    rows, length = draft_tokens.shape
    older = "is_done_candidate" in inspect.signature(_speculative_sampling).parameters
    output = draft_tokens.new_full((rows, length + 1), -1)
    for row in range(rows):
        one = slice(row, row + 1)
        tokens, _ = _speculative_sampling(
            draft_tokens[one],
            draft_logits[one],
            length,
            target_logits[one],
            **({"is_done_candidate": False} if older else {}),
        )
        output[row, : tokens.shape[1]] = tokens[0]
    return output


def _generate(target: Any, prompt: Sequence[int], **options: Any) -> list[int]:
    ids = torch.tensor([list(prompt)], device=target.device)
    output = target.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output[0, len(prompt) :].tolist()


def _sampling(
    temperature: float, top_k: int, top_p: float, min_p: float, repetition_penalty: float
) -> dict[str, Any]:
    """Every setting is spelled out, since a checkpoint may bring defaults of its own."""
    greedy = temperature == 0
    return {
        "do_sample": not greedy,
        "temperature": None if greedy else float(temperature),
        "top_k": None if greedy else top_k,
        "top_p": None if greedy else float(top_p),
        "min_p": None if greedy or not min_p else float(min_p),
        "repetition_penalty": float(repetition_penalty),
    }


def _lengths(
    max_new_tokens: int, min_new_tokens: int, eos_token_ids: Sequence[int]
) -> dict[str, Any]:
    return {
        "max_new_tokens": max_new_tokens,
        "min_new_tokens": min_new_tokens if eos_token_ids and min_new_tokens else None,
        "eos_token_id": list(eos_token_ids) or None,
        "pad_token_id": eos_token_ids[0] if eos_token_ids else None,
    }


@contextmanager
def _fixed_draft_length(draft: Any, length: int) -> Iterator[None]:
    """transformers reads the draft schedule from the assistant, and 4.44 writes it back there."""
    config = draft.generation_config
    saved = dict(vars(config))
    try:
        config.num_assistant_tokens = length
        config.num_assistant_tokens_schedule = "constant"
        config.assistant_confidence_threshold = 0.0
        yield
    finally:
        vars(config).clear()
        vars(config).update(saved)
