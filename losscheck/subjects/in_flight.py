"""Which requests a server held when it stopped answering."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

from losscheck.errors import SubjectError, UsageError
from losscheck.subjects.http import Failed, Unreachable
from losscheck.subjects.source import Request
from losscheck.subjects.waves import Wave, save_in_new_file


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

    def save(self, resend: Callable[[str], str], folder: Path | None = None) -> str:
        """Save the lost requests in a new file, and say so. `resend` makes the command for it."""
        lost = self.lost
        what = (
            f"The {len(lost):,} requests in flight are" if lost[1:] else "The request in flight is"
        )
        told = f"The server stopped answering: {self.error}. {what}"
        try:
            path = save_in_new_file("in-flight", folder, Wave(lost, len(lost)))
        except UsageError as error:
            return f"{told} not saved: {error}"
        return f"{told} saved. Restart the server, and resend with: {resend(path)}"
