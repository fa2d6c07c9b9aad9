"""The flags, the progress display and the ending that every command shares.

Nothing slow is imported at the top of a module in this package: `--help` loads them all.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TextIO

import typer

from losscheck.files import write_atomically

if TYPE_CHECKING:
    from losscheck.report import Report

STDOUT = Path("-")

Json = Annotated[
    Path | None,
    typer.Option("--json", metavar="FILE", help="Save the report as JSON; - prints it."),
]
Html = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", help="Save the report as one self-contained page."),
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

Track = Callable[[str, int, int | None], None]


def option(metavar: str, help: str, *names: str) -> Any:
    """A flag that takes a value."""
    return typer.Option(*names, metavar=metavar, help=help)


@contextmanager
def progress() -> Iterator[Track]:
    """Yield `track(description, done, total)`, which draws one bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda description, done, total: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    from losscheck.report import printable

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("Starting", total=None)

        def track(description: str, done: int, total: int | None) -> None:
            bar.update(task, description=printable(description), completed=done, total=total)

        yield track


def finish(
    report: "Report",
    json: Path | None = None,
    html: Path | None = None,
    markdown: Path | None = None,
) -> NoReturn:
    """Print the report, save it where asked, and exit with the code of its verdict."""
    from losscheck import render

    # Printed first, so that a full disk does not lose it.
    screen = sys.stderr if STDOUT in (json, html, markdown) else sys.stdout
    _emit(render.to_terminal(report, screen), screen)
    for path, to_text in (
        (json, render.to_json),
        (html, render.to_html),
        (markdown, render.to_markdown),
    ):
        if path == STDOUT:
            _emit(to_text(report), sys.stdout)
        elif path:
            write_atomically(path, to_text(report))
    raise typer.Exit(report.exit_code)


def _emit(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:  # `| head` must not change the exit code
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
