"""Sending saved requests again, and saving those that a server died on."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from losscheck.auditing.options import AuditOptions
from losscheck.auditing.recording import recording
from losscheck.errors import SubjectError, UsageError
from losscheck.judges.results import Results
from losscheck.keywords import command_line
from losscheck.models.devices import dtype_name, resolve_dtype
from losscheck.models.loading import require_fit
from losscheck.serving.observed import note_speculation
from losscheck.subjects.recording import outputs_of
from losscheck.subjects.server import Server
from losscheck.subjects.source import Source
from losscheck.subjects.sources import Saved, is_saved, is_served
from losscheck.subjects.waves import Wave, load_waves


@contextmanager
def resent(source: Source, options: AuditOptions, results: Results) -> Iterator[Saved | None]:
    """Send the requests in `options.resend`, and yield a file of the answers, if any came."""
    if is_saved(source):
        raise UsageError("--resend is for a source that generates, not for a file")
    waves = load_waves(str(options.resend))
    requests = (request for wave in waves for request in wave.requests)
    for number, request in enumerate(requests, 1):
        if options.target and request.prompt_token_ids:
            where = f"request {number} of {options.resend}"
            require_fit(options.target.config, request.prompt_token_ids, [], where)
    with tempfile.TemporaryDirectory(prefix="losscheck-") as folder:
        path = options.record or Path(folder, "answers.jsonl")
        with recording(source, path, options, results) as recorded:
            total = sum(outputs_of(each, source) for wave in waves for each in wave.requests)
            answered = _send(waves, total, recorded, options, results)
        yield Saved(str(path), options.target, keep_failures=True) if answered else None


def _send(
    waves: Sequence[Wave], total: int, source: Source, options: AuditOptions, results: Results
) -> int:
    answered, problem, counts_drafts = 0, None, False
    most = options.concurrency
    try:
        for wave in waves:
            width = min(filter(None, (wave.concurrency, most)), default=None)
            if most and most < (wave.concurrency or 0):
                results.untested.append(
                    f"{wave.concurrency} requests at once, as saved: --concurrency allows {most}"
                )
            for line in source.generate(wave.requests, concurrency=width):
                answered, problem = answered + (not line.failure), problem or line.failure
                counts_drafts |= line.drafted is not None
                options.progress("Sending the requests again", answered, total)
    except SubjectError as error:
        problem = str(error)
    told = f"{answered:,} of the {total:,} outputs that {options.resend} asks for came back."
    if problem:  # these requests were picked for what they do, so none may go missing
        results.add("distribution", "error", f"{told} {problem}", scenario="source")
    else:
        results.notes.append(told)
        if not counts_drafts:  # otherwise the lines themselves tell
            note_speculation(source.speculation_ran(), results)
    return answered


@contextmanager
def saving_what_is_lost(
    sources: Sequence[Source | None], options: AuditOptions, results: Results
) -> Iterator[None]:
    """A server that stops answering is an error, whichever step it was in."""
    servers = [source for source in sources if source and is_served(source)]
    broken = False
    try:
        yield
    except SubjectError:
        if not (broken := any(server.in_flight.lost for server in servers)):
            raise
    for server in servers:
        flight = server.in_flight
        if flight.lost and (broken or flight.gone or not results.sound):
            message = flight.save(partial(resend_command, server, options), options.folder)
            results.add("distribution", "error", message, scenario="server")


def resend_command(server: Server, options: AuditOptions, path: str) -> str:
    # A model that was handed over loaded can still be named by its folder.
    named = isinstance(options.model, str | Path) or (
        options.target and os.path.isdir(options.target.name)
    )
    flags = {
        "resend": path,
        "model": options.target.name if options.target and named else None,
        **options.loading.flags(),
        "dtype": options.dtype and dtype_name(resolve_dtype(options.dtype)),
        "logit_tolerance": options.logit_tolerance,
        "chat": options.chat,
        "served_model": options.server.model,
        "api_key_env": options.server.key_variable,
    }
    return command_line(["audit", server.name], flags)
