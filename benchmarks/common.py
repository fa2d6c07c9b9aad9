"""Writing a report, with the command and the machine that made it."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from losscheck.files import write_atomically
from losscheck.report import environment

ROOT = Path(__file__).parents[1]


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def write_report(name: str, title: str, *sections: str, command: str | None = None) -> None:
    """Write reports/NAME.md. The command defaults to the benchmark of the same name."""
    command = command or f"python -m benchmarks.{name.replace('-', '_')}"
    versions = ", ".join(f"{key} {value}" for key, value in environment().items())
    origin = f"Rebuilt by `{command}`. Measured on {_processor()}; {versions}."
    text = "\n\n".join([f"# {title}", origin, *sections]) + "\n"
    write_atomically(ROOT / "reports" / f"{name}.md", text)
    print(text)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of {match[1] if match else platform.machine()}"
