"""The flags, the progress display and the ending that every command shares.

Nothing slow is imported at the top of a module in this package: `--help` loads them all.
"""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TextIO

import typer

from losscheck.files import write_atomically
from losscheck.keywords import Progress, given

if TYPE_CHECKING:
    from losscheck.report import Report

STDOUT = Path("-")
OUTPUTS = ("json", "html", "markdown", "junit")  # the flags that name a file for the report

# Seconds between two lines of progress in a log: for a new step, and within one.
_NEW_STEP_PAUSE, _SAME_STEP_PAUSE = 1.0, 10.0

_stdout: ContextVar[TextIO] = ContextVar("stdout")

Json = Annotated[
    Path | None,
    typer.Option("--json", metavar="FILE", help="Save the report as JSON; - prints it."),
]
Html = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", help="Save the report as one self-contained page."),
]
Junit = Annotated[
    Path | None,
    typer.Option("--junit", metavar="FILE", help="Save the report as JUnit XML, for CI."),
]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Print every finding, table and note.")
]
Device = Annotated[
    str, typer.Option("--device", metavar="DEVICE", help="auto, cpu, cuda, cuda:1, ...")
]
Seed = Annotated[
    int, typer.Option("--seed", metavar="N", help="The same seed gives the same report.")
]
Alpha = Annotated[
    float,
    typer.Option("--alpha", metavar="X", help="The chance of a false fail, for the whole report."),
]
Strict = Annotated[bool, typer.Option("--strict", help="Let a warning fail the report.")]


def option(metavar: str, help: str, *names: str) -> Any:
    """A flag that takes a value."""
    return typer.Option(*names, metavar=metavar, help=help)


Model = Annotated[str | None, option("M", "The target: a hub name or a folder.")]
Draft = Annotated[str | None, option("D", "The draft: a hub name or a folder.")]
Revision = Annotated[str | None, option("REV", "The target's branch, tag or commit on the hub.")]
Adapter = Annotated[str | None, option("A", "A LoRA adapter for it: a hub name or a folder.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code that comes with the models.")
]
MaxMemory = Annotated[
    str | None, option("SIZE", "The most that weights may take on each device, such as 40GB.")
]
LogitTolerance = Annotated[
    float | None, option("X", "For quantised engines: the rounding to allow, in nats.")
]
Prompt = Annotated[list[str] | None, option("TEXT", "A prompt. Repeatable.")]
Prompts = Annotated[Path | None, option("FILE", "Prompts, one a line.")]
Chat = Annotated[bool, typer.Option("--chat", help="Make each prompt a user's message.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the files being recorded.")]
Resend = Annotated[
    Path | None, option("FILE", "Send a recording's requests again, with the same overlap.")
]
Resolution = Annotated[float | None, option("TV", "The total variation that a pass must rule out.")]
ServedModel = Annotated[str | None, option("NAME", "Servers: their name for the model.")]
ApiKeyEnv = Annotated[
    str | None, option("NAME", "Servers: the environment variable that holds the key.")
]
Timeout = Annotated[float, option("SECONDS", "Servers: the limit for one request.")]


def as_keywords(flags: Mapping[str, Any], *but: str) -> dict[str, Any]:
    """A command's `locals()`, as keywords of its function. Each flag has its keyword's name."""
    return given(flags, "context", "verbose", *OUTPUTS, *but)


@contextmanager
def reserved_stdout() -> Iterator[None]:
    """Send whatever is printed to stderr. Only `emit` reaches stdout."""
    token = _stdout.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _stdout.reset(token)


@contextmanager
def progress() -> Iterator[Progress]:
    """Yield `track(description, done, total)`: one bar on a terminal, and plain lines in a log."""
    if not sys.stderr.isatty():
        yield _plain_lines()
        return

    from rich.console import Console
    from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
    from rich.progress import Progress as Bar

    from losscheck.report import printable

    with Bar(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task("Starting", total=None)

        def track(description: str, done: int, total: int | None) -> None:
            bar.update(task, description=printable(description), completed=done, total=total)

        yield track


def _plain_lines() -> Progress:
    from losscheck.report import printable

    shown, shown_at = "", time.monotonic()

    def track(description: str, done: int, total: int | None) -> None:
        nonlocal shown, shown_at
        pause = _SAME_STEP_PAUSE if description == shown else _NEW_STEP_PAUSE
        if time.monotonic() - shown_at >= pause:
            shown, shown_at = description, time.monotonic()
            count = f": {min(done, total):,} of {total:,}" if total else ""
            emit(f"{printable(description)}{count}\n", sys.stderr)

    return track


def finish(report: "Report", flags: Mapping[str, Any]) -> NoReturn:
    """Show the report, and exit with the code of its verdict."""
    show(report, flags)
    raise typer.Exit(report.exit_code)


def show(report: "Report", flags: Mapping[str, Any], text: str | None = None) -> None:
    """Print `text`, by default the report, and save the report where the command's `flags` ask."""
    from losscheck import render

    outputs = {name: flags.get(name) for name in OUTPUTS}
    # Printed first, so that a full disk does not lose it.
    screen = sys.stderr if STDOUT in outputs.values() else _stdout.get()
    emit(text or render.to_terminal(report, screen, verbose=flags["verbose"]), screen)
    for name, path in outputs.items():
        to_text = getattr(render, f"to_{name}")
        if path == STDOUT:
            emit(to_text(report))
        elif path:
            write_atomically(path, to_text(report))


def emit(text: str, stream: TextIO | None = None) -> None:
    """Write to `stream`, or to the real stdout."""
    stream = stream or _stdout.get()
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:  # `| head` must not change the exit code
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
