"""`losscheck report`: render a saved report again."""

from pathlib import Path
from typing import Annotated

import typer

from losscheck.cli.common import Html, Json, Strict, finish


def report(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What --json saved.")],
    markdown: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save it as Markdown, for a bug report; - prints it."),
    ] = None,
    json: Json = None,
    html: Html = None,
    strict: Strict = False,
) -> None:
    """Show a saved JSON report again, or convert it.

    The exit code is that of the report's verdict.
    """
    from losscheck.render import read_report

    saved = read_report(file)
    finish(saved.model_copy(update={"strict": strict or saved.strict}), json, html, markdown)
