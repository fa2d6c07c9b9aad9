"""Scenarios judged token by token: long outputs, wide vocabularies, greedy runs, ragged batches."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from losscheck.checks.decoder.calling import DRAFTS, Decoder, DecoderCase
from losscheck.checks.decoder.rounds import Rounds
from losscheck.checks.decoder.target import (
    in_order,
    logit_error,
    probabilities_along,
    rows_along,
    token_rounding,
)
from losscheck.checks.harness.extremes import judge_extremes
from losscheck.checks.harness.outputs import Violation, impossible_token
from losscheck.checks.harness.tokens import (
    Contexts,
    Draws,
    Stream,
    judge_greedy,
    judge_tokens,
    row_group,
)
from losscheck.report import Finding
from losscheck.settings import distinct_orders

Cases = Callable[[np.random.Generator], Sequence[DecoderCase]]
"""One round of a scenario. Each round has new prompts."""

Fails = Callable[[Cases, int], bool]
"""Whether other cases fail too, in at most so many tokens."""

_LATE = 64  # tokens from this position on are also tested apart, for faults that build up
_FAR = (512, 2048, 4096)  # and so are those with more context than each of these
_LOGITS_AT_ONCE = 2**16  # the many temporary copies of so few stay in the processor's cache


def judge_long(decoder: Decoder, cases: Cases, least: int = 0) -> Iterator[Finding]:
    run = decoder.run
    first = cases(run.rng)
    one_round = sum(case.budget for case in first)
    stream = _stream(decoder, first, cases)
    if "greedy" in run.scenario.checks:
        return judge_greedy(run, stream, one_round)
    if "distribution" not in run.scenario.checks:
        least = one_round
    return judge_tokens(run, dataclasses.replace(stream, least_samples=least))


def judge_ragged(
    decoder: Decoder,
    cases: Cases,
    check: str,
    least: int,
    explain: Callable[[Fails], str | None] = lambda fails: None,
) -> Iterator[Finding]:
    """Judge ragged batches as `check` would. It is a fault of batching if rows alone are right."""

    def judged(each: Cases, most: int | None = None) -> list[Finding]:
        run, most = decoder.run, most or decoder.run.options.max_samples
        inner = dataclasses.replace(
            run,
            scenario=dataclasses.replace(
                run.scenario, checks=(check, "support", "length", "stopping")
            ),
            options=dataclasses.replace(
                run.options, only=None, skip=None, shard=None, max_samples=most
            ),
            alpha=run.alpha / 2,
        )
        return list(judge_long(dataclasses.replace(decoder, run=inner), each, least))

    def alone(rng: np.random.Generator) -> list[DecoderCase]:
        return [case.row(index) for case in cases(rng) for index in range(len(case.prompts))]

    together = judged(cases)
    failed = next((finding for finding in together if finding.verdict == "fail"), None)
    if failed is None:
        yield together[0].model_copy(update={"check": "batching"})
    elif failures := [finding for finding in judged(alone) if finding.verdict == "fail"]:
        yield from failures
        message = "Rows are wrong even alone, so batching cannot be judged until that is mended."
        yield decoder.run.finding("batching", "inconclusive", message)
    else:
        cause = explain(lambda *other: any(each.verdict == "fail" for each in judged(*other)))
        yield failed.model_copy(update={"check": "batching", "cause": cause or failed.cause})


def judge_ties(decoder: Decoder, cases: Cases) -> Iterator[Finding]:
    """Any maximiser is right, but a greedy decoder should choose the same one each time."""
    yield from judge_long(decoder, cases)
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


def judge_forced(decoder: Decoder, case: DecoderCase) -> Iterator[Finding]:
    def attempt() -> list[Violation]:
        tokens = decoder.outputs(case)[0].tokens
        if not tokens:
            return []
        error = logit_error(case.target, decoder.run.options.precision)
        (rows,) = rows_along(case.target, [case.settings], [(case.prompt, tokens)], error)
        return [
            impossible_token(case.prompt, tokens[:index], token)
            for index, token in enumerate(tokens)
            if rows.p[index, token] == 0 and not rows.possible[index, token]
        ]

    return judge_extremes(decoder.run, decoder.subject, attempt, (0, -1))


def _stream(decoder: Decoder, first: Sequence[DecoderCase], cases: Cases) -> Stream:
    run, dtype = decoder.run, decoder.run.options.precision
    fullest = max(first, key=lambda case: len(case.settings.active()))
    orders = distinct_orders(fullest.settings, run.options.orders)
    rounds = Rounds(decoder, first)
    upcoming = itertools.chain(
        first, itertools.chain.from_iterable(map(cases, itertools.repeat(run.rng)))
    )

    def draw(tokens: int) -> tuple[list[Draws], list[Violation]]:
        alike: dict[str, list[_Made]] = defaultdict(list)  # their rows are computed together
        violations: list[Violation] = []
        while tokens > 0 or not rounds.telling:
            case = next(upcoming)
            tokens -= case.budget
            for row, output in enumerate(rounds.outputs(case)):
                violations += output.violations
                if output.tokens:
                    own, place = (case.row(row), 0) if case.rows else (case, row)
                    key = repr((own.target, own.draft, own.settings))
                    alike[key].append(_Made(own, place, output.tokens, bool(case.rows)))
        parts = (part for made in alike.values() for part in _cut_up(made))
        return [d for part in parts for d in _draws(decoder, part, list(orders))], violations

    return Stream(draw, orders, max(token_rounding(case, dtype) for case in first), rounds.describe)


class _Made(NamedTuple):
    case: DecoderCase
    row: int
    tokens: Sequence[int]
    mixed: bool  # it is one row of a mixed batch

    @property
    def prompt(self) -> Sequence[int]:
        return self.case.prompts[self.row]

    def group_at(self, position: int) -> str:
        if self.mixed:
            unseeded = "unseeded " * (self.case.seed is None)
            return f"in {unseeded}rows with {self.case.settings.active() or 'no settings'}"
        if (rows := len(self.case.prompts)) > 1:
            return row_group(self.row, rows)
        if passed := [limit for limit in _FAR if len(self.prompt) + position > limit]:
            return f"past position {passed[-1]:,}"
        return "late in the output" if position >= _LATE else "early in the output"


def _cut_up(made: Sequence[_Made]) -> Iterator[Sequence[_Made]]:
    case = made[0].case
    size = max(1, _LOGITS_AT_ONCE // (case.max_new_tokens * case.target.vocabulary))
    return (made[start : start + size] for start in range(0, len(made), size))


def _draws(decoder: Decoder, made: Sequence[_Made], orders: Sequence[str]) -> Iterator[Draws]:
    """The tokens of outputs that share their models and settings, with the distribution of each."""
    run, case = decoder.run, made[0].case
    outputs = [(each.prompt, each.tokens) for each in made]
    error, q = logit_error(case.target, run.options.precision), None
    drafts = not decoder.subject.names.isdisjoint(DRAFTS) and not case.draft.cut_from
    if "distribution" in run.scenario.checks and drafts:
        q = probabilities_along(case.draft, case.settings, outputs)
    distributions = rows_along(
        case.target, [in_order(case.settings, o) for o in orders], outputs, error
    )
    if case.settings.greedy and "distribution" in run.scenario.checks:
        # Beside sampled rows, these must be possible, and are no evidence on the distribution.
        distributions = [dataclasses.replace(d, slack=d.slack + 1) for d in distributions]
    contexts = {
        name: Contexts(distribution, q)
        for name, distribution in zip(orders, distributions, strict=True)
    }
    spots = [(each, position) for each in made for position in range(len(each.tokens))]
    tokens = np.array([each.tokens[position] for each, position in spots])
    groups = np.array([each.group_at(position) for each, position in spots])

    def place(rows: np.ndarray, index: int) -> tuple[Sequence[int], Sequence[int], str]:
        each, position = spots[rows[index]]
        return each.prompt, each.tokens[:position], f" ({each.case.describe()})"

    for group in np.unique(groups).tolist():
        rows = np.flatnonzero(groups == group)
        yield Draws(contexts, rows, tokens[rows], functools.partial(place, rows), group)
