"""Findings, and the report that holds them."""

import math
import platform
import sys
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field, JsonValue, computed_field

from losscheck import __version__
from losscheck.report.divergence import Divergence
from losscheck.report.exhibits import Chart, Record, Table

SCHEMA_VERSION = 1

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


def environment() -> dict[str, str]:
    """The versions in use, of the libraries that this process has loaded."""
    versions = {
        "losscheck": __version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
    }
    for name in ("torch", "transformers", "numpy", "scipy"):
        if name in sys.modules:
            versions[name] = str(sys.modules[name].__version__)
    return versions


def _strict_json(value: Any) -> Any:
    """`value` with its infinities and NaNs spelled out, and its text valid as UTF-8."""
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict_json(item) for item in value]
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return float(value) if isinstance(value, float) else value


class Report(Record):
    schema_version: int = SCHEMA_VERSION
    kind: str  # "decoder", "verifier", "diagnose", "audit", ...
    subject: str
    findings: list[Finding]
    divergences: list[Divergence] = []
    untested: list[str] = []  # what was not covered, and why
    notes: list[str] = []  # what the verdict rests on: allowances, conventions, server behaviour
    strict: bool = False
    options: dict[str, JsonValue] = {}
    environment: dict[str, str] = Field(default_factory=environment)
    seconds: float = 0.0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        warning = "fail" if self.strict else "warning"
        return worst(warning if f.verdict == "warning" else f.verdict for f in self.findings)

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        body = _strict_json(self.model_dump())
        return {"schema_version": self.schema_version, "verdict": self.verdict} | body

    def assert_passed(self) -> None:
        """Raise AssertionError, with the findings, on any verdict but "pass"."""
        __tracebackhide__ = True
        if self.verdict != "pass":
            raise AssertionError(str(self))

    def __str__(self) -> str:
        from losscheck.report.text import describe

        return describe(self)

    def __repr__(self) -> str:
        return f"<Report {self.verdict}: {self.subject}, {len(self.findings)} findings>"
