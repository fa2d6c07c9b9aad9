"""Writing a source's generations to a transcript as they arrive, and resuming from one."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, tee
from pathlib import Path

from losscheck.errors import UsageError
from losscheck.subjects.source import Capabilities, Request, Source, with_defaults
from losscheck.transcript import Generation, read_transcript
from losscheck.transcript.file import append_line, open_transcript


class Recorded:
    """A source that first serves the lines already in `path`, then appends to it."""

    def __init__(self, source: Source, path: str | Path, *, resume: bool = False) -> None:
        self.source, self.name, self.path = with_defaults(source), source.name, Path(path)
        self.resumed = 0
        self._drafted = False
        self._saved: Iterator[Generation] = iter(())
        if resume and self.path.is_file():
            _drop_torn_line(self.path)
            self._saved = read_transcript(self.path)
        elif self.path.exists():
            raise UsageError(f"{path} exists; choose another name, or continue it with --resume")

    @property
    def capabilities(self) -> Capabilities:
        return replace(self.source.capabilities, saved=False, served=False, local=False)

    def close(self) -> None:
        self.source.close()

    def generate(
        self, requests: Iterable[Request], *, concurrency: int | None = None
    ) -> Iterator[Generation]:
        waiting = iter(requests)
        for request in waiting:
            if (saved := next(self._saved, None)) is None:
                yield from self._fresh(chain([request], waiting), concurrency)
                return
            self.resumed += 1
            if saved.request_key != self._key(request):
                raise UsageError(
                    f"cannot resume {self.path}: its generation {self.resumed} was made from "
                    "another source, prompt, seed or setting"
                )
            self._drafted |= bool(saved.drafted)
            yield saved

    def speculation_ran(self) -> bool | None:
        return self._drafted or self.source.speculation_ran()

    def _fresh(self, requests: Iterator[Request], concurrency: int | None) -> Iterator[Generation]:
        requests, to_send = tee(requests)
        generations = self.source.generate(to_send, concurrency=concurrency)
        first = next(generations)  # a source that cannot start leaves no empty file in the way
        with open_transcript(self.path, append=True) as file:
            for request, generation in zip(requests, chain([first], generations), strict=True):
                generation = generation.model_copy(update={"request_key": self._key(request)})
                append_line(file, generation)
                yield generation

    def _key(self, request: Request) -> str:
        described = json.dumps([self.name, request.described()], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:16]


def _drop_torn_line(path: Path) -> None:
    """Remove what a killed run left of its last line, and nothing that anyone else wrote."""
    try:
        with open(path, "rb+") as file:
            whole = 0
            for line in file:
                if line.endswith(b"\n"):
                    whole += len(line)
                elif line.startswith(b'{"format_version"'[: len(line)]):
                    file.truncate(whole)
                else:
                    raise UsageError(f"cannot resume {path}: it is not a recording")
    except OSError as error:
        raise UsageError(f"cannot resume {path}: {error.strerror}") from error
