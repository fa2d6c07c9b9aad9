"""After a sampler's fail: the settings, or the mix of seeds, without which it goes away."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from losscheck.checks.harness.triggers import is_gone, with_setting, with_trials
from losscheck.checks.sampler.judging import Sampler
from losscheck.report import Finding
from losscheck.settings import Settings


def judge_and_shrink(
    sampler: Sampler, judge: Callable[[Sampler], Iterable[Finding]], free: Collection[str]
) -> Iterator[Finding]:
    def needed(failed: Finding) -> Iterator[str]:
        def gone(**changed: Any) -> bool:
            return is_gone(
                failed,
                sampler.run,
                lambda run: judge(dataclasses.replace(sampler, run=run, **changed)),
            )

        def gone_without(*names: str) -> bool:
            off = {name: getattr(Settings(), name) for name in names}
            return gone(settings=dataclasses.replace(sampler.settings, **off))

        active = [name for name in sampler.settings.active() if name in free]
        if active and not failed.cause and gone_without(*active):
            yield from (with_setting(n) for n in active if len(active) == 1 or gone_without(n))
        if len(set(sampler.seeded)) > 1 and gone(seeded=(True,)):
            mixed = gone(seeded=(False,))
            yield "when seeded and unseeded rows run together" if mixed else "without a seed"

    return with_trials(judge(sampler), sampler.run, needed)
