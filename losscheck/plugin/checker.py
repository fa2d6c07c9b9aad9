"""What the `losscheck_check` fixture gives."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, ParamSpec

import pytest

import losscheck
from losscheck.keywords import Progress, given, names_its_keywords
from losscheck.plugin import records
from losscheck.plugin.replays import replayed_by

if TYPE_CHECKING:
    import torch

    from losscheck.report import Report

P = ParamSpec("P")


class _Asserting(Generic[P]):
    """A check as a method of `Checker`, with its own signature. It is imported on first use."""

    def __init__(self, load: Callable[[], Callable[P, "Report"]], runs_here: bool = True) -> None:
        self._load, self._runs_here = load, runs_here

    def __get__(self, checker: "Checker", owner: type | None = None) -> Callable[P, "Report"]:
        check = self._load()

        @functools.wraps(check)
        def asserting(*args: P.args, **kwargs: P.kwargs) -> "Report":
            __tracebackhide__ = True
            return checker._run(check, args, kwargs, self._runs_here)

        return asserting


@dataclass(frozen=True)
class Checker:
    """The checks, set up from the command line. Each records its report, asserts and returns it."""

    item: pytest.Item | None = None  # the running test; without one, nothing is recorded

    decoder = check_decoder = _Asserting(lambda: losscheck.check_decoder)
    verifier = check_verifier = _Asserting(lambda: losscheck.check_verifier)
    tree_verifier = check_tree_verifier = _Asserting(lambda: losscheck.check_tree_verifier)
    sampler = check_sampler = _Asserting(lambda: losscheck.check_sampler)
    server = check_server = _Asserting(lambda: losscheck.check_server, runs_here=False)
    ranks = check_ranks = _Asserting(lambda: losscheck.check_ranks)

    @names_its_keywords
    def __call__(
        self,
        function: Callable[..., Any],
        /,
        *,
        seed: int | None = None,
        alpha: float | None = None,
        tolerance: float | None = None,
        resolution: float | None = None,
        dtype: "str | torch.dtype | None" = None,
        device: "str | torch.device | None" = None,
        method: str | None = None,
        only: str | Sequence[str] | None = None,
        skip: str | Sequence[str] | None = None,
        strict: bool | None = None,
        fail_fast: bool | None = None,
        max_samples: int | None = None,
        shard: tuple[int, int] | None = None,
        timeout: float | None = None,
        workers: int | None = None,
        progress: Progress | None = None,
        order: str | None = None,
        greedy: bool | None = None,
        baseline: Callable[..., Any] | None = None,
        families: str | Sequence[str] | None = None,
        reserved_ids: Sequence[int] | None = None,
        smaller_draft: bool | None = None,
        settings: Sequence[str] | None = None,
        batched: bool | None = None,
        children: str | None = None,
        against: Callable[..., Any] | None = None,
    ) -> "Report":
        """Check a subject of any kind, which follows from its parameters.

        A keyword left at None has the default of that kind's check.
        """
        __tracebackhide__ = True
        options = given(locals(), "self", "function")
        from losscheck.checks.kinds import check

        return self._run(check, [function], options)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that the command line sets, for a check that a test calls itself."""
        if self.item is None:
            return {}
        option = self.item.config.getoption
        return {"seed": option("losscheck_seed"), "device": option("losscheck_device")}

    def record(self, report: "Report") -> "Report":
        """Add `report` to the run's report and to the JUnit output. Asserts nothing."""
        records.add(self.item, records.SavedResult(report.to_dict()))
        return report

    def replayable(self, report: "Report") -> "Report":
        return replayed_by(self.item.nodeid, report) if self.item else report

    def _run(
        self,
        check: Callable[..., "Report"],
        subjects: Sequence[Any],
        options: dict[str, Any],
        runs_here: bool = True,
    ) -> "Report":
        __tracebackhide__ = True
        shared = self.options if runs_here else given(self.options, "device")
        report = self.record(self.replayable(check(*subjects, **shared | options)))
        report.assert_passed()
        return report
