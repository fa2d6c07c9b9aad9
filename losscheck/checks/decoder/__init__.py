"""The check of a whole decoding loop."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from losscheck.checks.decoder.calling import TARGETS, Decoder
from losscheck.checks.decoder.cases import CaseFactory
from losscheck.checks.decoder.families import left_out, scenarios_of
from losscheck.checks.harness.plan import CheckPlan, fixed_settings, read_options
from losscheck.checks.harness.pool import run_check
from losscheck.checks.harness.run import Run, Scenario
from losscheck.errors import SubjectError
from losscheck.keywords import Progress, given, names_its_keywords
from losscheck.report import Finding, Report
from losscheck.settings import SETTING_NAMES
from losscheck.subjects.decoder import INPUTS, bind_decoder


@names_its_keywords
def check_decoder(
    f: Callable[..., Any],
    *,
    order: str = "auto",
    greedy: bool = False,
    baseline: Callable[..., Any] | None = None,
    families: str | Sequence[str] = ("attention",),
    reserved_ids: Sequence[int] = (),
    smaller_draft: bool = False,
    settings: Sequence[str] | None = None,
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
    """Check that the decoder `f` produces what its target model would have.

    `f` names the models and settings that it wants, and returns the new token ids. `order` names
    the engine whose order of settings must fit. With `greedy`, `f` never samples. With `baseline`,
    it is judged against that plain decoder. `families` chooses the toy targets. No prompt or model
    gives `reserved_ids`. `smaller_draft` also tries a draft that lacks some tokens. If `f` names
    `requests`, `settings` lists those that it supports, `seed` among them; by default, all.
    """
    return run_check(plan, **given(locals()))


def plan(f: Callable[..., Any], **keywords: Any) -> CheckPlan:
    of_toys = ("families", "reserved_ids", "smaller_draft")
    options = read_options(
        "decoder", keywords, ("order", "greedy", "baseline", "settings", *of_toys)
    )
    subject = bind_decoder(f, options.settings)
    baseline = options.baseline and bind_decoder(options.baseline)
    fixed, half = fixed_settings(subject, options.greedy), options.precision.itemsize < 4
    factory = CaseFactory(subject, fixed, tuple(options.reserved_ids), half=half)
    if lack := _lack(factory, options.baseline is not None):
        return CheckPlan("decoder", subject, options, [_unjudgeable(factory, lack)])
    scenarios = scenarios_of(factory, baseline or None, options.families, options.smaller_draft)
    unnamed = [
        name for name in SETTING_NAMES if not factory.varies(name) and name not in factory.fixed
    ]
    lacks = "support" if factory.capabilities.mixed_batches else "name"
    untested = [f"settings that the subject does not {lacks}: {', '.join(unnamed)}"] * bool(unnamed)
    if baseline:
        untested.append(
            "impossible tokens, and all but gross faults in long sampled outputs, which need the "
            "target's distribution"
        )
    if not factory.capabilities.batches:
        untested.append("batches, because the subject does not name `prompts`")
    elif not factory.capabilities.mixed_batches:
        untested.append(
            "mixed settings, budgets and seeds in one batch, because the subject names `prompts` "
            "and not `requests`"
        )
    elif baseline and factory.samples:
        untested.append("mixed settings in sampled rows, which need the target's distribution")
    untested += left_out(subject, options.families)
    return CheckPlan("decoder", subject, options, list(scenarios), untested)


def _lack(factory: CaseFactory, has_baseline: bool) -> str | None:
    subject = factory.subject
    known = subject.takes | subject.bound.keys()
    if subject.names.isdisjoint(TARGETS) and not has_baseline:
        return (
            f"names none of {', '.join(TARGETS)}, so there is no target to judge it against. To "
            "check a decoder over your own model, pass its plain decoder as baseline="
        )
    if known.isdisjoint(INPUTS) or "max_new_tokens" not in known:
        return "must name `prompt` (or `prompts`) and `max_new_tokens`, or `requests`"
    if subject.bound.get("seed") is not None and factory.samples:
        return "has its seed bound, so it gives one output and no distribution; leave `seed` free"
    return None


def _unjudgeable(factory: CaseFactory, lack: str) -> Scenario:
    def run(run: Run) -> Iterator[Finding]:
        Decoder(factory.subject, run)(factory.case(4, 3, 2))  # a crash says more than the lack does
        raise SubjectError(f"{factory.subject.label} {lack}.")

    checks = ("distribution", "support", "greedy", "length", "stopping", "seeding", "batching")
    return Scenario("plain", checks, run)
