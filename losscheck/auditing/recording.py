"""An audit's recording, and how much of its verdict rests on old tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from losscheck.auditing.options import AuditOptions
from losscheck.judges.results import Results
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
    when = f"{datetime.fromtimestamp(recorded.path.stat().st_mtime):%Y-%m-%d %H:%M}"
    try:
        with recorded:
            yield recorded
    finally:
        if recorded.resumed:
            results.notes.append(
                f"The tokens are old: all {recorded.resumed:,} generations come from the "
                f"recording {path}, last written {when}. None was drawn from the subject as it is "
                "now. To draw afresh, leave out --resume and record to another file."
                if not recorded.extended
                else f"{recorded.resumed:,} generations are old: they come from the "
                f"recording {path}, last written {when}."
            )
