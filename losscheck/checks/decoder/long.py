"""Scenarios judged token by token: long outputs, wide vocabularies, greedy runs, ragged batches."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from losscheck.checks.decoder.calling import DRAFTS, Case, Decoder
from losscheck.checks.decoder.target import in_order, logit_error, rows_along, token_rounding
from losscheck.checks.harness.extremes import judge_extremes
from losscheck.checks.harness.law import distinct_orders
from losscheck.checks.harness.outputs import Breach, impossible_token
from losscheck.checks.harness.tokens import Contexts, Draws, Stream, judge_greedy, judge_tokens
from losscheck.report import Finding

Cases = Callable[[np.random.Generator], Sequence[Case]]
"""One round of a scenario. Each round has new prompts."""

_LATE = 64  # tokens from this position on are also tested apart, for faults that build up


def judge_long(decoder: Decoder, cases: Cases, inputs: str) -> Iterator[Finding]:
    run = decoder.run
    first = cases(run.rng)
    one_round = sum(case.max_new_tokens * len(case.prompts) for case in first)
    stream = _stream(decoder, first, cases, inputs)
    if "greedy" in run.scenario.checks:
        return judge_greedy(run, stream, one_round)
    if "distribution" not in run.scenario.checks:
        stream = dataclasses.replace(stream, least_samples=one_round)
    return judge_tokens(run, stream)


def judge_ragged(decoder: Decoder, cases: Cases, inputs: str, check: str) -> Iterator[Finding]:
    """Judge ragged batches as `check` would. It is a fault of batching if rows alone are right."""

    def judged(each: Cases) -> list[Finding]:
        run = decoder.run
        inner = dataclasses.replace(
            run,
            scenario=dataclasses.replace(
                run.scenario, checks=(check, "support", "length", "stopping")
            ),
            options=dataclasses.replace(run.options, only=None, skip=None, shard=None),
            alpha=run.alpha / 2,
        )
        return list(judge_long(dataclasses.replace(decoder, run=inner), each, inputs))

    def alone(rng: np.random.Generator) -> list[Case]:
        return [dataclasses.replace(c, prompts=(p,)) for c in cases(rng) for p in c.prompts]

    together = judged(cases)
    failed = next((finding for finding in together if finding.verdict == "fail"), None)
    if failed is None:
        yield together[0].model_copy(update={"check": "batching"})
    elif failures := [finding for finding in judged(alone) if finding.verdict == "fail"]:
        yield from failures
        message = "Rows are wrong even alone, so batching cannot be judged until that is mended."
        yield decoder.run.finding("batching", "inconclusive", message)
    else:
        cause = "padding, positions or rollback: each row is right when it is decoded alone."
        yield failed.model_copy(update={"check": "batching", "cause": cause})


def judge_ties(decoder: Decoder, cases: Cases, inputs: str) -> Iterator[Finding]:
    """Any maximiser is right, but a greedy decoder should choose the same one each time."""
    yield from judge_long(decoder, cases, inputs)
    for case in cases(decoder.run.rng):
        first, second = decoder(case)[0], decoder(case)[0]
        for index, pair in enumerate(zip(first, second, strict=False)):
            if pair[0] != pair[1]:
                if set(pair) == {1, 2}:
                    yield decoder.run.finding(
                        "greedy",
                        "warning",
                        f"Two greedy runs of prompt {list(case.prompt)} part at position {index}, "
                        "where tokens 1 and 2 tie exactly: ties are broken at random.",
                        cause="greedy decoding is imitated by sampling at a tiny temperature.",
                    )
                    return
                break


def judge_forced(decoder: Decoder, case: Case) -> Iterator[Finding]:
    def attempt() -> list[Breach]:
        tokens = decoder.outputs(case)[0].tokens
        if not tokens:
            return []
        error = logit_error(case.target, decoder.run.options.precision)
        rows = rows_along(case.target, case.settings, [(case.prompt, tokens)], error)
        return [
            impossible_token(case.prompt, tokens[:index], token)
            for index, token in enumerate(tokens)
            if not rows.possible[index, token]
        ]

    return judge_extremes(decoder.run, decoder.subject, attempt, (0, -1))


def _stream(decoder: Decoder, first: Sequence[Case], cases: Cases, inputs: str) -> Stream:
    run, dtype = decoder.run, decoder.run.options.precision
    fullest = max(first, key=lambda case: len(case.settings.active()))
    orders = distinct_orders(fullest.settings, run.options.orders)
    upcoming = itertools.chain(
        first, itertools.chain.from_iterable(map(cases, itertools.repeat(run.rng)))
    )
    has_draft = not decoder.subject.names.isdisjoint(DRAFTS)

    def draws_of(case: Case, outputs: list[tuple[Sequence[int], Sequence[int]]]) -> list[Draws]:
        error = logit_error(case.target, dtype)
        compare = has_draft and "distribution" in run.scenario.checks
        q = rows_along(case.draft, case.settings, outputs, 0.0).p if compare else None
        contexts = {
            name: Contexts(
                rows_along(case.target, in_order(case.settings, name), outputs, error), q
            )
            for name in orders
        }
        spots = [(prompt, tokens, i) for prompt, tokens in outputs for i in range(len(tokens))]
        tokens = np.array([tokens[i] for _, tokens, i in spots])
        late = np.array([i >= _LATE for _, _, i in spots])
        remark = f" ({case.describe()})"

        def part(rows: np.ndarray, group: str) -> Draws:
            def place(index: int) -> tuple[Sequence[int], Sequence[int], str]:
                prompt, output, position = spots[rows[index]]
                return prompt, output[:position], remark

            return Draws(contexts, rows, tokens[rows], place, group)

        groups = ((~late, "early in the output"), (late, "late in the output"))
        return [part(np.flatnonzero(chosen), group) for chosen, group in groups if chosen.any()]

    def draw(tokens: int) -> tuple[list[Draws], list[Breach]]:
        draws: list[Draws] = []
        breaches: list[Breach] = []
        while tokens > 0:
            case = next(upcoming)
            outputs = decoder.outputs(case)
            breaches += [breach for output in outputs for breach in output.breaches]
            pairs = zip(case.prompts, outputs, strict=True)
            if made := [(prompt, output.tokens) for prompt, output in pairs if output.tokens]:
                draws += draws_of(case, list(made))
            tokens -= case.max_new_tokens * len(case.prompts)
        return draws, breaches

    return Stream(draw, orders, max(token_rounding(case, dtype) for case in first), inputs)
