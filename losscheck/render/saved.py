"""A report as a JSON file, and back."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from losscheck.errors import UsageError
from losscheck.report import SCHEMA_VERSION, Report

MAX_BYTES = 256 * 2**20  # parsed, a file takes about ten times its size in memory


def to_json(report: Report) -> str:
    return json.dumps(report.to_dict(), indent=2) + "\n"


def why_unwritable(path: Path) -> str | None:
    """What would stop a report from being saved at `path`, if anything."""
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


def read_report(path: str | Path) -> Report:
    """The report saved at `path` by this release or an earlier one."""
    body = _read_json(Path(path))
    if not isinstance(body, dict) or "schema_version" not in body:
        raise UsageError(f"{path} is not a losscheck report: it has no schema_version")
    if body["schema_version"] not in range(1, SCHEMA_VERSION + 1):
        raise UsageError(
            f"{path} has schema_version {body['schema_version']!r}, and this release of "
            f"losscheck reads up to {SCHEMA_VERSION}"
        )
    try:
        report = Report.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise UsageError(f"{path} is not a valid report: {place}: {first['msg']}") from error
    if body.get("verdict", report.verdict) != report.verdict:
        raise UsageError(
            f"{path} gives the verdict {body['verdict']!r}, but its findings give "
            f"{report.verdict!r}"
        )
    return report


def _read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            too_long = path.stat().st_size > MAX_BYTES
            data = b"" if too_long else file.read(MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if too_long or len(data) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a report")
    try:
        return json.loads(data)  # from bytes, it allows for a byte order mark and UTF-16
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a JSON report: {error}") from error
