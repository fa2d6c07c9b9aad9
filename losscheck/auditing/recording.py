"""An audit's recording, and how much of its verdict rests on old tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from losscheck.auditing.options import AuditOptions, Results
from losscheck.subjects.recording import Recorded
from losscheck.subjects.source import Source


@contextmanager
def recording(
    source: Source, path: str | Path | None, options: AuditOptions, results: Results
) -> Iterator[Source]:
    """`source`, with its generations kept in `path` if that is given."""
    if not path:
        yield source
        return
    recorded = Recorded(source, path, resume=options.resume)
    before = recorded.path.stat() if recorded.path.exists() else None
    try:
        yield recorded
    finally:
        if before and recorded.resumed:
            when = f"{datetime.fromtimestamp(before.st_mtime):%Y-%m-%d %H:%M}"
            finished = recorded.path.stat().st_size == before.st_size
            results.notes.append(
                f"The tokens are old: all {recorded.resumed:,} generations come from the finished "
                f"recording {path}, last written {when}. None was drawn from the subject as it is "
                "now. To draw afresh, leave out --resume and record to another file."
                if finished
                else f"The first {recorded.resumed:,} generations are old: they come from the "
                f"recording {path}, last written {when}."
            )
