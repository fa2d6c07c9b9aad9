"""Writing a source's generations to a transcript as they arrive, and resuming from one."""

import fcntl
import hashlib
import json
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count, islice, tee
from pathlib import Path
from typing import BinaryIO, Self

from losscheck.errors import UsageError
from losscheck.subjects.source import Capabilities, Request, Source, with_defaults
from losscheck.subjects.sources import is_served
from losscheck.subjects.waves import describe_sent, sent_in
from losscheck.transcript import FORMAT_VERSION, Generation
from losscheck.transcript.file import generation_from
from losscheck.transcript.records import read_lines, read_records

_LINE_START = b'{"format_version"'


class Recorded:
    """A source that first serves the lines already in `path`, then appends to it.

    The first call of `generate` must ask for what the recording's first one did, in order. What a
    command sends after that depends on its budget and its findings, so later calls take whichever
    saved lines answer their requests.

    No other run can record there until its `with` block ends. It changes the file only when it
    has a new line to add.
    """

    def __init__(self, source: Source, path: str | Path, *, resume: bool = False) -> None:
        self.source, self.name, self.path = with_defaults(source), source.name, Path(path)
        self.resumed = 0
        self._drafted = False
        self._waves = count()
        self._file = _locked(self.path, resume)
        self._release = weakref.finalize(self, _release, self._file, self.path.absolute())
        try:
            ends = _ends_of_whole_lines(self._file, self.path)
            answers = _answers_in(self.path, len(ends), self.source.capabilities.served)
        except UsageError:
            self._release()
            raise
        self._kept = [0, *ends][sum(len(lines) for _, lines in answers)]  # bytes
        self._first = deque(lines for wave, lines in answers if not wave)
        self._later: dict[str | None, deque[list[Generation]]] = defaultdict(deque)
        for wave, lines in answers:
            if wave:
                self._later[lines[0].request_key].append(lines)
        self.extended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    @property
    def capabilities(self) -> Capabilities:
        return replace(self.source.capabilities, saved=False, served=False, local=False)

    def close(self) -> None:
        self._release()
        self.source.close()

    def generate(
        self, requests: Iterable[Request], *, concurrency: int | None = None
    ) -> Iterator[Generation]:
        waiting, wave = iter(requests), next(self._waves)
        for request in waiting:
            if not (saved := self._saved_answers(request, wave)):
                yield from self._fresh(chain([request], waiting), concurrency, wave)
                return
            self.resumed += len(saved)
            self._drafted |= any(line.drafted for line in saved)
            yield from saved

    def speculation_ran(self) -> bool | None:
        return self._drafted or self.source.speculation_ran()

    @property
    def unread(self) -> bool:
        """Whether the first call of `generate` has more saved lines to give."""
        return bool(self._first)

    def _saved_answers(self, request: Request, wave: int) -> list[Generation]:
        key = self._key(request)
        saved = self._later[key] if wave else self._first
        if saved and saved[0][0].request_key != key:
            raise UsageError(
                f"cannot resume {self.path}: its generation {self.resumed + 1} was made from "
                "another source, prompt, seed or setting"
            )
        return saved.popleft() if saved else []

    def _fresh(
        self, requests: Iterator[Request], concurrency: int | None, wave: int
    ) -> Iterator[Generation]:
        requests, to_send = tee(requests)
        generations = iter(self.source.generate(to_send, concurrency=concurrency))
        if is_served(self.source):
            concurrency = concurrency or self.source.options.concurrency
        for request in requests:
            keyed = {"request_key": self._key(request)}
            choices = range(outputs_of(request, self.source))
            lines = [next(generations).model_copy(update=keyed) for _ in choices]
            self._append(
                [
                    {"format_version": FORMAT_VERSION}
                    | line.model_dump(exclude_defaults=True)
                    | {"sent": describe_sent(request, line, concurrency, wave, choice)}
                    for choice, line in enumerate(lines)
                ]
            )
            yield from lines

    def _append(self, lines: Sequence[object]) -> None:
        text = "".join(json.dumps(line) + "\n" for line in lines)
        try:
            if not self.extended:
                self.extended = True
                self._file.truncate(self._kept)
                self._file.seek(max(self._kept - 1, 0))
                text = text if self._file.read(1) in (b"", b"\n") else "\n" + text
            self._file.write(text.encode())
            self._file.flush()
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from error

    def _key(self, request: Request) -> str:
        described = json.dumps([self.name, request.described()], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:16]


def outputs_of(request: Request, source: Source) -> int:
    """How many generations `source` gives for `request`."""
    return request.n if source.capabilities.served else 1


def _answers_in(path: Path, lines: int, served: bool) -> list[tuple[int, list[Generation]]]:
    """Each request's wave and generations, less a last request whose run was killed among them."""
    answers: list[tuple[int, list[Generation]]] = []
    whole = True
    for record in islice(read_records(path, read_lines(path)), lines):
        line = generation_from(record)
        sent = sent_in(record) if "sent" in record.value else None  # released lines have none
        if not (sent and sent.choice and answers):
            answers.append((sent.wave if sent else 0, []))
        answers[-1][1].append(line)
        whole = sent is None or not served or sent.choice + 1 == sent.request.n
    return answers if whole else answers[:-1]


def _locked(path: Path, resume: bool) -> BinaryIO:
    """The system drops the lock with the process, so a killed run blocks no other."""
    exists = UsageError(f"{path} exists; choose another name, or continue it with --resume")
    try:
        if path.exists() and not path.is_file():
            raise exists
        path.parent.mkdir(parents=True, exist_ok=True)
        file = open(path, "ab+")  # noqa: SIM115  (it stays open, to hold the lock)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise UsageError(f"another run is recording to {path}; choose another name") from None
    except OSError:  # some cluster file systems have no locks, and that is no reason to stop
        pass
    if path.stat().st_size and not resume:
        file.close()
        raise exists
    return file


def _release(file: BinaryIO, path: Path) -> None:
    with suppress(OSError), file:
        if not path.stat().st_size:  # a source that cannot start leaves no empty file in the way
            path.unlink()


def _ends_of_whole_lines(file: BinaryIO, path: Path) -> list[int]:
    """Where each generation ends. What a killed run left of its last line is not among them."""
    file.seek(0)
    ends, end = [], 0
    for line in file:
        end += len(line)
        if line.strip() and (line.endswith(b"\n") or _is_json(line)):
            ends.append(end)
        elif line.strip() and not line.startswith(_LINE_START[: len(line)]):
            raise UsageError(f"cannot resume {path}: it is not a recording")
    return ends


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
