"""After a fail that no known mistake fits: what its drafts must be for it to show."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from losscheck.checks.harness.arrays import CHEAP_SAMPLES
from losscheck.checks.harness.triggers import (
    SHOWN,
    is_gone,
    least_failing,
    trial_run,
    with_trials,
)
from losscheck.checks.verifier.calling import Verifier
from losscheck.checks.verifier.cases import CHILDREN, VerifierCase, chain
from losscheck.checks.verifier.judging import judge_small
from losscheck.report import Finding
from losscheck.stats.counts import binomial_at_least

_UNBATCHED_SAMPLES = 2048  # they show 1 rejection in 100 to be missing
_SIBLINGS = {
    "with_replacement": "drawn with replacement",
    "without_replacement": "drawn without replacement",
    "top_k": "the draft's best tokens",
}


def judge_and_shrink(verifier: Verifier) -> Iterator[Finding]:
    case = verifier.case

    def gone(failed: Finding, other: VerifierCase, children: str) -> bool:
        subject = verifier.subject
        return is_gone(
            failed, verifier.run, lambda run: judge_small(Verifier(subject, run, other, children))
        )

    def observed(failed: Finding) -> str | None:
        if failed.cause:
            return None
        if case.parents == chain(len(case.parents)):
            return _accepts_too_often(verifier, failed)
        for children in CHILDREN if len(case.q[0]) == 1 else ():
            if children != verifier.children and gone(failed, case, children):
                return (
                    f"the verifier is right for siblings that are {_SIBLINGS[children]} (children="
                    f'"{children}"), but these are {_SIBLINGS[verifier.children]}.'
                )
        return None

    def needed(failed: Finding) -> Iterator[str]:
        def fails(nodes: int) -> bool:
            depth = max(case.depths[:nodes]) + 1
            first = dataclasses.replace(
                case, p=case.p[: depth + 1], q=case.q[:depth], parents=case.parents[:nodes]
            )
            return not gone(failed, first, verifier.children)

        if not failed.cause and (least := least_failing(1, len(case.parents), fails)) > 1:
            siblings = len(case.elders(least - 1)) + 1
            yield f"with {least} or more {'siblings' if siblings == least else 'drafts'}"

    return with_trials(judge_small(verifier), verifier.run, needed, observed)


def _accepts_too_often(verifier: Verifier, failed: Finding) -> str | None:
    """By whatever rule, a draw from p can equal a draw from q with chance sum min(p, q) at most."""
    run = trial_run(verifier.run, verifier.run.scenario.checks)
    again = Verifier(verifier.subject, run, verifier.case, verifier.children)
    drawn: Any = failed.details.get("samples", 0)
    samples = max(drawn, CHEAP_SAMPLES if run.options.batched else _UNBATCHED_SAMPLES)
    accepted = 0
    for size in np.diff([*range(0, samples, again.rows_per_call), samples]):
        tokens, _, _ = again.emitted(again.drafter.draw(run.rng, size))
        accepted += int((tokens[:, 1] >= 0).sum())
    overlap = np.minimum(again.target.distributions[0][0], again.draft.distributions[0][0, 0]).sum()
    most = min(1.0, overlap + run.tolerance(again.rounding))
    if binomial_at_least(accepted, samples, most) > SHOWN:
        return None
    return "drafts are accepted more often than sum(min(p, q)), the most that is lossless."
