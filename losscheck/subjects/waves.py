"""Requests with their overlap, as a file that can be sent again.

The file is a transcript. A line's field `sent` holds its request, less the prompt if the line has
it already, and how many requests ran at once. A line without `sent` stands for the request that
its prompt and settings describe, so any transcript or recording will do.
"""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from losscheck.errors import UsageError
from losscheck.files import write_atomically
from losscheck.settings import Settings
from losscheck.subjects.source import Request
from losscheck.transcript import Generation
from losscheck.transcript.file import generation_from
from losscheck.transcript.generation import FORMAT_VERSION
from losscheck.transcript.records import FileRecord, read_lines, read_records
from losscheck.transcript.stated import unapplied

_PROMPT = ("prompt_token_ids", "prompt")


@dataclass(frozen=True)
class Wave:
    """Requests that go out in order, `concurrency` at a time, once the wave before is answered."""

    requests: Sequence[Request]
    concurrency: int | None = None  # None leaves it to whoever sends them


class Sent(BaseModel):
    model_config = ConfigDict(extra="forbid")

    request: Request
    concurrency: Annotated[int, Field(ge=1, le=1024)] | None = None
    wave: int = 0
    choice: int = 0  # which of the request's generations the line holds


def save_waves(path: str | Path, *waves: Wave) -> None:
    """Write requests that have no answers yet."""
    lines = []
    for number, wave in enumerate(waves):
        for request in wave.requests:
            prompt = {name: getattr(request, name) for name in _PROMPT}
            line = {"format_version": FORMAT_VERSION, **prompt, "failure": "no answer is saved"}
            line["sent"] = describe_sent(request, Generation(**prompt), wave.concurrency, number)
            lines.append(json.dumps(line) + "\n")
    write_atomically(path, "".join(lines))


def save_in_new_file(purpose: str, folder: Path | None, *waves: Wave) -> str:
    """Save them under a name that no other file has, by default among the temporary files."""
    try:
        descriptor, path = tempfile.mkstemp(".jsonl", f"losscheck-{purpose}-", folder)
    except OSError as error:
        raise UsageError(f"cannot make a file for the requests: {error}") from error
    os.close(descriptor)
    save_waves(path, *waves)
    return path


def load_waves(path: str | Path) -> list[Wave]:
    """The requests behind a recording or any other transcript, or those of `save_waves`."""
    every = (each for each in map(sent_in, read_records(path, read_lines(path))) if not each.choice)
    waves = [
        Wave([each.request for each in group], concurrency)
        for (_, concurrency), group in groupby(every, lambda each: (each.wave, each.concurrency))
    ]
    if not waves:
        raise UsageError(f"{path} holds no requests")
    return waves


def describe_sent(
    request: Request, line: Generation, concurrency: int | None, wave: int, choice: int = 0
) -> dict[str, Any]:
    """The field `sent` of `line`."""
    changed = as_json(request)
    for name in _PROMPT:
        changed.pop(name, None)
        if getattr(request, name) != getattr(line, name):
            changed[name] = getattr(request, name)
    counts = {"concurrency": concurrency, "wave": wave, "choice": choice}
    return {"request": changed} | {name: count for name, count in counts.items() if count}


def as_json(value: Any) -> Any:
    """A request or a part of one, without the fields that have their defaults."""
    if is_dataclass(value):
        return {name: as_json(item) for name, item in _changed_fields(value)}
    if isinstance(value, set | frozenset):
        return sorted(value)
    return [as_json(item) for item in value] if isinstance(value, list | tuple) else value


def _changed_fields(value: Any) -> Iterator[tuple[str, Any]]:
    for each in fields(value):
        default = each.default if each.default_factory is MISSING else each.default_factory()
        if (item := getattr(value, each.name)) != default:
            yield each.name, item


def sent_in(record: FileRecord) -> Sent:
    line = generation_from(record)
    sent = record.value.get("sent")
    try:
        if isinstance(sent, dict) and isinstance(sent.get("request"), dict):
            prompt = {name: getattr(line, name) for name in _PROMPT}
            found = Sent.model_validate(sent | {"request": prompt | sent["request"]})
        else:
            found = Sent(request=_request_behind(line))
    except (ValueError, UsageError) as error:
        raise record.refuse(error if isinstance(error, ValueError) else str(error)) from error
    if not (found.request.prompt_token_ids or found.request.prompt):
        raise record.refuse("it has no prompt to send")
    if found.request.max_new_tokens < 1:
        raise record.refuse("field max_new_tokens must be 1 or more")
    return found


def _request_behind(line: Generation) -> Request:
    stated = line.settings
    for name in ("temperature", "max_new_tokens"):
        if name not in stated:
            raise UsageError(f"field settings.{name} is missing, so its request is not known")
    if unknown := unapplied(line):
        raise UsageError(f"field settings.{min(unknown)[:40]} cannot be sent by losscheck")
    return Request(
        line.prompt_token_ids,
        Settings.from_mapping(stated | {"order": None}),  # the order is the engine's, not asked for
        stated["max_new_tokens"],
        prompt=line.only_message or line.prompt,
        seed=stated.get("seed"),
        top_logprobs=_alternatives_asked(line),
        prompt_logprobs=bool(line.prompt_logprobs),
        stop=tuple(stated.get("stop", ())),
    )


def _alternatives_asked(line: Generation) -> int | None:
    """A chosen token that is last in its list may be an extra, which some engines add."""
    lists = line.top_logprobs or line.top_logprobs_by_text or ()
    counts = [
        max(len(listed) - (own == min(listed.values())), 1)
        for listed, own in zip(lists, line.logprobs or [None] * len(lists), strict=False)
        if listed
    ]
    return max(counts, default=0 if line.logprobs else None)
