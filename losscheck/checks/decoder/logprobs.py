"""The logprobs that a decoder returns, held to the toy by the judges of `audit`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from losscheck.checks.decoder.builder import Builder
from losscheck.checks.decoder.calling import TARGETS, Decoder, DecoderCase
from losscheck.checks.decoder.cases import (
    BAD,
    GOOD,
    IDENTICAL,
    MILD,
    CaseFactory,
    echoing_prompt,
    ragged_prompts,
    values_of,
)
from losscheck.checks.decoder.mixed import mixed_batch, rows_for
from losscheck.checks.harness.calls import Declined
from losscheck.checks.harness.run import LEAST_TOKENS, Run, Scenario
from losscheck.judges.judge import SampledJudge
from losscheck.judges.options import Options
from losscheck.models.views import Model
from losscheck.report import Finding, worst
from losscheck.transcript import Generation

CHECKS = ("logprobs", "ranks")
_VOCABULARY = 16
_REPORTED = ("logprobs", "top_logprobs", "ranks", "prompt_logprobs")
_ASKED = (5, 0, None, 2, 9)  # the alternatives that the requests of a batch ask for, in turn
_GREEDY = {"temperature": 0.0}
_STOPS: list[Mapping[str, Any]] = [
    {"eos_token_ids": [2, 5, 7]},
    {"stop_sequences": [[3], [1], [4, 9]]},
]


def scenario(factory: CaseFactory) -> Scenario:
    return Builder(factory, None)._scenario("returned", CHECKS, partial(_judge_returned, factory))


def _judge_returned(factory: CaseFactory, decoder: Decoder) -> Iterator[Finding]:
    """One convention must fit every output, so they all go to one judge."""
    run, cases = decoder.run, _cases(factory, decoder.run.rng)
    lines = _answers(decoder, cases[:2])
    if any(map(_reports, lines)):
        lines += _answers(decoder, cases[2:])
    if not (reporting := list(filter(_reports, lines))):
        run.untested.append("logprobs, because the subject returns no `Generation` with any")
        return
    judge = _judge(decoder, cases[0])
    judge.add(reporting, live=True)
    run.calls.tokens += sum(len(line.token_ids or ()) for line in reporting)
    run.calls.tokens_needed = LEAST_TOKENS
    findings = [*_gaps(run, reporting), *judge.findings()]
    for check in CHECKS:
        own = [each for each in findings if each.check == check]
        verdict = worst(each.verdict for each in own if each.verdict != "warning")
        # The structure comes first, and explains a fail. The values come last, and make a pass.
        telling = [each for each in own if each.verdict == verdict]
        chosen = telling[-1:] if verdict == "pass" else telling[:1]
        for finding in (*chosen, *(each for each in own if each.verdict == "warning")):
            yield finding.model_copy(update={"scenario": run.scenario.name})


def _cases(factory: CaseFactory, rng: np.random.Generator) -> list[DecoderCase]:
    """Every way that a token is emitted, under every setting. All have one target."""

    def case(length: int, drafts: int, noise: float, values: Mapping[str, Any]) -> DecoderCase:
        prompts = [echoing_prompt(rng, _VOCABULARY)]
        return factory.case(_VOCABULARY, length, drafts, noise, values, prompts)

    everything = values_of(MILD, factory.settings)
    varied = [*(MILD[name] for name in factory.settings), everything, everything | _GREEDY]
    cases = [case(32, 3, GOOD, {}), case(32, 3, GOOD, _GREEDY), case(160, 5, GOOD, {})]
    cases += [case(24, drafts, noise, {}) for drafts in (1, 8) for noise in (IDENTICAL, BAD)]
    cases += [case(24, 3, GOOD, values) for values in varied]
    cases += [case(budget, 4, IDENTICAL, {}) for budget in range(1, 7)]
    cases += [case(16, 4, IDENTICAL, values) for values in _STOPS * 4]
    if factory.capabilities.batches:
        prompts = tuple(ragged_prompts(rng, _VOCABULARY, 5))
        cases += [replace(case(24, 3, GOOD, values), prompts=prompts) for values in ({}, _STOPS[0])]
    if not factory.capabilities.mixed_batches:
        return [replace(each, top_logprobs=each.target.vocabulary) for each in cases]
    rows = [
        {**row, "top_logprobs": _ASKED[index % len(_ASKED)]}
        for index, row in enumerate(rows_for(factory, factory.samples) * 2)
    ]
    cases += [mixed_batch(factory, rng, rows, size, 3) for size in (3, 6, 12)]
    return [replace(each, top_logprobs=_ASKED[0]) for each in cases]


def _answers(decoder: Decoder, cases: Sequence[DecoderCase]) -> list[Generation]:
    lines: list[Generation] = []
    for case in cases:
        try:
            lines += [generation for _, generation in decoder.generate([case])]
        except Declined as declined:
            decoder.run.untested.append(f"on some inputs, {declined}")
    return lines


def _reports(line: Generation) -> bool:
    return any(getattr(line, name) is not None for name in _REPORTED)


def _judge(decoder: Decoder, case: DecoderCase) -> SampledJudge:
    run, dtype = decoder.run, decoder.run.options.precision
    options = Options(alpha=run.alpha, dtype=dtype, only=CHECKS)
    if run.options.baseline is not None or decoder.subject.names.isdisjoint(TARGETS):
        run.untested.append("the values of logprobs, which need the target's distribution")
        return SampledJudge(options=options)
    precise = Model(case.target, torch.float32, torch.device("cpu")).module
    return SampledJudge(target=precise, options=options, order=run.options.order)


def _gaps(run: Run, lines: Sequence[Generation]) -> Iterator[Finding]:
    """A file may leave a value out. A function that was asked for them all may not."""
    for line in lines:
        if line.token_ids and line.logprobs is not None and None in (line.logprobs or [None]):
            index = line.logprobs.index(None) if line.logprobs else 0
            message = f"For prompt {line.prompt_token_ids}, new token {index} has no logprob."
            yield run.finding("logprobs", "fail", message)
            return
