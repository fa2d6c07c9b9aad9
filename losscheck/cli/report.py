"""`losscheck report`: render a saved report again."""

from pathlib import Path
from typing import Annotated

import typer

from losscheck.cli.common import Html, Json, Junit, Strict, Verbose, finish, option, show


def report(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What --json saved.")],
    against: Annotated[
        Path | None, option("FILE", "An earlier report: list what changed since then.")
    ] = None,
    markdown: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save it as Markdown, for a bug report; - prints it."),
    ] = None,
    json: Json = None,
    html: Html = None,
    junit: Junit = None,
    verbose: Verbose = False,
    strict: Strict = False,
) -> None:
    """Show a saved JSON report again, convert it, or compare it with an earlier one.

    The exit code is that of the report's verdict. With --against, it is 1 if anything got worse,
    and otherwise 0.
    """
    from losscheck.render import read_report, to_terminal
    from losscheck.render.changes import changes, describe_changes

    new, *earlier = (
        saved.model_copy(update={"strict": strict or saved.strict})
        for saved in map(read_report, [file, against] if against else [file])
    )
    if not earlier:
        finish(new, context.params)
    whole = f"\n{to_terminal(new, verbose=True)}" if verbose else ""
    show(new, context.params, describe_changes(new, *earlier) + whole)
    worse = any(change.direction == "worse" for change in changes(new, *earlier))
    raise typer.Exit(1 if worse else 0)
