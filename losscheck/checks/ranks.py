"""`check_ranks`: one convention must fit every row, and two paths must agree.

Conventions differ only on ties, so most scenarios plant them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from losscheck.checks.harness.calls import Input
from losscheck.checks.harness.plan import CheckPlan, read_options
from losscheck.checks.harness.pool import run_check
from losscheck.checks.harness.run import Run, Scenario
from losscheck.errors import SubjectError, UsageError
from losscheck.judges.logprobs.ranking import CONVENTIONS, Convention
from losscheck.keywords import Progress, given, names_its_keywords
from losscheck.report import Finding, Report, Witness
from losscheck.subjects.function import Subject, bind, show_call

KNOWN = ("logprobs", "token_ids", "device")

_TIES_ASKED = 4  # of the tokens that tie in a row; sort positions must all differ


@names_its_keywords
def check_ranks(
    f: Callable[..., Any],
    g: Callable[..., Any] | None = None,
    *,
    against: Callable[..., Any] | None = None,
    seed: int = 0,
    alpha: float = 1e-6,
    tolerance: float | None = None,
    resolution: float | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device = "auto",
    method: str = "auto",
    only: str | Sequence[str] | None = None,
    skip: str | Sequence[str] | None = None,
    strict: bool = False,
    fail_fast: bool = False,
    max_samples: int | None = None,
    shard: tuple[int, int] | None = None,
    timeout: float | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Check a function from `logprobs [B, V]` and `token_ids [B]` to ranks `[B]`.

    `f` passes if one convention (>, >= or sort position; from 0 or 1) fits every row. With `g`,
    or `against`, the two must also agree on every row.
    """
    against = g if against is None else against
    return run_check(plan, **given(locals(), "g"))


def plan(
    f: Callable[..., Any], against: Callable[..., Any] | None = None, **options: Any
) -> CheckPlan:
    subjects = [bind(each, KNOWN) for each in (f, against) if each is not None]
    for subject in subjects:
        if not {"logprobs", "token_ids"} <= subject.names:
            raise UsageError(f"{subject.label} must name both logprobs and token_ids")
    scenarios = [
        Scenario(name, ("ranks",), partial(_run, subjects, rows)) for name, rows in _ROWS.items()
    ]
    chosen = read_options("ranks", options, ())
    other = subjects[1] if subjects[1:] else None
    return CheckPlan("ranks", subjects[0], chosen, scenarios, review=one_convention, against=other)


def _normal(rng: np.random.Generator, rows: int, vocabulary: int, scale: float = 2.0) -> Tensor:
    return torch.from_numpy(rng.standard_normal((rows, vocabulary)) * scale)


def _logprobs(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1).float()


def _masked(rng: np.random.Generator) -> Tensor:
    logits = _normal(rng, 4, 24).round()
    return _logprobs(logits.masked_fill(logits < logits.median(-1, True).values, -math.inf))


def _neighbours(rng: np.random.Generator) -> Tensor:
    """Pairs that differ in the last bit of a float32, which any narrowing turns into ties."""
    values = _logprobs(_normal(rng, 4, 8)) - math.log(2)
    return torch.cat([values, values.nextafter(values * 2)], -1)


_ROWS: dict[str, Callable[[np.random.Generator], Tensor]] = {
    "no ties": lambda rng: _logprobs(_normal(rng, 4, 17)),
    "planted ties": lambda rng: _logprobs(_normal(rng, 8, 13, 1.0).round()),
    "every token ties": lambda rng: _logprobs(_normal(rng, 1, 6, 0.0)),
    "masked tokens": _masked,
    "near ties": _neighbours,
    "very low logprobs": lambda rng: _logprobs(_normal(rng, 3, 40, 8.0).round() * 20),
    "bfloat16 ties": lambda rng: _logprobs(_normal(rng, 3, 1000)).bfloat16().float(),
    "float16 ties, large vocabulary": lambda rng: _logprobs(_normal(rng, 1, 70_001)).half().float(),
}


@dataclass(frozen=True)
class _Question:
    row: int
    token: int
    above: int  # how many tokens are better
    ties: int  # how many others are equal


def _questions(rows: Tensor, rng: np.random.Generator) -> list[_Question]:
    """In each row: the best token, the worst, the last id and two at random, with their ties."""
    questions = []
    for index, row in enumerate(rows.float().numpy()):
        allowed = np.flatnonzero(row > -np.inf)
        tokens = [
            row.argmax(),
            allowed[row[allowed].argmin()],
            allowed[-1],
            *rng.choice(allowed, 2),
        ]
        for value in np.unique(row[tokens]):
            tied, above = np.flatnonzero(row == value), int((row > value).sum())
            for token in rng.permutation(tied)[:_TIES_ASKED]:
                questions.append(_Question(index, int(token), above, len(tied) - 1))
    return [questions[index] for index in rng.permutation(len(questions))]


def _run(
    subjects: Sequence[Subject], make_rows: Callable[[np.random.Generator], Tensor], run: Run
) -> Iterator[Finding]:
    rows = make_rows(run.rng).to(run.options.precision)
    asked = _questions(rows, run.rng)
    # Engines take other paths for one row than for a batch.
    singles = sorted(asked, key=lambda each: (not each.ties, each.row, each.above))[:8]
    batches = [asked, asked[:3], *([each] for each in singles)]
    questions = [each for batch in batches for each in batch]
    first, *others = (
        [rank for batch in batches for rank in _ask(run, subject, rows, batch)]
        for subject in subjects
    )
    run.calls.tokens += len(questions)
    misses = {each: _misses(each, questions, first) for each in CONVENTIONS}
    fitting = [str(each) for each in CONVENTIONS if not misses[each]]
    if not fitting:
        yield _no_fit(run, misses, questions, first)
    elif others and others[0] != first:
        yield _disagreement(run, subjects, questions, first, others[0])
    else:
        ties = sum(each.ties > 0 for each in questions)
        message = f"{len(questions)} ranks, {ties} of them at ties, fit {_listed(fitting)}."
        message += " Both functions agree." if others else ""
        yield run.finding("ranks", "pass", message, details={"conventions": fitting})


def _ask(run: Run, subject: Subject, rows: Tensor, batch: Sequence[_Question]) -> list[int]:
    arguments = {
        "logprobs": rows[[each.row for each in batch]].to(run.device),
        "token_ids": torch.tensor([each.token for each in batch], device=run.device),
        "device": run.device,
    }
    asked = Input((subject.label, tuple(batch)), len(batch))
    answer = run.calls.make(subject, arguments, lambda: show_call(subject, arguments), asked)
    try:
        ranks = torch.as_tensor(answer, device="cpu").double()
        valid = ranks.shape in ((len(batch),), (len(batch), 1)) and bool((ranks % 1 == 0).all())
    except (TypeError, ValueError, RuntimeError):
        valid = False
    if not valid:
        raise SubjectError(
            f"{show_call(subject, arguments)} must return one whole number for each of "
            f"{len(batch)} rows, not {' '.join(repr(answer).split())[:100]}"
        )
    return ranks.flatten().long().tolist()


def _misses(convention: Convention, questions: list[_Question], ranks: list[int]) -> list[int]:
    """The questions that `convention` cannot explain. A sort gives each token its own place."""
    misses = []
    holders: dict[tuple[int, int], int] = {}
    places: dict[tuple[int, int], int] = {}
    for index, (question, rank) in enumerate(zip(questions, ranks, strict=True)):
        low, high = convention.span(question.above, question.ties)
        shared = holders.setdefault((question.row, rank), question.token) != question.token
        moved = places.setdefault((question.row, question.token), rank) != rank
        if not low <= rank <= high or (convention.rule == "sort position" and (shared or moved)):
            misses.append(index)
    return misses


def _no_fit(
    run: Run, misses: dict[Convention, list[int]], questions: list[_Question], ranks: list[int]
) -> Finding:
    nearest = min(CONVENTIONS, key=lambda each: len(misses[each]))
    question, rank = questions[misses[nearest][0]], ranks[misses[nearest][0]]
    low, high = nearest.span(question.above, question.ties)
    wanted = str(low) if low == high else f"a place of its own from {low} to {high}"
    message = (
        f"No convention fits. The nearest ({nearest}) misses {len(misses[nearest])} of "
        f"{len(ranks)} ranks: {_described(question)} has rank {rank}, not {wanted}."
    )
    at_ties = all(
        0 <= rank - nearest.base - each.above <= each.ties
        for each, rank in zip(questions, ranks, strict=True)
    )
    cause = "ties are counted one way on some rows and another way on others" if at_ties else None
    witness = Witness(token=question.token, expected=low, observed=rank)
    return run.finding("ranks", "fail", message, witness=witness, cause=cause)


def _disagreement(
    run: Run,
    subjects: Sequence[Subject],
    questions: list[_Question],
    first: list[int],
    second: list[int],
) -> Finding:
    differing = [
        i for i, (one, other) in enumerate(zip(first, second, strict=True)) if one != other
    ]
    index = differing[0]
    message = (
        f"The two functions differ on {len(differing)} of {len(first)} ranks: "
        f"{_described(questions[index])} has rank {first[index]} from {subjects[0].label} and "
        f"{second[index]} from {subjects[1].label}."
    )
    followed = [
        next((each for each in CONVENTIONS if not _misses(each, questions, ranks)), None)
        for ranks in (first, second)
    ]
    cause = None
    if followed[1] is not None and followed[0] != followed[1]:
        cause = f"one follows ({followed[0]}) and the other ({followed[1]})"
    witness = Witness(token=questions[index].token, expected=first[index], observed=second[index])
    return run.finding("ranks", "fail", message, witness=witness, cause=cause)


def one_convention(findings: Sequence[Finding]) -> list[Finding]:
    """Each scenario passed under some convention. One must serve for all of them."""
    fits: dict[str, Any] = {f.scenario: f.details["conventions"] for f in findings if f.details}
    if len(fits) < max(2, len(findings)):
        return []
    common = [str(each) for each in CONVENTIONS if all(str(each) in fit for fit in fits.values())]
    if common:
        message = f"Ranks follow {_listed(common)}."
        details: Any = {"conventions": common}
        return [Finding(check="ranks", verdict="pass", message=message, details=details)]
    message = "No one convention fits every scenario. " + " ".join(
        f"[{scenario}] fits {_listed(fit)}." for scenario, fit in fits.items()
    )
    return [Finding(check="ranks", verdict="fail", message=message)]


def _described(question: _Question) -> str:
    return f"token {question.token}, with {question.above} better and {question.ties} equal,"


def _listed(conventions: Sequence[str]) -> str:
    return " or ".join(f"({each})" for each in conventions)
