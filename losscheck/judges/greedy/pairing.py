"""Making sure that two lists of generations answer the same greedy requests."""

from collections.abc import Sequence
from typing import Any

from losscheck.errors import UsageError
from losscheck.judges.greedy.outputs import (
    ROLES,
    completed,
    greedy_settings,
    has_prompt,
    spell,
)
from losscheck.models.loading import ModelCopies
from losscheck.settings import PENALTIES
from losscheck.transcript import Generation
from losscheck.transcript.stated import unapplied

Pair = tuple[Generation, Generation]

_SHAPING = ("logit_bias", *PENALTIES)
_PROMPT_FIELDS = ("prompt_token_ids", "messages", "prompt")


def pair_up(
    baseline: Sequence[Generation], candidate: Sequence[Generation], model: ModelCopies | None
) -> list[Pair]:
    """The generations line by line, each knowing what the other knows of their request."""
    if len(baseline) != len(candidate):
        raise UsageError(
            f"the baseline has {len(baseline)} generations and the candidate {len(candidate)}; "
            "they pair by line, so both must answer the same prompts"
        )
    for role, side in zip(ROLES, (baseline, candidate), strict=True):
        require_greedy(side, f"the {role}")
    pairs = []
    for index, (first, second) in enumerate(zip(baseline, candidate, strict=True)):
        first, second = _with_shaping_of(first, second), _with_shaping_of(second, first)
        if not _same_prompt(first, second, model):
            raise UsageError(
                f"the baseline and the candidate have different prompts in generation "
                f"{index + 1}; they pair by line"
            )
        if unapplied(first) or unapplied(second):
            first, second = _without_output(first), _without_output(second)
        else:
            _require_same_shaping(index, first, second)
        pairs.append((_with_prompt_of(first, second), _with_prompt_of(second, first)))
    return pairs


def require_greedy(generations: Sequence[Generation], name: str) -> None:
    for index, generation in enumerate(generations):
        if generation.failure:
            raise UsageError(f"{name} has no output for prompt {index}: {generation.failure}")
        temperature = generation.settings.get("temperature")
        if temperature and generation.settings.get("top_k") != 1:
            raise UsageError(
                f"generation {index + 1} of {name} was sampled at temperature {temperature:g}, and "
                "sampled outputs are expected to differ; diagnose compares greedy ones "
                "(temperature 0), and `losscheck audit` judges sampled ones"
            )


def first_difference(first: Sequence[Any], second: Sequence[Any]) -> int | None:
    """Where two outputs part: the shorter length if one is a prefix, None if they are equal."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return None if len(first) == len(second) else min(len(first), len(second))


def _without_output(generation: Generation) -> Generation:
    """Only the request, less its budget, so that no judge has anything to hold against it."""
    asked = generation.model_dump(include={*_PROMPT_FIELDS, "failure"})
    lengths = ("max_new_tokens", "min_new_tokens")
    settings = {name: value for name, value in generation.settings.items() if name not in lengths}
    return Generation(**asked, token_ids=[], text="", settings=settings)


def _with_shaping_of(generation: Generation, other: Generation) -> Generation:
    """A bare output, such as a plain text, takes its penalties from the other side."""
    if generation.settings:
        return generation
    shaping = {name: other.settings[name] for name in _SHAPING if name in other.settings}
    return generation.model_copy(update={"settings": shaping})


def _with_prompt_of(generation: Generation, other: Generation) -> Generation:
    lacking = [name for name in _PROMPT_FIELDS if getattr(generation, name) is None]
    return generation.model_copy(update={name: getattr(other, name) for name in lacking})


def _same_prompt(first: Generation, second: Generation, model: ModelCopies | None) -> bool:
    for name in _PROMPT_FIELDS:
        if getattr(first, name) is not None and getattr(second, name) is not None:
            return bool(getattr(first, name) == getattr(second, name))
    if not (has_prompt(first) and has_prompt(second) and model and model.tokenizer):
        return True  # nothing to compare
    ids = [completed(generation, model).prompt_token_ids or [] for generation in (first, second)]
    # One may be the other's text inside a chat template, or after a BOS.
    texts = [spell(model.tokenizer, one) for one in ids]
    return ids[0] == ids[1] or any(
        generation.prompt and generation.prompt in text
        for generation, text in zip((first, second), reversed(texts), strict=True)
    )


def _require_same_shaping(index: int, first: Generation, second: Generation) -> None:
    one, other = greedy_settings(first), greedy_settings(second)
    if not (one.reshapes_logits or other.reshapes_logits):
        return
    for name in _SHAPING:
        if getattr(one, name) != getattr(other, name):
            raise UsageError(
                f"in generation {index + 1} the baseline has {name}={getattr(one, name)} and the "
                f"candidate {getattr(other, name)}; outputs under different settings may differ"
            )
