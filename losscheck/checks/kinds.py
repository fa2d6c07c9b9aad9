"""Choosing the check for a function from the arguments that it names."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from losscheck.checks import decoder, ranks, sampler, verifier
from losscheck.checks.harness.plan import CheckPlan, carry_out
from losscheck.checks.harness.pool import in_workers, run_check
from losscheck.checks.harness.run import require_valid_workers
from losscheck.errors import UsageError
from losscheck.report import Report
from losscheck.subjects.function import load_function, parameters_of

# The first kind with one of its names among the function's arguments is taken.
_TELLING_NAMES = {
    "tree": ("parents",),
    "verifier": ("draft_tokens", "target_probs", "target_logits"),
    "decoder": ("prompt", "prompts", "requests"),
    "ranks": ("logprobs", "token_ids"),
    "sampler": ("logits",),
}
_PLANS: dict[str, Callable[..., CheckPlan]] = {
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
    return run_check(_PLANS[kind_of(f)], f, **options)


def check_file(address: str, **options: Any) -> Report:
    """The check of FILE.py:FUNCTION, which only the workers import.

    `baseline` and `against` are such addresses too.
    """
    workers, timeout = options.get("workers"), options.get("timeout")
    require_valid_workers(workers, timeout)
    if workers == 0:
        return carry_out(plan_file(address, options))
    progress = options.pop("progress", None)
    return in_workers(partial(plan_file, address, options), workers, timeout, progress)


def plan_file(address: str, options: Mapping[str, Any]) -> CheckPlan:
    f = load_function(address)
    others = {
        name: load_function(options[name]) for name in ("baseline", "against") if name in options
    }
    return _PLANS[kind_of(f)](f, **{**options, **others})


def scenario_labels(f: Callable[..., Any], **options: Any) -> list[str]:
    """Values for `only` that run the scenarios one at a time, and together cover the check."""
    return labels_of(_PLANS[kind_of(f)](f, **options))


def labels_of(plan: CheckPlan) -> list[str]:
    return [label for s in plan.selected for label in plan.options.labels(s.name, s.checks)]
