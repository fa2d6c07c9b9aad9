"""Auditing lines that a benchmark holds in memory."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import losscheck
from losscheck.transcript import Generation, write_transcript


def audit_lines(lines: Iterable[Generation], **options: Any) -> losscheck.Report:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "lines.jsonl")
        write_transcript(path, lines)
        return losscheck.audit(path, **options)
