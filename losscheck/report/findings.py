"""What one check found in one scenario."""

from collections.abc import Iterable
from typing import Literal

from pydantic import JsonValue

from losscheck.report.exhibits import Chart, Record, Table

Verdict = Literal["pass", "fail", "inconclusive", "error"]
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "error": 2, "inconclusive": 3}
CHECK_NAMES = (
    "distribution",
    "support",
    "greedy",
    "length",
    "stopping",
    "seeding",
    "batching",
    "logprobs",
    "ranks",
)


class Witness(Record):
    """The smallest example of a fault: after this prefix, this token."""

    prompt: list[int] = []
    prefix: list[int] = []
    token: int | None = None
    expected: float | None = None
    observed: float | None = None


class Finding(Record):
    """What one check found in one scenario."""

    check: str
    verdict: Verdict | Literal["warning"]
    message: str
    scenario: str = ""
    method: Literal["exact", "sample"] | None = None
    cause: str | None = None  # the known fault that fits, where one does
    witness: Witness | None = None
    replay: str | None = None  # a shell command, or a Python call if the subject has no file
    details: dict[str, JsonValue] = {}
    tables: list[Table] = []
    charts: list[Chart] = []

    @property
    def label(self) -> str:
        """The name that `only` and `skip` match."""
        return f"{self.check}[{self.scenario}]" if self.scenario else self.check


def worst(verdicts: Iterable[str]) -> Verdict:
    """The verdict that outranks the others. With no verdict at all, nothing was shown."""
    seen = set(verdicts)
    ranked: tuple[Verdict, ...] = ("fail", "error", "inconclusive", "pass")
    return next((verdict for verdict in ranked if verdict in seen), "inconclusive")
