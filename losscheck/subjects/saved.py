"""Saved output in any form: a transcript, raw replies, streamed events, or plain text."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from losscheck.errors import UsageError
from losscheck.subjects.prompts import JSON_SUFFIXES
from losscheck.subjects.replies import error_in, is_ollamas, is_reply, parse_reply
from losscheck.subjects.streams import add_chunk, is_finished
from losscheck.transcript import Generation
from losscheck.transcript.batches import renamed
from losscheck.transcript.file import generations_from
from losscheck.transcript.parquet import is_parquet, read_parquet
from losscheck.transcript.records import MAX_RECORD_CHARACTERS, FileRecord, read_lines, read_records
from losscheck.transcript.rollouts import IDS

_OPENS_RECORDS = re.compile(r"\s*(```\w*\s*)?(\[\s*)?\{|\s*(data:|event:|: |HTTP/\d)")
# A model may well write JSON, so a file of another name must also show one of our fields.
_KNOWN_FIELD = re.compile(
    r'"(choices|token_ids|prompt_token_ids|prompt|stop|tokens|error|done_reason)"\s*:'
    r'|"(\w+_log_?probs|completion_ids|response_ids|response_mask)"\s*:'
    r'|"created_at"\s*:\s*"[^"]*",\s*"(response|message)"'  # a piece of Ollama's stream
)
_SNIFFED_CHARACTERS = 65_536


def read_generations(
    path: str | Path, *, keep_failures: bool = False, names: Mapping[str, str] | None = None
) -> Iterator[Generation]:
    """Stream the generations in a file. Plain text is one generation with nothing but `text`.

    A saved error reply is refused, unless `keep_failures` asks for it as a generation.
    `names` has the file's names for fields, under ours.
    """
    found = False
    for record in read_parquet(path) if is_parquet(path) else _records(path, bool(names)):
        for generation in _generations_in(renamed(record, names or {})):
            if generation.failure and not keep_failures:
                raise record.refuse(f"this request got no output: {generation.failure}")
            found = True
            yield generation
    if not found:
        raise UsageError(f"{path} holds no generations")


def _records(path: str | Path, has_fields: bool) -> Iterator[FileRecord]:
    lines = read_lines(path)
    opening = _opening(lines)
    start = "".join(line for _, line in opening)
    if not start.strip():
        raise UsageError(f"{path} is empty")
    lines = chain(opening, lines)
    if has_fields or _holds_records(Path(path), start):
        yield from _whole_replies(read_records(path, lines))
    else:
        yield FileRecord(Path(path), 1, {"text": _whole_text(path, lines)})


def _opening(lines: Iterator[tuple[int, str]]) -> list[tuple[int, str]]:
    opening, size = [], 0
    for number, line in lines:
        opening.append((number, line))
        size += len(line)
        if size > _SNIFFED_CHARACTERS:
            break
    return opening


def _holds_records(path: Path, start: str) -> bool:
    named = path.suffix.lower() in (*JSON_SUFFIXES, ".sse")
    return named or bool(_OPENS_RECORDS.match(start) and _KNOWN_FIELD.search(start))


def _whole_text(path: str | Path, lines: Iterable[tuple[int, str]]) -> str:
    parts, size = [], 0
    for number, line in lines:
        size += len(line)
        if size > MAX_RECORD_CHARACTERS:
            limit = f"{MAX_RECORD_CHARACTERS:,} characters"
            raise UsageError(f"{path}, line {number}: the text passes the limit of {limit}")
        parts.append(line)
    return "".join(parts).rstrip("\n")  # editors and shells add newlines of their own


def _generations_in(record: FileRecord) -> Iterable[Generation]:
    body, request = record.value, {}
    if (
        isinstance(body, dict)
        and isinstance(body.get("response"), dict)
        and "token_ids" not in body
    ):
        request = _unwrapped(body.get("request"))
        body = _unwrapped(body["response"])
    try:
        if is_reply(body):
            return parse_reply(body, request, saved=bool(request))
    except ValueError as error:
        raise record.refuse(error) from error
    if (message := error_in(body)) and body.keys().isdisjoint(("text", *IDS)):
        return [Generation(failure=json.dumps(message[:200]))]
    return generations_from(record)


def _unwrapped(message: Any) -> dict[str, Any]:
    """The body of a request or a response, which a batch file keeps one level down."""
    if not isinstance(message, dict):
        return {}
    return message["body"] if isinstance(message.get("body"), dict) else message


def _whole_replies(records: Iterable[FileRecord]) -> Iterator[FileRecord]:
    """The records, with each run of streamed pieces joined into the reply that they add up to."""
    for streamed, run in groupby(records, _is_piece):
        yield from (_joined_streams if streamed else iter)(run)


def _is_piece(record: FileRecord) -> bool:
    value = record.value if isinstance(record.value, dict) else {}
    if value.get("object") == "chat.completion.chunk" or is_ollamas(value):
        return True
    return record.event and not error_in(value)


def _joined_streams(pieces: Iterable[FileRecord]) -> Iterator[FileRecord]:
    first: FileRecord | None = None
    body: dict[str, Any] = {}
    for piece in pieces:
        value = piece.value
        if value is not None and not isinstance(value, dict):
            raise piece.refuse("an event must hold a JSON object")
        if first and is_finished(body) and (value is None or _starts_anew(value, body)):
            yield replace(first, value=body)
            first, body = None, {}
        if value is not None:
            first = first or piece
            _add_piece(piece, body)
    if first and not is_finished(body):
        raise first.refuse("the stream that starts here is cut off before its last event")
    if first:
        yield replace(first, value=body)


def _add_piece(piece: FileRecord, body: dict[str, Any]) -> None:
    choices = piece.value.get("choices") or []
    if not (isinstance(choices, list) and all(isinstance(item, dict) for item in choices)):
        raise piece.refuse("field choices must be a list of objects")
    if piece.value.get("id") and body.get("id") not in (None, piece.value["id"]):
        raise piece.refuse("a new stream starts here before the one above has ended")
    add_chunk(body, piece.value)


def _starts_anew(value: dict[str, Any], body: dict[str, Any]) -> bool:
    return "choices" not in body or value.get("id", body.get("id")) != body.get("id")
