"""A reply's logprob entries, and how far they can stand for its tokens."""

import re
from collections.abc import Sequence
from typing import Any

from losscheck.subjects.reply_shapes import Entry, Logprobs
from losscheck.subjects.spelling import fit_of_names, prints
from losscheck.transcript import Generation

_ID_AS_TEXT = re.compile(r"token_id:(\d+)")  # vLLM, with `return_tokens_as_token_ids`


def entries_in(logprobs: Logprobs | None) -> list[Entry]:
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


def token_fields(entries: Sequence[Entry], ids: list[int] | None, has_gaps: bool) -> dict[str, Any]:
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
    return fields | alternatives(placed)


def alternatives(entries: Sequence[Entry | None]) -> dict[str, Any]:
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


def checked(
    generation: Generation, entries: Sequence[Entry], ids: list[int] | None, missing: int
) -> Generation:
    """`generation` without the entries that may not be its tokens.

    `ids` is the reply's own list, and `missing` how many tokens it counts beyond the entries.
    """
    if not entries:
        return generation
    text = (generation.reasoning or "") + (generation.text or "")
    names = [entry.token for entry in entries]
    named = any(names) and not any(map(_ID_AS_TEXT.fullmatch, names))
    fit = fit_of_names(names, text if named else "")
    if ids:
        others = any(e.id not in (None, token) for e, token in zip(entries, ids, strict=False))
        if others and len(entries) == len(ids):
            return generation.text_alone("entries").model_copy(update={"token_ids": ids})
        return generation
    if generation.reasoning:  # a template's own words may stand between the two parts
        parts = (generation.reasoning, generation.text or "")
        fit = fit_of_names(names, "")
        if named and any(fit_of_names(names, part).kind in ("gaps", "other") for part in parts):
            fit = fit_of_names(names, text)
    stops = generation.settings.get("stop") or ()
    stopped = generation.finish_reason not in (None, "length")
    eos_unlisted = stopped and prints(names[-1]) and named
    cut = max(len(stop.encode(errors="replace")) for stop in stops) if stops and stopped else 0
    wide = [index for index, name in enumerate(names) if not name.isascii()]
    if fit.kind == "other" and not missing:
        return generation.text_alone("entries")
    if missing > eos_unlisted and wide and entries[0].id is not None:
        return _first(wide[0], generation)  # llama.cpp has none for part of a character
    eos_uncounted = stopped and not eos_unlisted
    if not -eos_uncounted <= missing <= max(eos_unlisted, cut) or fit.kind in ("gaps", "other"):
        return generation.text_alone("count")
    if fit.kind == "longer" and not stops:
        return _first(fit.count, generation)
    return generation


def _first(count: int, generation: Generation) -> Generation:
    """With all of its text, and only the first `count` of its tokens."""
    if not count:
        return generation.text_alone("count")
    whole = generation.model_dump(include={"text", "reasoning", "finish_reason"})
    doubt = {"retokenised": True, "exact_tokens": count, "token_bytes": None, "mismatch": "count"}
    return generation.head(count).model_copy(update=whole | doubt)
