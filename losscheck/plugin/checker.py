"""What the `losscheck_check` fixture gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

import losscheck
from losscheck.plugin import records

if TYPE_CHECKING:
    from losscheck.report import Report


@dataclass(frozen=True)
class Checker:
    """The checks, set up from the command line. Each records its report, asserts and returns it."""

    item: pytest.Item | None = None  # the running test; without one, nothing is recorded

    def __call__(self, function: Callable[..., Any], /, **options: Any) -> "Report":
        """Check a subject of any kind, which follows from its parameters."""
        __tracebackhide__ = True
        from losscheck.checks.kinds import check

        return self._run(check, function, **options)

    def decoder(self, function: Callable[..., Any], /, **options: Any) -> "Report":
        __tracebackhide__ = True
        return self._run(losscheck.check_decoder, function, **options)

    def verifier(self, function: Callable[..., Any], /, **options: Any) -> "Report":
        __tracebackhide__ = True
        return self._run(losscheck.check_verifier, function, **options)

    def tree_verifier(self, function: Callable[..., Any], /, **options: Any) -> "Report":
        __tracebackhide__ = True
        return self._run(losscheck.check_tree_verifier, function, **options)

    def sampler(self, function: Callable[..., Any], /, **options: Any) -> "Report":
        __tracebackhide__ = True
        return self._run(losscheck.check_sampler, function, **options)

    def ranks(self, *functions: Callable[..., Any], **options: Any) -> "Report":
        __tracebackhide__ = True
        return self._run(losscheck.check_ranks, *functions, **options)

    check_decoder = decoder
    check_verifier = verifier
    check_tree_verifier = tree_verifier
    check_sampler = sampler
    check_ranks = ranks

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that the command line sets, for a check that a test calls itself."""
        if self.item is None:
            return {}
        option = self.item.config.getoption
        return {"seed": option("losscheck_seed"), "device": option("losscheck_device")}

    def record(self, report: "Report") -> "Report":
        """Add `report` to the run's report and to the JUnit output. Asserts nothing."""
        records.add(self.item, records.Record(report.to_dict()))
        return report

    def _run(self, check: Callable[..., "Report"], /, *subjects: Any, **options: Any) -> "Report":
        __tracebackhide__ = True
        report = self.record(check(*subjects, **self.options | options))
        report.assert_passed()
        return report
