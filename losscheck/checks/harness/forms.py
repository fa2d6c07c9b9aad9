"""Rows in other forms than usual: not contiguous, or in bfloat16.

A kernel may rely on contiguous float32, and could read out of bounds on anything else. Code that
can be enumerated is plain torch or numpy, where only a path of its own can treat them differently.
So only such code gets them, and it may decline them by raising.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from losscheck.checks.harness.calls import Declined
from losscheck.checks.harness.run import Run, RunOptions, Scenario
from losscheck.checks.harness.triggers import trial_run, with_cause
from losscheck.errors import SubjectError
from losscheck.judges.options import DEFAULT_RESOLUTION
from losscheck.report import Finding
from losscheck.subjects.tracebacks import describe_exception

Judge = Callable[[Run], Iterable[Finding]]

_CONFIRMATION = 256  # samples on the usual rows, which other scenarios judge in full
_NOT_ENUMERATED = "only code that is enumerated gets such rows"


def other_forms(
    options: RunOptions, checks: tuple[str, ...], judges: Sequence[Judge]
) -> Iterator[Scenario]:
    """Each of `judges` tries the subject on one small input. The first must enumerate it."""
    yield Scenario("not contiguous", checks, partial(_strided, judges))
    if options.dtype is None and options.tolerance is None:  # a tolerance is meant for one dtype
        yield Scenario("bfloat16", checks, partial(_narrow, judges))


def _strided(judges: Sequence[Judge], run: Run) -> list[Finding]:
    return _compared(judges, run, replace(run, strided=True), "with rows that are not contiguous")


def _narrow(judges: Sequence[Judge], run: Run) -> Iterator[Finding]:
    """Code that is right in float32 may run off the end of a sum here, now and then."""
    options = replace(run.options, dtype="bfloat16", resolution=None)
    try:
        findings = _compared(judges, run, replace(run, options=options), "in bfloat16")
    except SubjectError as error:
        findings = [run.finding(run.check, "warning", f"In bfloat16, {error}")]
    for finding in findings:
        chance: Any = finding.details.get("probability", 0)
        rare = finding.check in ("support", "length") and chance <= DEFAULT_RESOLUTION
        verdict = "warning" if finding.verdict == "fail" and rare else finding.verdict
        details = {name: value for name, value in finding.details.items() if name != "bound"}
        yield finding.model_copy(update={"verdict": verdict, "details": details})


def _compared(judges: Sequence[Judge], run: Run, other: Run, condition: str) -> list[Finding]:
    """For each check, its first fail or else its first pass."""

    def as_usual(judge: Judge) -> list[Finding]:
        return list(judge(trial_run(run, run.scenario.checks, max_samples=_CONFIRMATION)))

    sampled = run.options.method == "sample" or run.options.shard
    if sampled or as_usual(judges[0])[0].method != "exact":
        raise Declined(_NOT_ENUMERATED)
    kept: dict[str, Finding] = {}
    for judge in judges:
        findings = _unless_it_raises(judge, other)
        if failed := [each for each in findings if each.verdict == "fail"]:
            alone = all(each.verdict == "pass" for each in as_usual(judge))
            return [with_cause(each, each.cause, [condition] * alone) for each in failed]
        kept = {each.check: each for each in findings if each.verdict == "pass"} | kept
    if "distribution" not in kept:
        raise Declined("the sample was too small to tell")
    return list(kept.values())


def _unless_it_raises(judge: Judge, run: Run) -> list[Finding]:
    try:
        return list(judge(run))
    except SubjectError as error:
        if (cause := error.__cause__) is None:  # it returned something malformed
            raise
        raised = cause.__cause__ if isinstance(cause, SubjectError) else cause
        raise Declined(f"the subject raised {describe_exception(raised or cause)}") from error
