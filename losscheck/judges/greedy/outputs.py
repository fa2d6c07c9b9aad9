"""A generation in the form that a model can judge: ids, settings, and how far they are trusted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from losscheck.errors import UsageError
from losscheck.judges.endings import budget_of
from losscheck.models.loading import ModelCopies, require_fit
from losscheck.settings import Settings
from losscheck.subjects.token_ids import with_ids
from losscheck.transcript import Generation

ROLES = ("baseline", "candidate")

CONTEXT_TOKENS = 4  # enough for a tokenizer to see that a token does not open the text


@dataclass(frozen=True)
class GreedyOutput:
    index: int  # of its prompt
    generation: Generation
    prompt: list[int]
    tokens: list[int]
    own_prompt: bool = True  # False if the ids come from text, so a template may be missing
    own_tokens: bool = True  # False if the ids come from text, which other ids also spell
    model_eos: tuple[int, ...] = ()

    @cached_property
    def sampled(self) -> NDArray[np.bool_]:
        """Whether each token was the model's choice. The others are only context."""
        return np.array([*map(self.generation.is_sampled, range(len(self.tokens)))], dtype=bool)

    @cached_property
    def settings(self) -> Settings:
        """`min_new_tokens` masks the model's own EOS too, unless the output shows it ignored."""
        settings = greedy_settings(self.generation)
        if not settings.min_new_tokens or settings.eos_token_ids:
            return settings
        stopped_by = (
            self.tokens if len(self.tokens) == budget_of(self.generation) else self.tokens[:-1]
        )
        in_force = set(self.model_eos).isdisjoint(stopped_by[: settings.min_new_tokens])
        return replace(settings, eos_token_ids=self.model_eos) if in_force else settings


def greedy_settings(generation: Generation) -> Settings:
    return Settings.from_mapping(generation.settings | {"temperature": 0})


def has_prompt(generation: Generation) -> bool:
    given = (generation.prompt_token_ids, generation.prompt, generation.messages)
    return any(form is not None for form in given)


def completed(generation: Generation, model: ModelCopies) -> Generation:
    """`generation` with whatever ids the model's tokenizer can add."""
    complete = generation.prompt_token_ids is not None and generation.output_is_exact
    if complete and generation.token_texts is None:
        return generation  # without loading the tokenizer
    return with_ids(generation, model.tokenizer) if model.tokenizer else generation


def output_of(index: int, given: Generation, model: ModelCopies, name: str) -> GreedyOutput:
    """`given` with the ids that it lacks filled in. `name` says whose it is, in errors."""
    what = f"prompt {index} of {name}"
    if not has_prompt(given):
        raise UsageError(f"{what} is not recorded; give it with --prompt")
    generation = completed(given, model)
    prompt, tokens = generation.prompt_token_ids, generation.token_ids
    if prompt is None or tokens is None:
        lack = "chat template" if model.tokenizer else "tokenizer"
        raise UsageError(f"{what} needs token ids, since the model has no {lack}")
    if generation.masked:  # padding need not fit the model
        tokens = generation.as_evidence().token_ids or []
    require_fit(model.config, prompt, tokens, what)
    guessed = given.retokenised or (given.prompt_token_ids is None and generation.retokenised)
    own_prompt = not guessed and generation.prompt_token_count in (None, len(prompt))
    own_tokens = generation.output_is_exact and (given.output_is_exact or not given.retokenised)
    trust = {"retokenised": not own_tokens, "prompt_retokenised": False}
    generation = generation.model_copy(update=trust)
    return GreedyOutput(
        index, generation, prompt, tokens, own_prompt, own_tokens, model.eos_token_ids
    )


def spell(tokenizer: Any, tokens: Sequence[int], before: Sequence[int] = ()) -> str:
    """The text that `tokens` add to `before`; their ids if there is no tokenizer."""
    if tokenizer is None:
        return "".join(f" {token}" for token in tokens)
    context = list(before[-CONTEXT_TOKENS:])
    start, whole, alone = (
        tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        for ids in (context, [*context, *tokens], list(tokens))
    )
    return whole[len(start) :] if whole.startswith(start) else alone


def encode_after(tokenizer: Any, before: Sequence[int], text: str) -> list[int]:
    """Ids that add `text` to `before`."""

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    ids = encode(text)
    if spell(tokenizer, ids, before) == text:
        return ids
    # SentencePiece puts a space before any text. A newline in front takes it instead.
    anchored = encode("\n" + text)[len(encode("\n")) :]
    return anchored if spell(tokenizer, anchored, before) == text else ids
