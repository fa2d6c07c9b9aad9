"""The calls of a subject in one scenario: how they are counted, and which of them it declines."""

import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from losscheck.errors import SubjectError
from losscheck.exact.compat import raise_statement
from losscheck.settings import Settings
from losscheck.subjects.function import Subject
from losscheck.subjects.tracebacks import describe_exception

PROMISED_POSITIONS = 512  # a subject may rely on a prompt and its output fitting in so many

_SAMPLING_ONLY = ("temperature", "top_k", "top_p", "min_p")  # these do nothing to a greedy token

Watch = Callable[[int | None], None]
"""Told the positions of each call as it begins, and None as it ends."""


class Declined(NotImplementedError):
    """The subject does not take this input. The message says so, and why."""


class Input(NamedTuple):
    """What a call is given, as far as a subject could decline it."""

    kind: Hashable  # equal for calls that differ only by chance, and in their number of rows
    rows: int
    positions: int = 0


@dataclass
class Calls:
    """What a scenario's calls have come to. The parts of a scenario share one."""

    watch: Watch = lambda positions: None
    answered: int = 0
    tokens: int = 0  # those judged
    tokens_needed: int = 0
    longest_prompt: int = 0
    longest_output: int = 0
    settings: dict[str, None] = field(default_factory=dict)
    most_rows: dict[Hashable, int] = field(default_factory=dict)  # answered, for each kind of input
    changed_input: str | None = None  # the first sign that the subject works in place
    drafted: bool | None = None  # None if the subject names no draft
    notes: dict[str, None] = field(default_factory=dict)
    cases: dict[int, Any] = field(default_factory=dict)  # those answered, by id, to explain a fail

    def make(
        self, subject: Subject, arguments: Mapping[str, Any], describe: Callable[[], str], of: Input
    ) -> Any:
        """Call the subject. A crash becomes a SubjectError that says what it was given."""
        self.watch(of.positions)
        try:
            result = subject(arguments)
        except (Exception, SystemExit) as error:
            problem = f"{describe()} raised {describe_exception(error)}"
            if _declines(subject, error):
                if self.most_rows.get(of.kind, 0) < of.rows:
                    reason = str(error) or "NotImplementedError"
                    raise Declined(f"the subject declined it ({reason})") from error
                problem += ". It had answered such an input, so that declines nothing"
            elif of.positions > PROMISED_POSITIONS:
                self.notes[too_long(f"raised {describe_exception(error)}")] = None
                raise Declined(BEYOND_PROMISE) from error
            raise SubjectError(problem) from error
        finally:
            self.watch(None)
        self.answered += 1
        self.most_rows[of.kind] = max(self.most_rows.get(of.kind, 0), of.rows)
        return result

    def reached(self, settings: Settings, prompt: int = 0, output: int = 0) -> None:
        """Note the settings and the lengths of an answer."""
        self.longest_prompt = max(self.longest_prompt, prompt)
        self.longest_output = max(self.longest_output, output)
        names = list(settings.active())
        if settings.greedy:
            names = ["greedy", *(name for name in names if name not in _SAMPLING_ONLY)]
        self.settings |= dict.fromkeys(names)


BEYOND_PROMISE = f"the subject crashes beyond {PROMISED_POSITIONS} positions"


def too_long(crash: str) -> str:
    return f"Beyond the {PROMISED_POSITIONS} positions that it must take, the subject {crash}."


def _declines(subject: Subject, error: BaseException) -> bool:
    """Whether `error` is a `raise NotImplementedError` in the subject's own code.

    torch raises the same for a wrong dtype or a missing kernel, and that is a crash.
    """
    statement = raise_statement(error) if isinstance(error, NotImplementedError) else None
    if statement is None:
        return False
    module = statement.tb_frame.f_globals.get("__name__", "")
    package = module.partition(".")[0]
    if package == "losscheck":
        return module.startswith("losscheck.subjects.")  # the adapters that are subjects themselves
    if package == "torch":  # wherever it lies, and also if it has wrapped the subject
        return False
    folders = Path(statement.tb_frame.f_code.co_filename).parts
    installed = "site-packages" in folders or "dist-packages" in folders
    library = installed or package in sys.stdlib_module_names
    return not library or package == subject.package
