"""The check of a whole decoding loop."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from losscheck.checks.decoder.calling import ARGUMENTS, DRAFTS, TARGETS, Decoder
from losscheck.checks.decoder.cases import CaseFactory
from losscheck.checks.decoder.scenarios import Scenarios
from losscheck.checks.harness.plan import CheckPlan, carry_out, fixed_settings, read_options
from losscheck.checks.harness.run import Run, Scenario
from losscheck.errors import SubjectError
from losscheck.report import Finding, Report
from losscheck.settings import SETTING_NAMES
from losscheck.subjects.function import bind


def check_decoder(f: Callable[..., Any], **options: Any) -> Report:
    """Check that the decoder `f` produces what its target model would have.

    `f` names the models and settings that it wants, and returns the new token ids. Beside the
    options of every check, this one takes `order`, `greedy` and `baseline`.
    """
    return carry_out(plan(f, **options))


def plan(f: Callable[..., Any], **keywords: Any) -> CheckPlan:
    options = read_options("decoder", keywords, ("order", "greedy", "baseline"))
    subject = bind(f, ARGUMENTS)
    baseline = options.baseline and bind(options.baseline, ARGUMENTS)
    factory = CaseFactory(subject, fixed_settings(subject, options.greedy))
    if lack := _lack(factory, options.baseline is not None):
        return CheckPlan("decoder", subject, options, [_unjudgeable(factory, lack)])
    scenarios = Scenarios(factory, baseline or None)

    def review(findings: Sequence[Finding]) -> list[Finding]:
        named = sorted(subject.names.intersection(DRAFTS))
        if not (named and findings and scenarios.draft_calls) or any(scenarios.draft_calls):
            return []
        message = (
            f"Speculation never ran: the subject names `{named[0]}` but never called it. Switch "
            "speculation on, or leave the draft out of the signature to check a plain decoder."
        )
        return [Finding(check=findings[0].check, verdict="inconclusive", message=message)]

    unnamed = [
        name for name in SETTING_NAMES if not factory.varies(name) and name not in factory.fixed
    ]
    untested = [f"settings that the subject does not name: {', '.join(unnamed)}"] if unnamed else []
    if baseline:
        untested.append(
            "long sampled outputs and impossible tokens, which need the target's distribution"
        )
    if not factory.capabilities.batches:
        untested.append("batches, because the subject does not name `prompts`")
    return CheckPlan("decoder", subject, options, list(scenarios), untested, review=review)


def _lack(factory: CaseFactory, has_baseline: bool) -> str | None:
    subject = factory.subject
    given = subject.names | subject.bound.keys()
    if subject.names.isdisjoint(TARGETS) and not has_baseline:
        return (
            f"names none of {', '.join(TARGETS)}, so there is no target to judge it against. To "
            "check a decoder over your own model, pass its plain decoder as baseline="
        )
    if given.isdisjoint(("prompt", "prompts")) or "max_new_tokens" not in given:
        return "must name `prompt` (or `prompts`) and `max_new_tokens`"
    if subject.bound.get("seed") is not None and factory.samples:
        return "has its seed bound, so it gives one output and no distribution; leave `seed` free"
    return None


def _unjudgeable(factory: CaseFactory, lack: str) -> Scenario:
    def run(run: Run) -> Iterator[Finding]:
        Decoder(factory.subject, run)(factory.case(4, 3, 2))  # a crash says more than the lack does
        raise SubjectError(f"{factory.subject.label} {lack}.")

    checks = ("distribution", "support", "greedy", "length", "stopping", "seeding", "batching")
    return Scenario("plain", checks, run)
