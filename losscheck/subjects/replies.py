"""Generations from a server's reply, live or saved."""

from collections.abc import Mapping, Sequence
from typing import Any

from losscheck.subjects.asked import settings_of
from losscheck.subjects.entries import alternatives, checked, entries_in, token_fields
from losscheck.subjects.reply_shapes import (
    Choice,
    Entry,
    NativeReply,
    OllamaReply,
    Ranked,
    Reply,
    Timings,
    Usage,
)
from losscheck.transcript import Generation


def is_reply(value: Any) -> bool:
    if not isinstance(value, dict) or "token_ids" in value:
        return False
    native = ("stop", "tokens", "completion_probabilities", "generation_settings")
    is_native = "content" in value and any(name in value for name in native)
    return "choices" in value or is_native or is_ollamas(value)


def is_ollamas(body: Mapping[str, Any]) -> bool:
    """Whether it comes from one of Ollama's own routes, whole or as a piece of a stream."""
    return "done" in body and any(name in body for name in ("response", "message", "created_at"))


def error_in(body: Any) -> str | None:
    """The message of an error reply, in any of the usual shapes."""
    if not isinstance(body, dict):
        return None
    error = body if body.get("object") == "error" else body.get("error") or body.get("detail")
    if isinstance(error, dict):
        error = error.get("message") or error
    return str(error) if error else None


def parse_reply(
    body: Mapping[str, Any], request: Mapping[str, Any], *, saved: bool = False
) -> list[Generation]:
    """One generation for each choice. Raises ValueError where the reply is malformed.

    A `saved` request is someone else's, and may leave settings to the engine's defaults.
    """
    if "choices" in body:
        reply = Reply.model_validate(body)
    elif is_ollamas(body):
        reply = OllamaReply.model_validate(body).as_reply()
    else:
        native = NativeReply.model_validate(body)
        reply = native.as_reply()
        request = {"prompt": native.prompt, **request, **native.generation_settings}
    if not reply.choices:
        raise ValueError("field choices is empty")
    if isinstance(extra := request.get("extra_body"), dict):
        request = {**request, **extra}
    settings = settings_of(request, reply.engine, native="choices" not in body)
    shortfall = _shortfall(reply)
    lines = [_generation(choice, reply, request, settings, shortfall) for choice in reply.choices]
    engine = {"defaults_of": reply.engine if saved else None}
    return [line.model_copy(update=engine) for line in lines]


def _generation(
    choice: Choice,
    reply: Reply,
    request: Mapping[str, Any],
    settings: Mapping[str, Any],
    shortfall: int,
) -> Generation:
    usage = reply.usage or Usage()
    copies = request.get("n") if isinstance(request.get("n"), int) else 1
    fields = _prompt(request, choice.index // max(copies or 1, 1))
    fields["settings"] = own = dict(settings)
    if "seed" in settings and copies and copies > 1:  # vLLM and llama.cpp count up from the seed
        own["seed"] += choice.index % copies
    if reply.engine == "ollama" and fields.get("prompt") and not request.get("raw"):
        turns = {"system": request.get("system"), "user": fields["prompt"]}  # it adds a template
        fields["messages"] = [{"role": r, "content": text} for r, text in turns.items() if text]
    if seen := choice.prompt_token_ids or reply.prompt_token_ids:
        fields["prompt_token_ids"] = seen
    if len(reply.choices) > 1:  # the counts are totals
        usage = Usage()
    fields["prompt_token_count"] = usage.prompt_tokens or None
    fields["text"] = choice.message.content or "" if choice.message else choice.text
    if message := choice.message:
        fields["reasoning"] = message.reasoning_content or message.reasoning or None
    if fields["text"] is None and choice.token_ids is None:
        raise ValueError(f"field choices[{choice.index}] has neither text nor a message")
    entries = entries_in(choice.logprobs)
    if request.get("echo") or (entries and entries[0].value is None):
        entries = _without_echo(fields, entries, usage)
    # llama.cpp has no entry for a token that ends mid-character, or within a stop string.
    stopped = reply.timings is not None and bool(settings.get("stop"))
    fields |= token_fields(
        entries, choice.token_ids, stopped or not (fields["text"] or "").isascii()
    )
    if fields.get("reasoning"):  # the tokens cover more than the text
        fields["token_bytes"] = None
    if ranked := choice.prompt_logprobs or reply.prompt_logprobs:
        fields |= _prompt_scores(ranked, fields.get("prompt_token_ids"))
    generation = Generation(**fields, finish_reason=choice.finish_reason, **_counts(reply))
    missing = usage.completion_tokens - len(entries) if usage.completion_tokens else shortfall
    return checked(generation, entries, choice.token_ids, missing)


def _shortfall(reply: Reply) -> int:
    """How many entries any one of several choices may lack, going by their total count."""
    total = reply.usage and reply.usage.completion_tokens
    if len(reply.choices) == 1 or not total:
        return 0
    listed = sum(len(entries_in(choice.logprobs)) for choice in reply.choices)
    stopped = sum(choice.finish_reason == "stop" for choice in reply.choices)  # an EOS for each
    return total - listed if total - listed > stopped else 0


def _prompt(request: Mapping[str, Any], index: int) -> dict[str, Any]:
    prompt = request.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[index] if index < len(prompt) else None
    name = "prompt_token_ids" if isinstance(prompt, list) else "prompt"
    return {name: prompt, "messages": request.get("messages")}


def _without_echo(fields: dict[str, Any], entries: list[Entry], usage: Usage) -> list[Entry]:
    """Move an echoed prompt's logprobs to `fields`, and return the entries of the new tokens."""
    count = usage.prompt_tokens or len(fields.get("prompt_token_ids") or ())
    both = count + (usage.completion_tokens or 0) == len(entries) and usage.completion_tokens
    unscored = 0 < len(entries) != usage.completion_tokens and entries[0].value is None
    if not (0 < count <= len(entries) and (unscored or both)):
        return entries  # the server ignored `echo`
    echoed = entries[:count]
    fields["prompt_logprobs"] = [None, *(entry.value for entry in echoed[1:])]
    fields["prompt_top_logprobs"] = alternatives(echoed).get("top_logprobs")
    if all(entry.id is not None for entry in echoed):
        fields["prompt_token_ids"] = [entry.id for entry in echoed]
    prompt = fields.get("prompt") or "".join(entry.token for entry in echoed)
    if (fields["text"] or "").startswith(prompt):
        fields["prompt"], fields["text"] = prompt, fields["text"].removeprefix(prompt)
    elif fields.get("prompt_token_ids"):
        by_text = all(entry.id is None for entry in entries[count:])
        fields["text"] = "".join(entry.token for entry in entries[count:]) if by_text else None
    return entries[count:]


def _prompt_scores(
    ranked: Sequence[Mapping[int, Ranked] | None], ids: Sequence[int] | None
) -> dict[str, Any]:
    if ids is None:
        return {}
    if len(ids) != len(ranked):  # no entry can be placed, and the judge fails their number
        return {"prompt_logprobs": [None] * len(ranked)}
    own = [(entry or {}).get(token) for token, entry in zip(ids, ranked, strict=True)]
    return {
        "prompt_logprobs": [entry and entry.logprob for entry in own],
        "prompt_ranks": [entry and entry.rank for entry in own],
        "prompt_top_logprobs": [
            {token: item.logprob for token, item in entry.items()} if entry else None
            for entry in ranked
        ],
    }


def _counts(reply: Reply) -> dict[str, Any]:
    """What the reply tells of drafts and of the prefix cache."""
    timings, details = reply.timings or Timings(), (reply.usage or Usage()).prompt_tokens_details
    cached = details.cached_tokens if details else timings.cache_n
    drafts = timings.draft_n, timings.draft_n_accepted
    if isinstance(told := (reply.sglext or {}).get("spec_tokens_details"), dict):
        drafts = told.get("spec_num_proposed_drafts"), told.get("spec_num_correct_drafts")
    metrics = reply.metrics if isinstance(reply.metrics, dict) else {}
    if isinstance(told := metrics.get("speculative_decoding"), dict):
        drafts = told.get("num_draft_tokens"), told.get("num_accepted_draft_tokens")
    return {"drafted": drafts[0], "accepted": drafts[1], "cached_tokens": cached}
