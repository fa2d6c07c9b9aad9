"""The report of one run."""

import math
import platform
import sys
from typing import Any

from pydantic import Field, JsonValue, computed_field

from losscheck import __version__
from losscheck.report.coverage import Coverage, verdict_of
from losscheck.report.divergence import Divergence
from losscheck.report.exhibits import Record
from losscheck.report.findings import EXIT_CODES, Finding, Verdict
from losscheck.report.text import as_text

SCHEMA_VERSION = 1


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
    coverage: list[Coverage] = []
    untested: list[str] = []  # what was not covered, and why
    notes: list[str] = []  # what the verdict rests on: allowances, conventions, server behaviour
    engine: str | None = None  # the subject's, where it tells; in `diagnose`, the candidate's
    engine_version: str | None = None
    acceptance_rate: float | None = None  # of the draft tokens, where the subject counts them
    strict: bool = False
    options: dict[str, JsonValue] = {}
    environment: dict[str, str] = Field(default_factory=environment)
    seconds: float = 0.0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings, self.coverage, self.strict)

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
        from losscheck.report.screen import screen  # which reads reports

        return as_text(screen(self))

    def __repr__(self) -> str:
        return f"<Report {self.verdict}: {self.subject}, {len(self.findings)} findings>"
