"""Writing a file so that a reader never sees half of it."""

import os
import uuid
from pathlib import Path

from losscheck.errors import UsageError


def write_atomically(path: str | Path, text: str) -> None:
    """Replace `path` with `text` in one step, making its folder if need be."""
    path = Path(path)
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_text(text, encoding="utf-8", errors="backslashreplace")
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
