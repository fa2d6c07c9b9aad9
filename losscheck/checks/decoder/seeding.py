"""The seed contract, and independence between calls and between the rows of a batch."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from losscheck.checks.decoder.calling import FRESH, TARGETS, Decoder, DecoderCase
from losscheck.checks.decoder.target import probabilities_along
from losscheck.checks.harness.independence import judge_independence, pairs_wanted
from losscheck.checks.harness.outputs import brief
from losscheck.report import Finding

# Among this many calls, a subject that keeps only 8 bits of its seed repeats 99% of the time.
_CALLS = 48


def judge_same_seed(decoder: Decoder, case: DecoderCase) -> Iterator[Finding]:
    """One seed gives one output, whatever was called in between. 0 is a seed like any other."""
    run = decoder.run
    seeds = [run.seed(), run.seed(), run.seed(), 0]

    def with_new_models(seed: int) -> list[int]:
        # A decoder may keep a tuned draft length on its models, and that changes its draws.
        return Decoder(decoder.subject, run)(case, seed)[0]

    first = [with_new_models(seed) for seed in seeds]
    for seed, before in zip(seeds, first, strict=True):
        if (again := with_new_models(seed)) != before:
            message = (
                f"With seed={seed}, one call gave {brief(before)} and the next {brief(again)}."
            )
            cause = "the seed is ignored, some draws do not use it, or state outlives a call."
            if seed == 0:
                cause = "seed 0 is taken for no seed."
            yield run.finding("seeding", "fail", message, cause=cause)
            return
    yield run.finding("seeding", "pass", f"Each of {len(seeds)} seeds gave the same output twice.")


def judge_repeats(decoder: Decoder, case: DecoderCase, seed: Any = FRESH) -> Iterator[Finding]:
    """Long outputs do not repeat, unless they come from one random stream."""
    run, seen = decoder.run, set()
    calls = (
        "calls with different seeds" if seed and decoder.capabilities.seeds else "unseeded calls"
    )
    for _ in range(_CALLS):
        output = tuple(decoder(case, seed)[0])
        if output in seen and chance_of(decoder, case, output) * _CALLS**2 <= run.alpha:
            message = f"Two {calls} gave the same {len(output)} tokens, {brief(output)}."
            cause = "calls repeat one random stream, or the subject does not sample."
            yield run.finding("seeding", "fail", message, cause=cause)
            return
        seen.add(output)
    message = f"{_CALLS} {calls} repeated no output that chance would not."
    yield run.finding("seeding", "pass", message)


def judge_calls(decoder: Decoder, case: DecoderCase) -> Iterator[Finding]:
    count = pairs_wanted(decoder.run, 2)
    outputs = _padded(decoder, [case] * 2 * count)
    pairs = {"successive calls": (outputs[0::2], outputs[1::2])}
    cause = "noise or state is kept between calls."
    yield judge_independence(decoder.run, "seeding", pairs, cause, decoder.run.alpha)


def judge_rows(decoder: Decoder, case: DecoderCase) -> Iterator[Finding]:
    batch = dataclasses.replace(case, prompts=case.prompts * 3)
    rows = _padded(decoder, [batch] * pairs_wanted(decoder.run, 3))
    rows = rows.reshape(-1, 3, case.max_new_tokens)
    pairs = {f"rows 0 and {other} of a batch": (rows[:, 0], rows[:, other]) for other in (1, 2)}
    cause = "the rows of a batch share a coin, a noise vector or a seed."
    yield judge_independence(decoder.run, "batching", pairs, cause, decoder.run.alpha)


def chance_of(decoder: Decoder, case: DecoderCase, output: tuple[int, ...]) -> float:
    """The probability of `output`, and so of a given pair of calls agreeing on it."""
    tokens = case.settings.cut(output, case.max_new_tokens)
    if not tokens or decoder.subject.names.isdisjoint(TARGETS):
        return 1.0
    p = probabilities_along(case.target, case.settings, [(case.prompt, tokens)])
    return math.prod(p[np.arange(len(tokens)), tokens])


def _padded(decoder: Decoder, cases: list[DecoderCase]) -> np.ndarray:
    length = cases[0].max_new_tokens
    outputs = (generation.token_ids or [] for _, generation in decoder.generate(cases))
    return np.array([(output + [-1] * length)[:length] for output in outputs])
