"""What a judge returns, and what a command gathers for its report."""

from dataclasses import dataclass, field, fields
from typing import Any

from losscheck.report import Divergence, Finding
from losscheck.report.coverage import Coverage


@dataclass
class Results:
    """The parts of a report, which each step adds to."""

    findings: list[Finding] = field(default_factory=list)
    divergences: list[Divergence] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)

    def add(self, check: str, verdict: str, message: str, **more: Any) -> None:
        named = {"check": check, "verdict": verdict, "message": message}
        self.findings.append(Finding.model_validate(named | more))

    def extend(self, other: "Results") -> None:
        for part in fields(self):
            getattr(self, part.name).extend(getattr(other, part.name))

    def within(self, scenario: str) -> "Results":
        """With `scenario` added to the name of each part that has one."""
        if not scenario:
            return self

        def named(each: Any) -> Any:
            names = filter(None, [each.scenario, scenario])
            return each.model_copy(update={"scenario": ", ".join(names)})

        return Results(
            findings=list(map(named, self.findings)),
            divergences=list(map(named, self.divergences)),
            notes=self.notes,
            untested=[f"{item} ({scenario})" for item in self.untested],
            coverage=list(map(named, self.coverage)),
        )

    @property
    def sound(self) -> bool:
        """Whether the source still answers."""
        return all(finding.verdict != "error" for finding in self.findings)
