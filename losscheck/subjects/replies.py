"""Generations from a server's reply, live or saved."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from losscheck.subjects.reply_shapes import (
    Choice,
    Entry,
    Logprobs,
    NativeReply,
    Ranked,
    Reply,
    Usage,
)
from losscheck.transcript import Generation
from losscheck.transcript.file import KNOWN_SETTINGS, tidy_settings

_ID_AS_TEXT = re.compile(r"token_id:(\d+)")  # vLLM, with `return_tokens_as_token_ids`
_SETTING_ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "n_predict": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "repeat_penalty": "repetition_penalty",
    "stop_token_ids": "eos_token_ids",
}
_NO_SEED = (-1, 2**32 - 1)


def is_reply(value: Any) -> bool:
    if not isinstance(value, dict) or "token_ids" in value:
        return False
    native = ("stop", "tokens", "completion_probabilities", "generation_settings")
    return "choices" in value or ("content" in value and any(name in value for name in native))


def error_in(body: Any) -> str | None:
    """The message of an error reply, in any of the usual shapes."""
    if not isinstance(body, dict):
        return None
    error = body if body.get("object") == "error" else body.get("error") or body.get("detail")
    if isinstance(error, dict):
        error = error.get("message") or error
    return str(error) if error else None


def parse_reply(body: Mapping[str, Any], request: Mapping[str, Any]) -> list[Generation]:
    """One generation for each choice. Raises ValueError where the reply is malformed."""
    if "choices" in body:
        reply = Reply.model_validate(body)
    else:
        native = NativeReply.model_validate(body)
        reply = native.as_reply()
        request = {"prompt": native.prompt, **request, **native.generation_settings}
    if not reply.choices:
        raise ValueError("field choices is empty")
    return [_generation(choice, reply, request) for choice in reply.choices]


def _generation(choice: Choice, reply: Reply, request: Mapping[str, Any]) -> Generation:
    usage = reply.usage or Usage()
    copies = request.get("n") if isinstance(request.get("n"), int) else 1
    fields = _prompt(request, choice.index // max(copies or 1, 1))
    fields["settings"] = settings = _settings(request, llama_cpp=reply.timings is not None)
    if "seed" in settings and copies and copies > 1:  # vLLM and llama.cpp count up from the seed
        settings["seed"] += choice.index % copies
    if seen := choice.prompt_token_ids or reply.prompt_token_ids:
        fields["prompt_token_ids"] = seen
    if len(reply.choices) > 1:  # the counts are totals
        usage = Usage()
    fields["prompt_token_count"] = usage.prompt_tokens or None
    fields["text"] = choice.message.content or "" if choice.message else choice.text
    if fields["text"] is None and choice.token_ids is None:
        raise ValueError(f"field choices[{choice.index}] has neither text nor a message")
    entries = _entries(choice.logprobs)
    if request.get("echo") or (entries and entries[0].value is None):
        entries = _without_echo(fields, entries, usage)
    # llama.cpp has no entry for a token that ends mid-character, or within a stop string.
    stopped = reply.timings is not None and bool(settings.get("stop"))
    fields |= _tokens(entries, choice.token_ids, stopped or not (fields["text"] or "").isascii())
    if choice.message and choice.message.reasoning:  # the tokens cover more than the text
        fields["token_bytes"] = None
    if ranked := choice.prompt_logprobs or reply.prompt_logprobs:
        fields |= _prompt_scores(ranked, fields.get("prompt_token_ids"))
    generation = Generation(**fields, finish_reason=choice.finish_reason, drafted=_drafted(reply))
    return generation if choice.token_ids else _up_to_first_gap(generation, entries, usage)


def _prompt(request: Mapping[str, Any], index: int) -> dict[str, Any]:
    prompt = request.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[index] if index < len(prompt) else None
    name = "prompt_token_ids" if isinstance(prompt, list) else "prompt"
    return {name: prompt, "messages": request.get("messages")}


def _settings(request: Mapping[str, Any], *, llama_cpp: bool) -> dict[str, Any]:
    named = {_SETTING_ALIASES.get(name, name): value for name, value in request.items()}
    values = {name: named[name] for name in KNOWN_SETTINGS if named.get(name) not in (None, [])}
    if isinstance(bias := values.get("logit_bias"), list):  # llama.cpp's pairs
        try:
            pairs = [(x["token"], x["bias"]) if isinstance(x, dict) else x for x in bias]
            values["logit_bias"] = {token: _bias(size) for token, size in pairs}
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError("field logit_bias must hold pairs of an id and a bias") from error
    if values.get("seed") in _NO_SEED:
        del values["seed"]
    if values.get("max_new_tokens") == -1:
        del values["max_new_tokens"]
    samplers = request.get("samplers")
    if llama_cpp and not (isinstance(samplers, list) and "temperature" in samplers[:-1]):
        values["order"] = "llama.cpp"
    return tidy_settings(values)


def _bias(size: Any) -> Any:
    return float("-inf") if size is None or size is False else size


def _entries(logprobs: Logprobs | None) -> list[Entry]:
    """The tokens of either shape of logprobs."""
    if logprobs is None or logprobs.content is not None:
        return [_with_id(entry) for entry in (logprobs and logprobs.content) or []]
    tokens, values = logprobs.tokens or [], logprobs.token_logprobs or []
    tops, ids = logprobs.top_logprobs or [], logprobs.token_ids or []
    if len(values) != len(tokens):
        raise ValueError(
            f"field logprobs has {len(tokens)} tokens but {len(values)} token_logprobs"
        )
    entries = []
    for index, (token, value) in enumerate(zip(tokens, values, strict=True)):
        listed = tops[index] if index < len(tops) else None
        top = None if listed is None else [Entry(token=t, logprob=v) for t, v in listed.items()]
        known = token if isinstance(token, int) else ids[index] if len(ids) == len(tokens) else None
        entry = Entry.model_construct(id=known, token=str(token), logprob=value, top=top)
        entries.append(_with_id(entry))
    return entries


def _with_id(entry: Entry) -> Entry:
    for item in (entry, *(entry.top or ())):
        if match := _ID_AS_TEXT.fullmatch(item.token):
            item.id = int(match[1])
            if item.bytes == list(item.token.encode()):
                item.bytes = None
    return entry


def _without_echo(fields: dict[str, Any], entries: list[Entry], usage: Usage) -> list[Entry]:
    """Move an echoed prompt's logprobs to `fields`, and return the entries of the new tokens."""
    count = usage.prompt_tokens or len(fields.get("prompt_token_ids") or ())
    both = count + (usage.completion_tokens or 0) == len(entries) and usage.completion_tokens
    unscored = 0 < len(entries) != usage.completion_tokens and entries[0].value is None
    if not (0 < count <= len(entries) and (unscored or both)):
        return entries  # the server ignored `echo`
    echoed = entries[:count]
    fields["prompt_logprobs"] = [None, *(entry.value for entry in echoed[1:])]
    fields["prompt_top_logprobs"] = _alternatives(echoed).get("top_logprobs")
    if all(entry.id is not None for entry in echoed):
        fields["prompt_token_ids"] = [entry.id for entry in echoed]
    prompt = fields.get("prompt") or "".join(entry.token for entry in echoed)
    if (fields["text"] or "").startswith(prompt):
        fields["prompt"], fields["text"] = prompt, fields["text"].removeprefix(prompt)
    elif fields.get("prompt_token_ids"):
        by_text = all(entry.id is None for entry in entries[count:])
        fields["text"] = "".join(entry.token for entry in entries[count:]) if by_text else None
    return entries[count:]


def _tokens(entries: Sequence[Entry], ids: list[int] | None, has_gaps: bool) -> dict[str, Any]:
    if not entries:
        return {"token_ids": ids}
    fields: dict[str, Any] = {"token_ids": ids}
    placed: Sequence[Entry | None] = entries
    if any(entry.id is None for entry in entries):
        fields["token_texts"] = [entry.token for entry in entries]
    elif ids is None:
        fields["token_ids"] = [entry.id for entry in entries]
    elif len(entries) < len(ids) and has_gaps:
        placed = _aligned(entries, ids)
    fields["logprobs"] = [entry and entry.value for entry in placed]
    if any(entry.bytes is not None for entry in entries) and placed is entries:
        fields["token_bytes"] = [entry.bytes for entry in entries]
    return fields | _alternatives(placed)


def _alternatives(entries: Sequence[Entry | None]) -> dict[str, Any]:
    tops = [entry.top if entry else None for entry in entries]
    if not any(tops):
        return {}
    by_id = all(item.id is not None for top in tops for item in top or ())
    tables = [None if top is None else _table(top, by_id) for top in tops]
    return {"top_logprobs" if by_id else "top_logprobs_by_text": tables}


def _table(top: Sequence[Entry], by_id: bool) -> dict[Any, float]:
    table: dict[Any, float] = {}
    for item in top:
        if item.value is not None:  # JSON has no -inf, and null stands for it
            table.setdefault(item.id if by_id else item.token, item.value)
    return table


def _aligned(entries: Sequence[Entry], ids: Sequence[int]) -> Sequence[Entry | None]:
    """Entries in their tokens' places, and None where a token has none or the place is in doubt."""

    def earliest(entries: Sequence[Entry], ids: Sequence[int]) -> list[Entry | None]:
        waiting = list(reversed(entries))
        return [waiting.pop() if waiting and waiting[-1].id == token else None for token in ids]

    forward, backward = earliest(entries, ids), earliest(entries[::-1], ids[::-1])[::-1]
    if sum(entry is not None for entry in forward) < len(entries):
        return entries
    return [a if a is b else None for a, b in zip(forward, backward, strict=True)]


def _up_to_first_gap(generation: Generation, entries: Sequence[Entry], usage: Usage) -> Generation:
    """Without a list of ids to align with, the ids stop being whole where an entry may be lost."""
    wide = [i for i, entry in enumerate(entries) if not entry.token.isascii()]
    if not wide or (usage.completion_tokens or 0) <= len(entries) or not generation.token_ids:
        return generation
    whole = {"text": generation.text, "finish_reason": generation.finish_reason}
    doubt = {"retokenised": True, "exact_tokens": wide[0], "token_bytes": None}
    return generation.head(wide[0]).model_copy(update=whole | doubt)


def _prompt_scores(
    ranked: Sequence[Mapping[int, Ranked] | None], ids: Sequence[int] | None
) -> dict[str, Any]:
    if ids is None or len(ids) != len(ranked):
        return {}
    own = [(entry or {}).get(token) for token, entry in zip(ids, ranked, strict=True)]
    return {
        "prompt_logprobs": [entry and entry.logprob for entry in own],
        "prompt_ranks": [entry and entry.rank for entry in own],
        "prompt_top_logprobs": [
            {token: item.logprob for token, item in entry.items()} if entry else None
            for entry in ranked
        ],
    }


def _drafted(reply: Reply) -> int | None:
    details = (reply.sglext or {}).get("spec_tokens_details")
    if isinstance(details, dict):
        return details.get("spec_num_proposed_drafts")
    return reply.timings.draft_n if reply.timings else None
