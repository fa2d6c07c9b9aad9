"""The ways in which a verifier is judged on one case."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from losscheck.checks.harness.arrays import (
    CHEAP_SAMPLES,
    CHEAP_VOCABULARY,
    SMALL_BATCH,
    SMALL_BATCH_SAMPLES,
    groups_of_rows,
    judge_rows_and_calls,
    judge_streams,
)
from losscheck.checks.harness.distribution import (
    Rows,
    SequenceDistribution,
    next_token_distribution,
)
from losscheck.checks.harness.explain import speculation_mistakes
from losscheck.checks.harness.extremes import judge_extremes, why_not_forced
from losscheck.checks.harness.joint import Trial, judge_joint
from losscheck.checks.harness.outputs import Violation, impossible_token
from losscheck.checks.harness.tokens import Contexts, Draws, Stream, judge_greedy, judge_tokens
from losscheck.checks.verifier.calling import Verifier
from losscheck.checks.verifier.cases import Batch
from losscheck.checks.verifier.experiment import experiment_of
from losscheck.errors import SubjectError
from losscheck.exact import forced
from losscheck.report import Finding
from losscheck.settings import Settings

_ONE_ORDER = {"": [""]}  # a verifier's rows are already processed


def judge_small(verifier: Verifier) -> Iterator[Finding]:
    """The joint distribution of a case that has a row for every prefix."""
    run, case = verifier.run, verifier.case
    trial = Trial(
        experiment_of(verifier),
        {"": SequenceDistribution([Rows.given(p) for p in verifier.target.distributions])},
        _ONE_ORDER,
        rounding=verifier.rounding * len(case.p),
        inputs=case.inputs,
        mistakes=lambda _: speculation_mistakes(
            verifier.target.distributions, _proposals(verifier)
        ),
        least_samples=_least_samples(verifier),
    )
    return judge_joint(run, trial)


def judge_large(verifier: Verifier, by_row: bool = False) -> Iterator[Finding]:
    """Token by token, on batches of different rows and of many sizes, or `by_row` on small ones."""
    run, case = verifier.run, verifier.case
    q = [*_proposals(verifier), None]
    contexts = [
        Contexts(_distribution(verifier, p), q[depth], "input row")
        for depth, p in enumerate(verifier.target.distributions)
    ]

    def place(before: NDArray, index: int) -> tuple[list, list, str]:
        return [], before[index].tolist(), f" ({case.inputs})"

    def draws_of(batch: Batch, tokens: NDArray) -> Iterator[Draws]:
        rows = batch.contexts[:, 0]
        groups = groups_of_rows(len(rows)) if by_row else np.full(len(rows), "")
        for depth in range(len(case.p)):
            live = tokens[:, depth] >= 0
            rows, tokens, groups = rows[live], tokens[live], groups[live]
            for group in np.unique(groups).tolist():
                own, name = groups == group, f"position {depth} {group}".strip()
                where = partial(place, tokens[own, :depth])
                yield Draws({"": contexts[depth]}, rows[own], tokens[own, depth], where, name)
            if depth < len(case.q):
                rows = case.after(depth, rows, tokens[:, depth])

    def draw(count: int) -> tuple[list[Draws], list[Violation]]:
        batches, outputs = [], []
        violations: list[Violation] = []
        while count > 0:  # the batches shrink as the count is neared, down to a single row
            size = SMALL_BATCH if by_row else min(verifier.rows_per_call, -(-count // len(case.p)))
            batches.append(verifier.drafter.draw(run.rng, size))
            tokens, _, broken = verifier.emitted(batches[-1])
            outputs.append(tokens)
            violations += broken
            count -= max(size, int((tokens >= 0).sum()))
        return list(draws_of(Batch.joined(batches), np.concatenate(outputs))), violations

    least = SMALL_BATCH_SAMPLES if by_row else _least_samples(verifier)
    stream = Stream(draw, _ONE_ORDER, verifier.rounding, lambda: case.inputs, least)
    if run.options.greedy:
        tokens = 2000 if case.vocabulary <= CHEAP_VOCABULARY else 64
        return judge_greedy(run, stream, min(tokens, run.options.max_samples or tokens))
    return judge_tokens(run, stream)


def judge_seeding(verifier: Verifier) -> Iterator[Finding]:
    batch = verifier.drafter.draw(verifier.run.rng, 64)
    seeded = not verifier.subject.names.isdisjoint(("generator", "seed"))
    return judge_streams(verifier.run, seeded, lambda seed: verifier(batch, seed))


def judge_independence(verifier: Verifier) -> Iterator[Finding]:
    """On copies of the likeliest draft, which the target accepts about half the time."""
    rows = 4 if verifier.run.options.batched else 1
    _, batch = max(verifier.drafter.every_draft(), key=lambda each: each[0])
    copies = batch.rows([0] * rows)
    return judge_rows_and_calls(verifier.run, rows, lambda: verifier(copies))


def judge_forced(verifier: Verifier) -> Iterator[Finding]:
    """Every draft at once, some of which the target rules out, under extreme draws."""
    batches = [batch for _, batch in verifier.drafter.every_draft()]
    whole = Batch.joined(batches)
    distribution = SequenceDistribution([Rows.given(p) for p in verifier.target.distributions])

    def attempt() -> list[Violation]:
        # An unbatched subject makes its first draws on the first row alone.
        outputs = verifier.emitted(whole if verifier.run.options.batched else batches[0])[0]
        emitted = [[token for token in row if token >= 0] for row in outputs.tolist()]
        return [
            impossible_token((), tokens[:depth], tokens[depth], f" ({verifier.case.inputs})")
            for tokens in emitted
            if (depth := distribution.first_impossible(tokens)) is not None
        ]

    return judge_extremes(verifier.run, verifier.subject, attempt, (0, -1))


def judge_broken_rows(verifier: Verifier) -> Iterator[Finding]:
    """Rows with no right answer, or with next to none. Raising is fine; a wrong token is not.

    Token 0 is ruled out in the case, whose q equals its p.
    """
    run, tables = verifier.run, verifier.target.tensors
    batch = verifier.drafter.draw(run.rng, 8)
    verifier(batch)  # on sound rows, raising is not fine
    if reason := why_not_forced(verifier.subject, lambda: verifier(batch)):
        run.untested.append(reason)
        return
    # A subject that sums or multiplies in this dtype sees p fall short of q by as much.
    shortfall = 1 - 4 * torch.finfo(run.options.precision).eps
    for table in (table for name, table in tables.items() if name.endswith("probs")):
        table.mul_(shortfall)
    with forced("top_coin", call=0, subject=verifier.subject.function):
        empty = _wrong_token(verifier, batch)
    for table in tables.values():
        table[0] = torch.nan
    problems = {
        f"p falls short of q by rounding (about {1 - shortfall:.1g} of drafts are then rejected, "
        "with an empty residual)": empty,
        "the target's row is NaN": _wrong_token(verifier, batch),
    }
    for situation, wrong in problems.items():
        if wrong:
            cause = "an argmax or a search over an empty or NaN row is taken for a draw."
            yield run.finding("support", "warning", f"When {situation}, {wrong}.", cause=cause)
    if not any(problems.values()):
        yield run.finding("support", "pass", "An empty residual or a NaN row gave no wrong token.")


def _wrong_token(verifier: Verifier, batch: Batch) -> str | None:
    try:
        first = verifier(batch)[:, 0]
    except SubjectError as error:
        return None if error.__cause__ else str(error)
    return "the subject emits token 0, which the target rules out" if (first == 0).any() else None


def _distribution(verifier: Verifier, p: NDArray) -> Rows:
    if not verifier.run.options.greedy:
        return Rows.given(p)
    # Taking a softmax or a logarithm can merge two values that are an epsilon or two apart.
    error = 2 * torch.finfo(verifier.run.options.precision).eps
    return next_token_distribution(
        torch.from_numpy(p).log().numpy(), Settings(temperature=0), (), error
    )


def _proposals(verifier: Verifier) -> Sequence[NDArray]:
    """For each depth, the distribution of the first draft."""
    if verifier.children != "top_k":
        return [q[0] for q in verifier.draft.distributions]
    tokens = np.arange(verifier.case.vocabulary)
    return [(ranked[:, :1] == tokens).astype(float) for ranked in verifier.drafter.ranked]


def _least_samples(verifier: Verifier) -> int:
    cheap = verifier.run.options.batched and verifier.case.vocabulary <= CHEAP_VOCABULARY
    return CHEAP_SAMPLES if cheap else 0
