"""Token ids for a generation that came with only text, or with its tokens spelled out."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from losscheck.errors import UsageError
from losscheck.probes import tokens as probe
from losscheck.subjects.spelling import PART_OF_A_CHARACTER, spells
from losscheck.subjects.stand_in_ids import stand_ins
from losscheck.subjects.token_names import from_names
from losscheck.transcript import Generation


def with_ids(generation: Generation, tokenizer: Any) -> Generation:
    """Fill in the ids that are missing, and mark those that are a guess as `retokenised`."""
    if generation.failure:
        return generation
    if tokenizer is None:
        return generation.model_copy(update=stand_ins(generation))
    generation = with_spelled_ids(generation, tokenizer)
    generation = generation.model_copy(update=_prompt_ids(generation, tokenizer))
    if generation.token_ids is None and generation.token_texts is None:
        if generation.reasoning:  # the tokens that frame it are lost, and with them the context
            unknown = {"token_ids": [], "retokenised": True, "exact_tokens": 0}
            return generation.model_copy(update=unknown)
        if _is_probes(tokenizer) and (exact := _from_probe_text(generation, tokenizer)):
            return exact
    if generation.token_texts is not None and generation.top_logprobs is None:
        generation = from_names(generation, tokenizer)
    if generation.token_ids is None or generation.exact_tokens == len(generation.token_ids):
        generation = _from_text(generation, tokenizer)
    return generation


def with_spelled_ids(generation: Generation, tokenizer: Any) -> Generation:
    """`generation`, less its ids if they do not spell its text."""
    ids, text = generation.token_ids, generation.text
    if not (text and ids and tokenizer and generation.output_is_exact):
        return generation
    if max(ids) >= _size(tokenizer):  # models have more rows than tokens, and these print nothing
        return generation
    added = _added(tokenizer)
    special = [*tokenizer.all_special_tokens, *(added[token] for token in added.keys() & ids)]
    return (
        generation if spells(tokenizer.decode(ids), text, special) else generation.text_alone("ids")
    )


@lru_cache(maxsize=2)
def _size(tokenizer: Any) -> int:
    return len(tokenizer)


@lru_cache(maxsize=2)
def _added(tokenizer: Any) -> Mapping[int, str]:
    return {token: piece for piece, token in tokenizer.get_added_vocab().items()}


@lru_cache(maxsize=2)
def _is_probes(tokenizer: Any) -> bool:
    alike = _size(tokenizer) == probe.VOCABULARY_SIZE
    return alike and tokenizer.get_vocab() == probe.tokenizer_json()["model"]["vocab"]


def _from_probe_text(generation: Generation, tokenizer: Any) -> Generation | None:
    """A probe's text has one tokenisation, and its only token that prints nothing is the EOS."""
    text, stated = generation.text or "", generation.settings
    if PART_OF_A_CHARACTER in text or stated.get("ignore_eos"):
        return None
    ids = _encode(tokenizer, text, special=False)
    fields: dict[str, Any] = {"token_ids": ids}
    if stated.get("stop") and generation.finish_reason != "length":  # its tokens are cut off too
        fields |= {"retokenised": True, "exact_tokens": len(ids)}
    return generation.model_copy(update=fields)


def _prompt_ids(generation: Generation, tokenizer: Any) -> dict[str, Any]:
    """The prompt's ids. They count as the subject's own where its count of them agrees."""
    ids, count = generation.prompt_token_ids, generation.prompt_token_count
    if ids is not None and count in (None, len(ids)):
        return {}
    if ids is None:
        chat = generation.messages
        text = generation.prompt if chat is None else chat_text(tokenizer, chat)
        if text is None:
            return {}
        ids = _encode(tokenizer, text, special=chat is None)
    if count == len(ids) or (count is None and not generation.messages and _is_probes(tokenizer)):
        return {"prompt_token_ids": ids}
    bos = tokenizer.bos_token_id
    if bos is not None and count == len(ids) + 1:
        ids = [bos, *ids]
    elif count == len(ids) - 1 and ids[:1] == [bos]:
        ids = ids[1:]
    return {"prompt_token_ids": ids, "retokenised": True, "prompt_retokenised": True}


def chat_text(tokenizer: Any, messages: list[dict[str, Any]]) -> str | None:
    """The chat as the tokenizer's template lays it out; None if it has no template."""
    if not getattr(tokenizer, "chat_template", None):
        return None
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program, and raises what it likes
        raise UsageError(f"the model's chat template refuses these messages: {error}") from error


def _encode(tokenizer: Any, text: str, *, special: bool) -> list[int]:
    text = text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair
    return list(tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])


def _from_text(generation: Generation, tokenizer: Any) -> Generation:
    """Ids for the text beyond the tokens that are known."""
    known, text = generation.token_ids or [], generation.text or ""
    before = [*(generation.prompt_token_ids or [])[-8:], *known]
    lead = tokenizer.decode(before)
    shown = lead[len(tokenizer.decode(before[: len(before) - len(known)])) :]
    rest = text[len(shown) :] if text.startswith(shown) else ""
    ids = _encode(tokenizer, rest, special=False)
    if tokenizer.decode(before + ids) != lead + rest:  # it put a space before the first word
        alone, joined = (_encode(tokenizer, t, special=False) for t in (lead, lead + rest))
        ids = joined[len(alone) :] if joined[: len(alone)] == alone else ids
    fields = {"token_ids": known + ids, "retokenised": True, "exact_tokens": len(known)}
    for name in ("logprobs", "top_logprobs", "ranks"):
        if generation.exact_tokens is not None and (values := getattr(generation, name)):
            fields[name] = [*values[: len(known)], *[None] * len(ids)]
    return generation.model_copy(update=fields)
