"""The `check` that a parametrised test receives."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any

import pytest

from losscheck.errors import UsageError
from losscheck.plugin import records, servers
from losscheck.plugin.checker import Checker
from losscheck.plugin.outcomes import outcome_of
from losscheck.plugin.records import Place, SavedResult

if TYPE_CHECKING:
    from losscheck.report import Report

Subject = Callable[..., Any] | str | PathLike[str]

AUDIT = "audit"  # the label of a transcript's one scenario
_LEFT_OUT = "left out by only or skip"


@dataclass(frozen=True, eq=False, repr=False)
class BoundScenario:
    """Calling it runs one scenario, or one shard of it."""

    subject: Subject
    label: str
    total: int  # the subject's number of scenarios
    options: Mapping[str, Any]
    expected_failures: Mapping[str, str]
    shard: tuple[int, int] | None = None
    checker: Checker = field(default_factory=Checker)
    _calls: Iterator[int] = field(default_factory=lambda: itertools.count(1), init=False)

    @property
    def id(self) -> str:
        return self.label + (f"-shard{self.shard[0] + 1}of{self.shard[1]}" if self.shard else "")

    def __repr__(self) -> str:
        return f"<check {self.id}>"

    def __call__(self, subject: Subject | None = None, /) -> "Report | None":
        """Assert and return the report. A shard has none: the controller judges them together."""
        __tracebackhide__ = True
        subject = self.subject if subject is None else subject
        options = {**self.checker.options, **self.options}
        if self.label != AUDIT:
            options["only"] = [self.label]
        if self.shard:
            self._gather(subject, options)
            return None
        report = self.checker.replayable(without_left_out(_run(subject, options)))
        records.add(self.checker.item, SavedResult(report.to_dict(), self._place()))
        outcome, text = outcome_of(report, self.label, self.expected_failures)
        if outcome == "failed":
            raise AssertionError(text)
        if outcome != "passed":
            (pytest.skip if outcome == "skipped" else pytest.xfail)(text)
        return report

    def _gather(self, subject: Subject, options: dict[str, Any]) -> None:
        if self.checker.item is None:
            raise UsageError("shards are merged by the losscheck plugin, which is not loaded")
        assert self.shard
        if callable(subject):
            from losscheck.checks.shards import check_shard

            evidence = check_shard(subject, shard=self.shard, **options)
        else:
            from losscheck.auditing.shards import audit_shard

            evidence = audit_shard(str(subject), shard=self.shard, **options)
        records.add(self.checker.item, SavedResult(evidence, self._place(), self.shard))

    def _place(self) -> Place:
        """A test may check several subjects in turn. Each call's evidence is judged apart."""
        test = self.checker.item.nodeid if self.checker.item else ""
        before, _, after = test.rpartition(self.id)
        if (call := next(self._calls)) > 1:
            after = f"-call{call}{after}"
        return Place(before, self.label, after, self.total, dict(self.expected_failures))


def without_left_out(report: "Report") -> "Report":
    """The other scenarios were left out of this call only: each has a test of its own."""
    untested = [item for item in report.untested if not item.endswith(_LEFT_OUT)]
    return report.model_copy(update={"untested": untested})


def _run(subject: Subject, options: dict[str, Any]) -> "Report":
    if callable(subject):
        from losscheck.checks import kinds

        return kinds.check(subject, **options)
    if servers.is_server(subject, options):
        return servers.check(str(subject), options)
    from losscheck.auditing import audit

    return audit(str(subject), **options)
