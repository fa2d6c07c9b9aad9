"""Which requests a server held when it stopped answering."""

import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

from losscheck.errors import SubjectError, UsageError
from losscheck.subjects.http import Failed, Unreachable
from losscheck.subjects.source import Request
from losscheck.subjects.waves import Wave, save_waves


class InFlight:
    """Any number of threads may share one."""

    def __init__(self) -> None:
        self.lost: list[Request] = []  # open at the first failure that no answer has followed
        self.error: SubjectError | None = None  # the latest failure since then
        self._open: dict[object, Request] = {}
        self._lock = Lock()

    @property
    def gone(self) -> bool:
        """Whether the server has stopped listening."""
        return isinstance(self.error, Unreachable)

    @contextmanager
    def holding(self, request: Request) -> Iterator[None]:
        """Wraps the sending of one request, with its retries."""
        with self._lock:
            ticket, earlier_loss = object(), self.lost
            self._open[ticket] = request
        try:
            yield
        except (Failed, Unreachable) as error:
            with self._lock:
                self.lost, self.error = self.lost or list(self._open.values()), error
            raise
        else:
            with self._lock:
                if self.lost is earlier_loss:  # only a later request shows that the server lives
                    self.lost, self.error = [], None
        finally:
            with self._lock:
                del self._open[ticket]

    def save(
        self,
        url: str,
        flags: Mapping[str, object],
        folder: Path | None = None,
        command: str = "audit",
    ) -> str:
        """Save the lost requests in a new file. Say what happened, and how to send them again."""
        lost = self.lost
        what = (
            f"The {len(lost):,} requests in flight are" if lost[1:] else "The request in flight is"
        )
        told = f"The server stopped answering: {self.error}. {what}"
        try:
            descriptor, path = tempfile.mkstemp(".jsonl", "losscheck-in-flight-", folder)
            os.close(descriptor)
            save_waves(path, Wave(lost, len(lost)))
        except (OSError, UsageError) as error:
            return f"{told} not saved: {error}"
        words = ["losscheck", command, url, "--resend", path]
        for flag, value in flags.items():
            if value is not None and value is not False:
                words += [flag] if value is True else [flag, str(value)]
        return f"{told} saved. Restart the server, and resend with: {shlex.join(words)}"
