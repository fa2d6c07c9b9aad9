"""Refusing, before the long work, an output file that cannot or must not be written."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from pathlib import Path

from losscheck.cli.common import STDOUT
from losscheck.errors import UsageError

_MODEL_FILES = ("*config.json", "*token*", "vocab*", "merges.txt", "*.safetensors*", "*.bin")


def check_outputs(outputs: Mapping[str, Path], arguments: Iterable[object]) -> None:
    """`outputs` maps a flag to its path; `arguments` are the values of all the other flags."""
    for (flag, path), (other_flag, other) in combinations(outputs.items(), 2):
        if _same_file(path, other):
            raise UsageError(f"{flag} and {other_flag} both name {path}")
    inputs = list(_files_named(arguments))
    for flag, path in outputs.items():
        if path == STDOUT:
            continue
        if any(_same_file(path, file) for file in inputs):
            raise UsageError(f"{flag} {path} would overwrite a file that this command uses")
        if problem := _why_unwritable(path):
            raise UsageError(f"cannot write {flag} {path}: {problem}")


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


def _why_unwritable(path: Path) -> str | None:
    try:
        if path.is_dir():
            return "it is a folder"
        if path.exists() and not os.access(path, os.W_OK):
            return "it is read-only"
        if path.is_file() or not path.exists():
            folder = next(folder for folder in path.resolve().parents if folder.exists())
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error.strerror
    return None
