"""losscheck at its defaults on one mutant, up to its first fail."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import losscheck
from benchmarks.causeless import without_causes
from benchmarks.mutation.mutants import Copy
from losscheck import reference
from losscheck.checks import decoder, sampler, verifier
from losscheck.checks.harness.plan import carry_out
from losscheck.checks.server.scenarios import SCENARIOS
from losscheck.reference.engine import serve
from losscheck.report import Report

_BLOCKS = 520  # one context and a little, so that the suite's traffic evicts and preempts

Order = Callable[[Sequence[Any]], list[Any]]


def function_of(subject: str, copy: Copy) -> Callable[..., Any]:
    module = {"sample": "sampling", "decode_batch": "decoders"}.get(subject, "verifiers")
    return getattr(copy(f"reference.{'trees' if 'tree' in subject else module}"), subject)


def check(subject: str, copy: Copy, probe: Path, likeliest: Sequence[str]) -> dict[str, Any]:
    """The scenarios named in `likeliest` go first. Each keeps its seed, size and share of alpha."""

    def order(scenarios: Sequence[Any]) -> list[Any]:
        places = {name: place for place, name in enumerate(dict.fromkeys(likeliest))}
        return sorted(scenarios, key=lambda each: places.get(each.name, len(places)))

    with without_causes():
        if subject == "engine":
            report = _of_engine(copy, probe, order)
        else:
            report = _of_function(subject, function_of(subject, copy), order)
    outcome = "warning" if report.verdict == "pass" else report.verdict
    if not (worst := next((each for each in report.findings if each.verdict == outcome), None)):
        return {"outcome": report.verdict}
    return {"outcome": outcome, "scenario": worst.scenario, "message": worst.message[:200]}


def warm_up(probe: Path) -> None:
    """Have this process import and build what every fork would otherwise do again."""
    losscheck.check_decoder(reference.decode_batch, only="all[identical draft]")
    losscheck.check_sampler(reference.sample, only="all[plain]")
    with serve(probe / "target", probe / "draft") as url:
        losscheck.check_server(url, probe=probe, only="all[seeds]")


def _of_function(subject: str, f: Callable[..., Any], order: Order) -> Report:
    planners = {"sample": sampler.plan, "decode_batch": decoder.plan}
    planner = verifier.plan_tree if "tree" in subject else planners.get(subject, verifier.plan)
    children = {"children": "without_replacement"} if "without" in subject else {}
    plan = planner(f, fail_fast=True, **children)
    return carry_out(dataclasses.replace(plan, scenarios=order(plan.scenarios)))


def _of_engine(copy: Copy, probe: Path, order: Order) -> Report:
    serving = copy("reference.engine.serving")
    with (
        mock.patch("losscheck.checks.server.options.SCENARIOS", order(SCENARIOS)),
        serving.serve(
            probe / "target", probe / "draft", parts=serving.Parts(blocks=_BLOCKS)
        ) as url,
    ):
        return losscheck.check_server(url, probe=probe, fail_fast=True)
