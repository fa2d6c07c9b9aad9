"""A subject's exception in words, without losscheck's own frames."""

import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from losscheck.errors import SubjectError

_CALLERS = (
    *("losscheck.checks.", "losscheck.exact.", "importlib."),
    *(f"losscheck.subjects.{name}" for name in ("function", "local", "vllm_offline")),
)
_FRAMES = 12  # of a traceback, the innermost


def describe_exception(error: BaseException) -> str:
    """The exception in one line, with the innermost place outside installed libraries."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = str(Path(__file__).parents[1])
    own = [
        frame
        for frame in frames
        if "site-packages" not in frame.filename and not frame.filename.startswith((ours, "<"))
    ]
    place = f" ({Path(own[-1].filename).name}:{own[-1].lineno} in {own[-1].name})" if own else ""
    return f"{_one_line(error)}{place}"


def with_traceback(message: str, error: BaseException) -> str:
    """`message`, and under it the traceback of the subject's exception behind `error`."""
    cause: BaseException | None = error
    while isinstance(cause, SubjectError):
        cause = cause.__cause__
    parts: list[str] = []
    while cause is not None and len(parts) < 3:  # the exception, and what it was raised from
        frames = traceback.StackSummary.extract(list(_subjects_frames(cause))[-_FRAMES:])
        if frames:
            stack = "".join(frames.format())
            parts.insert(0, f"Traceback (most recent call last):\n{stack}{_one_line(cause)}")
        cause = cause.__cause__
    return "\n".join([message, "\nThat caused:\n".join(parts)]).rstrip()


def describe_crash(what: str, error: BaseException) -> str:
    return with_traceback(f"{what} raised {describe_exception(error)}", error)


def _one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _subjects_frames(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith(_CALLERS):
            yield frame, line
