"""Putting a streamed reply together, in the shape that the server gives a whole one."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from losscheck.subjects.dialects import NoSuchField
from losscheck.subjects.http import Answer, Client, Failed, Refused
from losscheck.subjects.replies import error_in, is_reply

# Each chunk holds its own part of these. Of any other field, the last value stands.
_TEXTS = ("text", "content", "response", "reasoning", "reasoning_content", "thinking")
_TOKENS = ("tokens", "token_ids", "response_token_ids", "completion_probabilities")
_PARTS = {*_TEXTS, *_TOKENS, "logprobs", "token_logprobs", "top_logprobs"}


def post(client: Client, route: str, body: dict[str, Any], *, cancel: bool) -> Answer:
    """An answer whose body is a list of whole replies. `cancel` hangs up at the first tokens."""
    answer = client.stream(route, body, until=_has_tokens if cancel else None)
    if whole := _whole_reply(answer.body):
        if not cancel:
            raise NoSuchField("stream")
        return Answer([whole], answer.redraws)
    stream = answer.body.rpartition("\n")[0] if cancel and _has_tokens(answer.body) else answer.body
    try:
        chunks = list(_chunks_in(stream))
    except (ValueError, RecursionError):
        raise Failed(f"{client.name} streamed a chunk that is not JSON") from None
    for chunk in chunks:
        if reason := error_in(chunk):
            reason = client.excerpt(reason)
            message = f"{client.name} broke off a stream: {reason}"
            refused = isinstance(chunk.get("error"), dict) and chunk["error"].get("code") == 400
            raise Refused(message, 400, reason) if refused else Failed(message)
    replies = _joined(chunks)
    if not (replies and (cancel or all(map(is_finished, replies)))):
        raise Failed(f"{client.name} ended a stream before its last chunk")
    if cancel and "done" in replies[0]:  # Ollama's unfinished replies are otherwise refused
        replies[0]["done"] = True
    return Answer(replies, answer.redraws)


def is_finished(reply: dict[str, Any]) -> bool:
    if "choices" not in reply:
        return reply.get("stop") is True or reply.get("done") is True
    return bool(reply["choices"]) and all(each.get("finish_reason") for each in reply["choices"])


def _whole_reply(text: str) -> Any:
    """The reply of a server that ignored `stream`. Ollama's stream can be one such line."""
    with suppress(ValueError, RecursionError):
        if is_reply(whole := json.loads(text)) and "done" not in whole:
            return whole
    return None


def _chunks_in(stream: str) -> Iterator[dict[str, Any]]:
    """The objects among server-sent events, or in JSON Lines. Raises ValueError at a broken one."""
    for line in stream.split("\n"):
        payload = line.removeprefix("data:").strip()
        if payload.startswith("{"):
            yield json.loads(payload)


def _has_tokens(stream: str) -> bool:
    """Whether any output has arrived in the whole lines of `stream`."""
    with suppress(ValueError, RecursionError):
        for chunk in _chunks_in(stream.rpartition("\n")[0]):
            choices = _objects(chunk.get("choices"))
            parts = [chunk, *choices, *_objects([choice.get("delta") for choice in choices])]
            if any(part.get(name) for part in parts for name in (*_TEXTS, *_TOKENS)):
                return True
    return False


def _joined(chunks: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The whole replies. There is one, but llama.cpp's own route gives one for each of `n`."""
    replies: list[dict[str, Any]] = []
    _add_by_index(replies, chunks)
    return replies


def _add_by_index(wholes: list[dict[str, Any]], parts: Iterable[dict[str, Any]]) -> None:
    for part in parts:
        same = (each for each in wholes if each.get("index", 0) == part.get("index", 0))
        if (whole := next(same, None)) is None:
            wholes.append(whole := {})
        add_chunk(whole, part)
    wholes.sort(key=lambda each: index if isinstance(index := each.get("index"), int) else 0)


def add_chunk(whole: dict[str, Any], part: dict[str, Any]) -> None:
    for name, value in part.items():
        known = whole.get(name)
        if name == "choices":
            _add_by_index(whole.setdefault(name, []), _objects(value))
        elif isinstance(known, dict) and isinstance(value, dict):
            add_chunk(known, value)
        elif name in _PARTS and isinstance(known, str | list) and type(value) is type(known):
            whole[name] += value
        elif known is None or value not in (None, [], ""):
            whole[name] = value


def _objects(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
