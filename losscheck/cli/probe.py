"""`losscheck probe`: write a tiny checkpoint for an engine to serve."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from losscheck.cli.common import emit, option


def probe(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write in.")],
    family: Annotated[
        str,
        option(
            "FAMILY", "attention, window, hybrid (with an MTP head), moe or eagle3.", "--family"
        ),
    ] = "attention",
) -> None:
    """Write a tiny target and draft, and print how to serve them.

    Both are written as safetensors and as GGUF. Other files in DIR are left alone.
    """
    from losscheck.probes import write_probe
    from losscheck.probes.commands import serving_commands
    from losscheck.report import printable

    written = write_probe(directory, family)
    folder = shlex.quote(str(written.directory))
    lines = [f"Wrote the {family} probe to {folder}. Serve it with one of these.", ""]
    for title, command in serving_commands(written).items():
        lines += [f"# {title}", command]
    lines += ["", "Then check the server:", f"losscheck check URL --probe {folder}"]
    emit("\n".join(map(printable, lines)) + "\n")
