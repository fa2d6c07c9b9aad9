"""The checks of a verifier alone: of a chain of drafts, or of a tree."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from losscheck.checks.harness.plan import CheckPlan, read_options, untried_dtypes
from losscheck.checks.harness.pool import run_check
from losscheck.checks.harness.run import RunOptions
from losscheck.checks.verifier.calling import ARGUMENTS
from losscheck.checks.verifier.cases import CHILDREN
from losscheck.checks.verifier.scenarios import Scenarios
from losscheck.errors import UsageError
from losscheck.keywords import Progress, given, names_its_keywords
from losscheck.report import Report
from losscheck.subjects.function import Subject, bind

_LOOP = "the loop around the verifier, where most faults are: see check_decoder"


@names_its_keywords
def check_verifier(
    f: Callable[..., Any],
    *,
    greedy: bool = False,
    batched: bool = True,
    seed: int = 0,
    alpha: float = 1e-6,
    tolerance: float | None = None,
    resolution: float | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device = "auto",
    method: str = "auto",
    only: str | Sequence[str] | None = None,
    skip: str | Sequence[str] | None = None,
    strict: bool = False,
    fail_fast: bool = False,
    max_samples: int | None = None,
    shard: tuple[int, int] | None = None,
    timeout: float | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Check that the tokens which `f` accepts and adds follow the target's rows.

    `greedy` judges it against argmax. Without `batched`, it gets one row at a time.
    """
    return run_check(plan, **given(locals()))


@names_its_keywords
def check_tree_verifier(
    f: Callable[..., Any],
    *,
    greedy: bool = False,
    batched: bool = True,
    children: str | None = None,
    seed: int = 0,
    alpha: float = 1e-6,
    tolerance: float | None = None,
    resolution: float | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device = "auto",
    method: str = "auto",
    only: str | Sequence[str] | None = None,
    skip: str | Sequence[str] | None = None,
    strict: bool = False,
    fail_fast: bool = False,
    max_samples: int | None = None,
    shard: tuple[int, int] | None = None,
    timeout: float | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """As `check_verifier`, for drafts that form a tree, whose `parents` `f` names.

    `children` says how siblings are drawn: "with_replacement" (the default if `f` names q),
    "without_replacement" or "top_k".
    """
    return run_check(plan_tree, **given(locals()))


def plan(f: Callable[..., Any], **keywords: Any) -> CheckPlan:
    options = read_options("verifier", keywords, ("greedy", "batched"))
    scenarios = _scenarios(bind(f, (*ARGUMENTS, "draft_lengths")), options)
    subject, untested = scenarios.subject, [_LOOP, *untried_dtypes(options)]
    if "draft_lengths" not in subject.names:
        untested.append("ragged drafts, because the subject does not name `draft_lengths`")
    return CheckPlan("verifier", subject, scenarios.options, list(scenarios.for_chains()), untested)


def plan_tree(f: Callable[..., Any], **keywords: Any) -> CheckPlan:
    options = read_options("tree verifier", keywords, ("greedy", "batched", "children"))
    scenarios = _scenarios(bind(f, (*ARGUMENTS, "parents")), options)
    if "parents" not in scenarios.subject.names:
        raise UsageError("a tree verifier must name `parents`")
    notes = [f"Siblings were chosen by {scenarios.children}."]
    chosen = list(scenarios.for_trees())
    untested = [_LOOP, *untried_dtypes(options)]
    return CheckPlan("tree", scenarios.subject, scenarios.options, chosen, untested, notes)


def _scenarios(subject: Subject, options: RunOptions) -> Scenarios:
    if subject.bound.get("greedy"):
        options = dataclasses.replace(options, greedy=True)
    names_q = not subject.names.isdisjoint(("draft_probs", "draft_logits"))
    children = options.children or ("with_replacement" if names_q else "top_k")
    if children not in CHILDREN:
        raise UsageError(f"unknown children {children!r}; known: {', '.join(CHILDREN)}")
    return Scenarios(subject, options, children)
