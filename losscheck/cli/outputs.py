"""Refusing, before the long work, an output file that cannot or must not be written."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from pathlib import Path

from losscheck.cli.common import STDOUT
from losscheck.errors import UsageError

_MODEL_FILES = ("*config.json", "*token*", "vocab*", "merges.txt", "*.safetensors*", "*.bin")


def check_outputs(outputs: Mapping[str, Path], arguments: Iterable[object]) -> None:
    """`outputs` maps a flag to its path; `arguments` are the values of all the other flags."""
    from losscheck.render.saved import why_unwritable

    for (flag, path), (other_flag, other) in combinations(outputs.items(), 2):
        if _same_file(path, other):
            raise UsageError(f"{flag} and {other_flag} both name {path}")
    inputs = list(_files_named(arguments))
    for flag, path in outputs.items():
        if path == STDOUT:
            continue
        if any(_same_file(path, file) for file in inputs):
            raise UsageError(f"{flag} {path} would overwrite a file that this command uses")
        if problem := why_unwritable(path):
            raise UsageError(f"cannot write {flag} {path}: {problem}")


def anchored(path: Path) -> Path:
    """The same file, whichever folder a subject moves to and wherever descriptor 1 leads."""
    return STDOUT if path in (STDOUT, Path("/dev/stdout"), Path("/dev/fd/1")) else path.absolute()


def _files_named(arguments: Iterable[object]) -> Iterator[Path]:
    for value in arguments:
        if isinstance(value, list | tuple):
            yield from _files_named(value)
        elif isinstance(value, str | Path) and value and "\0" not in str(value):
            file, _, _ = str(value).rpartition(":")
            if file.endswith(".py"):
                yield Path(file)
            elif os.path.isdir(value):
                yield from (file for names in _MODEL_FILES for file in Path(value).glob(names))
            elif os.path.exists(value) or Path(value).suffix:
                yield Path(value)


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other) and one.is_file()  # /dev/null may be named twice
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
