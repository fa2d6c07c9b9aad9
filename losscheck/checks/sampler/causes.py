"""After a sampler's fail: the mistake that fits, and the inputs without which it goes away."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from losscheck.checks.harness import arrays
from losscheck.checks.harness.triggers import (
    ABSENT,
    SHOWN,
    is_gone,
    trial_run,
    with_setting,
    with_trials,
)
from losscheck.checks.sampler.judging import Sampler, judge_row, judge_rows
from losscheck.checks.sampler.mistakes import known_mistakes
from losscheck.report import Finding
from losscheck.settings import Settings
from losscheck.stats.counts import fit_p_value

Judge = Callable[[Sampler], Iterable[Finding]]

_DRAWS = 512  # against which the known mistakes are held, at a vocabulary where each is dear
_BLUR = 0.01  # a sum in another order rounds the other way at a few tokens
_LOWEST_KEPT = 16  # of the tokens in a row that is cut small, so that masked ones stay in it


def judge_and_shrink(sampler: Sampler, judge: Judge, free: Collection[str]) -> Iterator[Finding]:
    findings = list(judge(sampler))
    masked = any(_is_masked_token(sampler, each) for each in findings)

    def observed(failed: Finding) -> str | None:
        if sampler.mixed:
            return _mixing(sampler, failed)
        if masked:
            return "a token whose logit is -inf is drawn."
        return None if judge is judge_row else _fitting_mistake(sampler)

    def needed(failed: Finding) -> Iterator[str]:
        def gone(**changed: Any) -> bool:
            return _is_gone(failed, sampler, judge, **changed)

        def gone_without(*names: str) -> bool:
            off = {name: getattr(Settings(), name) for name in names}
            return gone(settings=dataclasses.replace(sampler.settings, **off))

        active = [name for name in sampler.settings.active() if name in free and not sampler.mixed]
        if active and not failed.cause and gone_without(*active):
            yield from (with_setting(n) for n in active if len(active) == 1 or gone_without(n))
        if len(set(sampler.seeded)) > 1 and gone(seeded=(True,)):
            mixed = gone(seeded=(False,))
            yield "when seeded and unseeded rows run together" if mixed else "without a seed"
        # A bias can hide in the sample of a small row, but an impossible token cannot.
        large = sampler.given.shape[-1] > arrays.CHEAP_VOCABULARY and not active
        if large and masked and gone(given=_cut_small(sampler.given)):
            yield "with a large vocabulary"

    return with_trials(findings, sampler.run, needed, observed)


def _is_gone(failed: Finding, sampler: Sampler, judge: Judge, **changed: Any) -> bool:
    return is_gone(
        failed, sampler.run, lambda run: judge(dataclasses.replace(sampler, run=run, **changed))
    )


def _mixing(sampler: Sampler, failed: Finding) -> str | None:
    """The settings that must differ between rows, if a batch of like rows is always right."""

    def gone(mixed: Iterable[Settings]) -> bool:
        return _is_gone(failed, sampler, judge_rows, mixed=list(mixed), seeded=(True,))

    rows = sampler.mixed
    if gone(rows) or not all(gone([own] * len(rows)) for own in rows):
        return None
    values = {name: [getattr(own, name) for own in rows] for name in sampler.settings.active()}
    enough = [
        name
        for name, each in values.items()
        if not gone(dataclasses.replace(rows[0], **{name: value}) for value in each)
    ]
    return (
        f"the rows of a batch differ in {' or '.join(enough) or 'their settings'}: each is right "
        "beside rows like itself."
    )


def _is_masked_token(sampler: Sampler, finding: Finding) -> bool:
    if (finding.check, finding.verdict) != ("support", "fail") or finding.witness is None:
        return False
    token = finding.witness.token
    return token is not None and not np.isfinite(sampler.given[:, token]).any()


def _fitting_mistake(sampler: Sampler) -> str | None:
    """The likeliest known mistake, if new draws fit it and favour it beyond doubt."""
    again = dataclasses.replace(sampler, run=trial_run(sampler.run, sampler.run.scenario.checks))
    size = again.given.shape[-1]
    draws = arrays.CHEAP_SAMPLES if size <= arrays.CHEAP_VOCABULARY else _DRAWS
    rows, step = np.arange(draws) % len(again.given), arrays.rows_per_call(again.run, size)
    counts = np.zeros(again.given.shape, int)
    for batch in np.split(rows, range(step, draws, step)):
        np.add.at(counts, (batch, again(batch)), 1)

    def likelihood(p: np.ndarray) -> float:
        return float((counts * np.log(p.clip(min=1e-300))).sum())

    right = max((each.p for each in again.distributions.values()), key=likelihood)

    def blurred(p: np.ndarray) -> np.ndarray:
        return (1 - _BLUR) * p + _BLUR * right

    mistakes = (
        each
        for order in again.orders
        for each in known_mistakes(
            again.logits, dataclasses.replace(again.settings, order=order)
        ).items()
    )
    cause, best = max(mistakes, key=lambda each: likelihood(blurred(each[1])))
    best = blurred(best)
    fits = len(best) * min(map(fit_p_value, counts, best)) > ABSENT
    return cause if fits and likelihood(best) - likelihood(right) >= -math.log(SHOWN) else None


def _cut_small(logits: np.ndarray) -> np.ndarray:
    ordered = np.sort(logits)
    best = ordered[:, _LOWEST_KEPT - arrays.CHEAP_VOCABULARY :]
    return np.concatenate([ordered[:, :_LOWEST_KEPT], best], -1)
