"""After a fail that no known mistake fits: the fewest drafts with which it shows."""

import dataclasses
from collections.abc import Iterator

from losscheck.checks.harness.triggers import is_gone, least_failing, with_trials
from losscheck.checks.verifier.calling import Verifier
from losscheck.checks.verifier.judging import judge_small
from losscheck.report import Finding


def judge_and_shrink(verifier: Verifier) -> Iterator[Finding]:
    case = verifier.case

    def needed(failed: Finding) -> Iterator[str]:
        def fails(nodes: int) -> bool:
            depth = max(case.depths[:nodes]) + 1
            first = dataclasses.replace(
                case, p=case.p[: depth + 1], q=case.q[:depth], parents=case.parents[:nodes]
            )
            return not is_gone(
                failed,
                verifier.run,
                lambda run: judge_small(Verifier(verifier.subject, run, first, verifier.children)),
            )

        if not failed.cause and (least := least_failing(1, len(case.parents), fails)) > 1:
            siblings = len(case.elders(least - 1)) + 1
            yield f"with {least} or more {'siblings' if siblings == least else 'drafts'}"

    return with_trials(judge_small(verifier), verifier.run, needed)
