"""Lines and JSON values from a file as people really save it, streamed and within limits."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from losscheck.errors import UsageError
from losscheck.transcript.pickles import PICKLE_OPENING, refuse_a_pickle

# 100,000 tokens with 20 alternatives each fit in a transcript line of this size.
MAX_RECORD_CHARACTERS = 64 * 2**20
MAX_NESTING = 64  # replies nest about 10 deep, tool schemas in a saved request about 20

_ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|[^\[\]{}"]++')
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_FRAMING = re.compile(r"```|(event|id|retry|):")  # code fences, and around server-sent events
_UNDECODABLE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class FileRecord:
    path: Path
    line: int  # where it starts
    value: Any  # None for the mark that ends a stream of events
    event: bool = False  # it came as a server-sent event
    unit: str = "line"  # what `line` counts
    row: int | None = None  # its number, from 1, if the record is one of a batch

    def refuse(self, problem: str | ValueError) -> UsageError:
        place = f"{self.unit} {self.line}" + (f", row {self.row}" if self.row else "")
        return UsageError(f"{self.path}, {place}: {describe_problem(problem)}")


def describe_problem(problem: str | ValueError) -> str:
    """A problem with outside data in one line, with the field that has it."""
    if not isinstance(problem, ValidationError):
        return str(problem)
    first = problem.errors()[0]
    if first["type"] == "value_error" and not first["loc"]:  # between several fields
        return str(first["ctx"]["error"])
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in first["loc"])
    field = "".join(steps).lstrip(".")
    if first["type"] == "missing":
        return f"field {field} is missing"
    return f"field {field}: {first['msg'].lower()}, not {repr(first['input'])[:60]}"


def read_lines(path: str | Path) -> Iterator[tuple[int, str]]:
    """Numbered lines of UTF-8, UTF-16 or UTF-32, with any line end turned into a newline."""
    number = 0
    try:
        with open(path, "rb") as raw:
            refuse_a_pickle(path, raw.peek(PICKLE_OPENING))
            encoding = json.detect_encoding(raw.peek(4)[:4])
            text = io.TextIOWrapper(raw, encoding=encoding, errors="surrogateescape")
            while line := text.readline(MAX_RECORD_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_RECORD_CHARACTERS:
                    raise _too_long(path, number)
                if not line.isascii() and _UNDECODABLE.search(line):
                    raise _undecodable(path, number)
                yield number, line
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise _undecodable(path, number + 1) from error


def read_records(path: str | Path, lines: Iterator[tuple[int, str]]) -> Iterator[FileRecord]:
    """The JSON values in `lines`: one a line, spread over lines, in an array, or as events."""
    parser = _Parser(Path(path))
    for number, line in lines:
        yield from parser.feed(number, line)
    yield from parser.finish()


class _Parser:
    """Holds lines until their brackets balance, so that only one record is in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.held: list[str] = []
        self.start = self.size = self.depth = 0
        self.in_array = self.in_headers = self.event = False

    def feed(self, number: int, line: str) -> Iterator[FileRecord]:
        if self.held and line.startswith("{") and self._last_character() not in ",[:":
            yield from self._parse()  # the line before was cut short, and this says where
        if not self.held:
            line = line.lstrip("\ufeff \t")
            if self.in_headers or line.startswith("HTTP/"):  # as `curl -i` saves them
                self.in_headers = bool(line.strip())
                return
            self.start, self.size = number, 0
            self.event = line.startswith("data:")
            line = line.removeprefix("data:").lstrip(" ")
            if line.strip() == "[DONE]":
                yield FileRecord(self.path, number, None, event=True)
                return
            if not line.strip() or (not self.event and _FRAMING.match(line)):
                return
        self._hold(number, line)
        if self.depth <= (1 if self.in_array or self.held[0].startswith("[") else 0):
            yield from self._parse()

    def finish(self) -> Iterator[FileRecord]:
        yield from self._parse()
        if self.in_array:
            raise UsageError(f"{self.path}, line {self.start}: the file ends inside its array")

    def _last_character(self) -> str:
        return next(line.rstrip()[-1] for line in reversed(self.held) if line.strip())

    def _hold(self, number: int, line: str) -> None:
        self.held.append(line)
        self.size += len(line)
        if self.size > MAX_RECORD_CHARACTERS:
            raise _too_long(self.path, self.start)
        steps = (1 if mark in "[{" else -1 for mark in _ALL_BUT_BRACKETS.sub("", line))
        for depth in accumulate(steps, initial=self.depth):
            if depth > MAX_NESTING:
                raise UsageError(f"{self.path}, line {number}: nested deeper than {MAX_NESTING}")
        self.depth = depth

    def _parse(self) -> Iterator[FileRecord]:
        text, line, at = "".join(self.held).rstrip(), self.start, 0
        self.held = []
        while (start := _BETWEEN_VALUES.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            line += text.count("\n", at, start)
            if text[start] == ("]" if self.in_array else "["):
                self.in_array, at = not self.in_array, start + 1
                continue
            try:
                value, at = json.JSONDecoder().raw_decode(text, start)
            except json.JSONDecodeError as error:
                place = f"line {self.start + error.lineno - 1}, column {error.colno}"
                began = f", in the record from line {line}" if error.lineno > 1 else ""
                raise UsageError(f"{self.path}, {place}: not JSON ({error.msg}{began})") from error
            except ValueError as error:
                raise UsageError(f"{self.path}, line {line}: a number is too long") from error
            if value is None:
                raise UsageError(f"{self.path}, line {line}: expected a JSON object, not null")
            yield FileRecord(self.path, line, value, self.event)
            line += text.count("\n", start, at)


def _too_long(path: str | Path, number: int) -> UsageError:
    return UsageError(
        f"{path}, line {number}: a line or record is longer than the limit of "
        f"{MAX_RECORD_CHARACTERS:,} characters; save one generation a line"
    )


def _undecodable(path: str | Path, number: int) -> UsageError:
    return UsageError(f"{path}, line {number}: not UTF-8 or UTF-16 text; save the file as UTF-8")
