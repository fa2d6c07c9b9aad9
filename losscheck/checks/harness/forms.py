"""Rows in other forms than usual: not contiguous, or in bfloat16.

A kernel may rely on contiguous float32, and could read out of bounds on anything else. Code that
can be enumerated is plain torch or numpy, where only a path of its own can treat them differently.
So only such code gets them, and nothing but a wrong distribution is held against it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from losscheck.checks.harness.calls import Declined
from losscheck.checks.harness.run import Run, RunOptions, Scenario
from losscheck.checks.harness.triggers import trial_run, with_cause
from losscheck.errors import SubjectError
from losscheck.report import Finding

Judge = Callable[[Run], Iterable[Finding]]

_CHECKS = ("distribution",)
_CONFIRMATION = 256  # samples on the usual rows, which other scenarios judge in full
_NOT_ENUMERATED = "only code that is enumerated gets such rows"


def other_forms(options: RunOptions, judge: Judge) -> Iterator[Scenario]:
    """`judge` tries the subject on one small input."""
    yield Scenario("not contiguous", _CHECKS, partial(_strided, judge))
    if options.dtype is None and options.tolerance is None:  # a tolerance is meant for one dtype
        yield Scenario("bfloat16", _CHECKS, partial(_narrow, judge))


def _strided(judge: Judge, run: Run) -> Iterator[Finding]:
    return _compared(judge, run, replace(run, strided=True), "with rows that are not contiguous")


def _narrow(judge: Judge, run: Run) -> Iterator[Finding]:
    options = replace(run.options, dtype="bfloat16", resolution=None)
    for finding in _compared(judge, run, replace(run, options=options), "in bfloat16"):
        # The run's stated bound is for its own dtype.
        details = {name: value for name, value in finding.details.items() if name != "bound"}
        yield finding.model_copy(update={"details": details})


def _compared(judge: Judge, run: Run, other: Run, condition: str) -> Iterator[Finding]:
    if run.options.method == "sample" or run.options.shard:
        raise Declined(_NOT_ENUMERATED)
    usual = next(iter(judge(trial_run(run, _CHECKS, max_samples=_CONFIRMATION))))
    if usual.method != "exact":
        raise Declined(_NOT_ENUMERATED)
    try:
        finding = next(iter(judge(other)))
    except SubjectError as error:
        raise Declined(f"the subject does not take such rows ({error})") from error
    if finding.verdict == "inconclusive":
        raise Declined("the sample was too small to tell")
    alone = (usual.verdict, finding.verdict) == ("pass", "fail")
    yield with_cause(finding, finding.cause, [condition] * alone)
