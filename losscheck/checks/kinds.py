"""Choosing the check for a function from the arguments that it names."""

from collections.abc import Callable
from typing import Any

from losscheck.checks import decoder, ranks, sampler, verifier
from losscheck.checks.harness.plan import carry_out
from losscheck.errors import UsageError
from losscheck.report import Report
from losscheck.subjects.function import parameters_of

# The first kind with one of its names among the function's arguments is taken.
_TELLING_NAMES = {
    "tree": ("parents",),
    "verifier": ("draft_tokens", "target_probs", "target_logits"),
    "decoder": ("prompt", "prompts"),
    "ranks": ("logprobs", "token_ids"),
    "sampler": ("logits",),
}
_PLANS = {
    "tree": verifier.plan_tree,
    "verifier": verifier.plan,
    "decoder": decoder.plan,
    "sampler": sampler.plan,
    "ranks": ranks.plan,
}


def kind_of(f: Callable[..., Any]) -> str:
    names = parameters_of(f).keys()
    for kind, telling in _TELLING_NAMES.items():
        if not names.isdisjoint(telling):
            return kind
    raise UsageError(
        f"cannot tell what kind of subject takes ({', '.join(names)}): a decoder names `prompt`, "
        "a verifier `draft_tokens`, a sampler `logits`, and a rank function `logprobs`"
    )


def check(f: Callable[..., Any], **options: Any) -> Report:
    """The check of its kind. `against` is a second rank function."""
    if (kind := kind_of(f)) == "ranks":
        return ranks.check_ranks(f, **options)
    return carry_out(_PLANS[kind](f, **options))


def scenario_labels(f: Callable[..., Any], **options: Any) -> list[str]:
    """Values for `only` that run the scenarios one at a time, and together cover the check."""
    plan, labels = _PLANS[kind_of(f)](f, **options), []
    for scenario in plan.selected:
        wanted = [c for c in scenario.checks if plan.options.selects(c, scenario.name)]
        checks = ["all"] if len(wanted) == len(scenario.checks) else wanted
        labels += [f"{check}[{scenario.name}]" for check in checks]
    return labels
