"""From a SOURCE on the command line to something that generates, or to what it once generated."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

from losscheck.errors import UsageError
from losscheck.models.loading import ModelCopies, is_causal_model
from losscheck.settings import Settings
from losscheck.subjects import asked
from losscheck.subjects.facts import DraftTally, EngineFacts
from losscheck.subjects.http import is_url
from losscheck.subjects.local import BUILT_IN, Local, is_local, open_local, open_model
from losscheck.subjects.padding import Padding, find_padding
from losscheck.subjects.saved import read_generations
from losscheck.subjects.server import Server, ServerOptions
from losscheck.subjects.source import Capabilities, Request, Source, with_defaults
from losscheck.subjects.token_ids import with_ids, with_spelled_ids
from losscheck.subjects.vllm_offline import OfflineVllm
from losscheck.transcript import Generation
from losscheck.transcript.file import tidy_settings
from losscheck.transcript.stated import unapplied


class Saved:
    """The generations in a file, with their ids filled in. It can be read any number of times."""

    def __init__(
        self,
        path: str,
        pair: ModelCopies | None = None,
        *,
        keep_failures: bool = False,
        names: Mapping[str, str] | None = None,
    ) -> None:
        self._names = names
        self.name, self._pair, self._keep_failures = path, pair, keep_failures
        self._engines: set[str] = set()
        self._tally = DraftTally()  # of the last reading that reached the end
        self.unknown_defaults: set[str] = set()  # the settings left to a model's generation config
        self._piped = None if Path(path).is_file() else list(self._read())

    capabilities = Capabilities(saved=True)

    def generate(
        self, requests: Iterable[Request], *, concurrency: int | None = None
    ) -> Iterator[Generation]:
        """For each request the line with its prompt and settings, or a failure if there is none."""
        lines = {
            _question(line): line
            for line in self
            if "temperature" in line.settings and not unapplied(line)
        }
        for request in requests:
            lacking = Generation(
                prompt_token_ids=request.prompt_token_ids,
                prompt=request.prompt,
                settings=request.settings.to_dict(),
                failure=f"{self.name} holds no answer to this request",
            )
            yield lines.get(_question(lacking), lacking)

    def speculation_ran(self) -> bool | None:
        counts = [line.drafted for line in self._lines() if line.drafted is not None]
        return any(counts) if counts else None

    def engine_facts(self) -> EngineFacts:
        return EngineFacts(acceptance_rate=self._tally.rate)

    def close(self) -> None:
        return None

    def __iter__(self) -> Iterator[Generation]:
        return map(self.complete, self.as_written())

    def as_written(self, settings: Mapping[str, Any] | None = None) -> Iterator[Generation]:
        """The generations with only the ids that the file gives, less their padding.

        What a line leaves out comes from `settings`, or else from its engine's defaults.
        """
        for line in map(self.padding.removed, self._lines()):
            if settings:
                line = line.model_copy(update={"settings": {**settings, **line.settings}})
            self._engines.update(filter(None, [line.defaults_of]))
            self.unknown_defaults.update(asked.unknown_defaults(line, self._pair))
            if self._pair and line.text and line.token_ids and not line.masked:
                line = with_spelled_ids(line, self._pair.tokenizer)
            yield asked.with_defaults(line, self._pair)

    @cached_property
    def padding(self) -> Padding:
        return find_padding(self._lines, self._pair)

    def notes(self) -> list[str]:
        """What was done to the lines that the file does not say itself."""
        notes = []
        if parts := self.padding.describe():
            notes.append(f"Left out of {self.name} before judging: {' and '.join(parts)}.")
        return notes + [
            f"Where a request in {self.name} leaves a setting out, it has the default of {engine}."
            for engine in sorted(self._engines)
        ]

    def _lines(self) -> Iterator[Generation]:
        return self._read() if self._piped is None else iter(self._piped)

    def complete(self, generation: Generation) -> Generation:
        prompt = generation.prompt_token_ids
        has_prompt = prompt is not None and generation.prompt_token_count in (None, len(prompt))
        if has_prompt and generation.output_is_exact and generation.token_texts is None:
            return generation
        return with_ids(generation, self._pair.tokenizer if self._pair else None)

    def _read(self) -> Iterator[Generation]:
        lines = read_generations(self.name, keep_failures=self._keep_failures, names=self._names)
        tally = DraftTally()
        yield from map(tally.add, lines)
        self._tally = tally


def _question(line: Generation) -> str:
    prompt = line.prompt_token_ids or line.only_message or line.prompt
    return repr((prompt, tidy_settings(Settings.from_mapping(line.settings).active())))


def is_saved(source: Source) -> TypeGuard[Saved]:
    return source.capabilities.saved


def is_served(source: Source) -> TypeGuard[Server]:
    return source.capabilities.served


def runs_here(source: Source) -> TypeGuard[Local]:
    return source.capabilities.local


def open_source(
    spec: Any,
    pair: ModelCopies | None = None,
    *,
    server: ServerOptions | None = None,
    names: Mapping[str, str] | None = None,
    **local: Any,
) -> Source:
    """A server's URL, a built-in name, FILE.py:FUNCTION, a file of saved output, or an object.

    `names` has a file's names for fields, and `local` holds the options of `open_local`.
    """
    if not isinstance(spec, str | Path):
        return _in_memory(spec, pair, local)
    spec, server = str(spec), server or ServerOptions()
    if is_url(spec):
        return Server(spec, server, pair)
    if "://" in spec:
        raise UsageError("a server's URL must start with http:// or https://")
    if is_local(spec):
        if pair is None:
            raise UsageError(f"{spec} runs a model here, so it needs --model")
        return open_local(spec, pair, **local)
    if spec.endswith(".py"):
        raise UsageError(f"name the function to run, as {spec}:FUNCTION")
    if not _exists(spec):
        raise UsageError(
            f"no such file: {spec}. A source is a file of saved output, a server's URL, "
            f"FILE.py:FUNCTION, or one of: {', '.join(BUILT_IN)}"
        )
    return Saved(spec, pair, keep_failures=server.keep_failures, names=names)


def _in_memory(subject: Any, pair: ModelCopies | None, local: dict[str, Any]) -> Source:
    if hasattr(subject, "speculation_ran"):
        return with_defaults(subject)
    if hasattr(subject, "llm_engine"):
        return OfflineVllm(subject)
    if not callable(subject):
        raise UsageError(
            "a source is a path, a URL, a decoder function, a transformers model or a vllm.LLM, "
            f"not {type(subject).__name__}"
        )
    if pair is None:
        raise UsageError("a function is judged against a model, so it needs model=")
    if is_causal_model(subject):
        return open_model(subject, pair)
    return open_local(subject, pair, **local)


def _exists(path: str) -> bool:
    try:
        return bool(path) and Path(path).exists()
    except OSError:  # too long to be a name
        return False
