"""Letting Hypothesis look for an input on which the subject fails, and shrink it."""

import dataclasses
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from losscheck.checks.harness.calls import Declined
from losscheck.checks.harness.run import Run
from losscheck.errors import SubjectError
from losscheck.generators import seed_generators
from losscheck.report import Finding, worst

_SHRINKS = 60  # the examples to try once one has failed


def search(
    run: Run,
    strategy: st.SearchStrategy[Any],
    judge: Callable[[Run, Any], Iterable[Finding]],
    examples: int,
    **options: Any,
) -> Iterator[Finding]:
    """Judge up to `examples` inputs, each at its share of alpha and with `options` changed.

    Only after a failure, which that share has paid for, are more tried.
    """
    judged: dict[str, list[Finding]] = {}
    declined: list[Declined] = []

    def is_bad(findings: list[Finding]) -> bool:
        return any(
            f.verdict == "error" or (f.verdict == "fail" and run.wants(f.check)) for f in findings
        )

    def fails(example: Any) -> bool:
        if (key := repr(example)) not in judged:
            if len(judged) >= examples + _SHRINKS * any(map(is_bad, judged.values())):
                return False
            changed: dict[str, Any] = {
                "only": None,
                "skip": None,
                "shard": None,
                "seed": run.seed(),
            } | options
            inner = dataclasses.replace(
                run, options=dataclasses.replace(run.options, **changed), alpha=run.alpha / examples
            )
            seed_generators(inner.seed())  # Hypothesis gives every example the same state
            try:
                judged[key] = list(judge(inner, example))
            except SubjectError as error:
                judged[key] = [run.error(error)]
            except Declined as error:
                judged[key] = []
                declined.append(error)
        return is_bad(judged[key])

    settings = hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        verbosity=hypothesis.Verbosity.quiet,
    )
    try:
        smallest = hypothesis.find(
            strategy, fails, settings=settings, random=random.Random(run.seed())
        )
    except NoSuchExample:
        if declined and not any(judged.values()):
            raise declined[0] from None
        if declined:
            run.untested.append(f"on some inputs, {declined[0]}")
        elif not any(judged.values()):
            run.untested.append("in every input, rounding decides what a filter keeps")
        yield from _summary(run, [findings for findings in judged.values() if findings])
    else:
        yield from (finding for finding in judged[repr(smallest)] if finding.verdict != "pass")


def _summary(run: Run, results: list[list[Finding]]) -> Iterator[Finding]:
    for check in run.scenario.checks:
        findings = [
            f for each in results for f in each if f.check == check and f.verdict != "warning"
        ]
        if not findings:
            continue
        if (verdict := worst(finding.verdict for finding in findings)) != "pass":
            yield next(finding for finding in findings if finding.verdict == verdict)
            continue
        bounds: list[Any] = [f.details["bound"] for f in findings if "bound" in f.details]
        orders: list[Any] = [f.details["orders"] for f in findings if "orders" in f.details]
        details: dict[str, Any] = {"examples": len(findings)}
        message = f"No fault in {len(findings)} inputs chosen by Hypothesis."
        if bounds:
            details["bound"] = max(bounds)
            message += f" Total variation was below {max(bounds):.3g} in each."
        if orders:
            details["orders"] = [
                order for order in orders[0] if all(order in each for each in orders)
            ]
        exact = bounds and all(finding.method == "exact" for finding in findings)
        method = "exact" if exact else "sample"
        yield run.finding(check, "pass", message, method=method, details=details)
