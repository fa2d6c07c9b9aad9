"""Calling a sampler on rows of logits, and the ways in which it is judged."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from losscheck.checks.harness import arrays
from losscheck.checks.harness.calls import Input
from losscheck.checks.harness.counting import Counting
from losscheck.checks.harness.distribution import (
    Rows,
    SequenceDistribution,
    next_token_distribution,
)
from losscheck.checks.harness.enumeration import Experiment
from losscheck.checks.harness.extremes import judge_extremes
from losscheck.checks.harness.joint import Trial, judge_joint
from losscheck.checks.harness.outputs import CheckedOutput, Violation, impossible_token
from losscheck.checks.harness.run import Run
from losscheck.checks.harness.tokens import Contexts, Draws, Stream, judge_greedy, judge_tokens
from losscheck.checks.sampler.mistakes import known_mistakes
from losscheck.report import Finding
from losscheck.settings import Settings, distinct_orders
from losscheck.subjects.function import Subject

BY_ROW = {"temperature": "temperatures", "top_k": "top_ks", "top_p": "top_ps", "min_p": "min_ps"}


@dataclass
class Sampler:
    """The subject on a few rows of logits, under one set of settings."""

    subject: Subject
    run: Run
    given: NDArray  # [R, V]
    settings: Settings
    what: str
    seeded: Sequence[bool] = (True,)  # for a subject that names `seeds`: the pattern of the rows
    mixed: Sequence[Settings] = ()  # those of each row; `settings` then holds all that any has
    calls: int = 0

    @functools.cached_property
    def logits(self) -> torch.Tensor:
        return torch.from_numpy(self.given).to(self.run.device, self.run.options.precision)

    @functools.cached_property
    def orders(self) -> dict[str, list[str]]:
        return distinct_orders(self.settings, self.run.options.orders)

    @functools.cached_property
    def distributions(self) -> dict[str, Rows]:
        return {name: self._in_order(name) for name in self.orders}

    def _in_order(self, order: str) -> Rows:
        if not self.mixed:
            return self.distribution(dataclasses.replace(self.settings, order=order))
        each = [self.distribution(dataclasses.replace(own, order=order)) for own in self.mixed]
        parts = ((rows.p[i], rows.possible[i], rows.slack[i]) for i, rows in enumerate(each))
        return Rows(*map(np.stack, zip(*parts, strict=True)))

    @functools.cached_property
    def _columns(self) -> dict[str, torch.Tensor]:
        """The settings that the subject takes by row, for each row of `given`."""
        each = self.mixed or [self.settings] * len(self.given)
        return {
            plural: torch.tensor(
                [getattr(own, name) for own in each],
                dtype=torch.long if name == "top_k" else torch.float32,
                device=self.run.device,
            )
            for name, plural in BY_ROW.items()
            if plural in self.subject.names
        }

    @property
    def rounding(self) -> float:
        """Dividing logits of up to 8 in this dtype moves each by up to 2 epsilons."""
        return (
            2 * torch.finfo(self.run.options.precision).eps / min(self.settings.temperature or 1, 1)
        )

    @functools.cached_property
    def inputs(self) -> str:
        settings = "".join(f", {name}={value}" for name, value in self.settings.active().items())
        if self.mixed:
            listed = (f"{row}: {own.active() or 'none'}" for row, own in enumerate(self.mixed))
            settings = f", in any order and with their own settings ({'; '.join(listed)})"
        return f"{self.what}, V={self.given.shape[-1]:,}{settings}"

    def distribution(self, settings: Settings) -> Rows:
        # The floor is for the cumulative sum of top_p, which in float32 can be off by 1e-4 at a
        # real vocabulary. Greedy sums nothing.
        error = max(torch.finfo(self.run.options.precision).eps, 1e-6 if settings.greedy else 5e-5)
        return next_token_distribution(self.logits.cpu().double().numpy(), settings, (), error)

    def __call__(self, rows: NDArray, seed: int | None = None) -> NDArray:
        """A token for each of `rows`. With `seed`, each seeded row's seed follows from it."""
        answer = self._ask(torch.from_numpy(rows).to(self.run.device), seed)
        return answer.on_host(rows.shape, range(self.given.shape[-1]))

    def on_first_row(self, copies: int) -> torch.Tensor:
        """A token for each of so many `copies`, which are made and left on the device."""
        answer = self._ask(torch.zeros(copies, dtype=torch.long, device=self.run.device))
        return answer.on_device((copies,), range(self.given.shape[-1]), self.run.device)

    def _ask(self, index: torch.Tensor, seed: int | None = None) -> arrays.Answer:
        run = self.run
        seeds = self._seeds(len(index), seed) if "seeds" in self.subject.names else None
        others = self.settings.to_dict() | {
            "generator": arrays.generator_for(run, self.subject, seed and seed - 1),
            "device": run.device,
        }
        self.calls += 1
        answer = arrays.ask(
            run,
            self.subject,
            lambda: (
                {"logits": self.logits.index_select(0, index), "seeds": seeds and list(seeds)}
                | {name: column[index] for name, column in self._columns.items()}
                | others
            ),
            Input(self.inputs, len(index)),
            watch=self.calls == 1,
        )
        run.calls.reached(self.settings)
        return answer

    def _seeds(self, rows: int, seed: int | None) -> list[int | None]:
        if rows >= arrays.USUAL_ROWS and all(self.seeded) and not seed:  # too many to remember
            return list(self.run.rng.integers(1, 2**31 - 1, rows).tolist())
        pattern = np.resize(self.seeded, rows).tolist()
        return [
            (seed + i if seed else self.run.seed()) if on else None for i, on in enumerate(pattern)
        ]


def judge_row(sampler: Sampler) -> Iterator[Finding]:
    """The distribution of one short row, exactly where possible."""
    vocabulary = sampler.given.shape[-1]
    counting = Counting(sampler.run, sampler.on_first_row, vocabulary, vocabulary)

    def sample(count: int) -> Counter[CheckedOutput]:
        counts = counting(count).tolist()
        return Counter({CheckedOutput((token,)): n for token, n in enumerate(counts) if n})

    def once() -> CheckedOutput:
        return CheckedOutput(tuple(sampler(np.zeros(1, int)).tolist()))

    def mistakes(order: str) -> dict[str, list[NDArray]]:
        settings = dataclasses.replace(sampler.settings, order=order)
        return {cause: [p] for cause, p in known_mistakes(sampler.logits, settings).items()}

    experiment = Experiment(sample, once, 2048)
    distributions = {
        name: SequenceDistribution([rows]) for name, rows in sampler.distributions.items()
    }
    trial = Trial(
        experiment,
        distributions,
        sampler.orders,
        sampler.rounding,
        sampler.inputs,
        mistakes,
        (),
        arrays.CHEAP_SAMPLES,
    )
    return judge_joint(sampler.run, trial)


def judge_rows(sampler: Sampler, by_row: bool = False) -> Iterator[Finding]:
    """Token by token, on batches that mix the rows; `by_row`, on small ones."""
    run, vocabulary = sampler.run, sampler.given.shape[-1]
    contexts = {
        name: Contexts(rows, None, "input row") for name, rows in sampler.distributions.items()
    }

    def place(_: int) -> tuple[Sequence[int], Sequence[int], str]:
        return (), (), f" ({sampler.inputs})"

    def draw(count: int) -> tuple[list[Draws], list[Violation]]:
        step = max(1, min(arrays.rows_per_call(run, vocabulary), count // 3))
        if by_row:
            step, count = arrays.SMALL_BATCH, count + -count % arrays.SMALL_BATCH
        rows = run.rng.integers(len(sampler.given), size=count)
        batches = np.split(rows, range(step, count, step))
        tokens = np.concatenate([sampler(batch) for batch in batches])
        seeded = np.concatenate([np.resize(sampler.seeded, len(batch)) for batch in batches])
        names = {True: "seeded rows", False: "unseeded rows"} if len(sampler.seeded) > 1 else {}
        groups = {names.get(on, ""): seeded == on for on in sorted(set(sampler.seeded))}
        if by_row:
            places = arrays.groups_of_rows(count)
            groups = {name: places == name for name in np.unique(places).tolist()}
        return [Draws(contexts, rows[g], tokens[g], place, name) for name, g in groups.items()], []

    cheap = vocabulary <= arrays.CHEAP_VOCABULARY
    least = arrays.SMALL_BATCH_SAMPLES if by_row else arrays.CHEAP_SAMPLES * cheap
    stream = Stream(draw, sampler.orders, sampler.rounding, lambda: sampler.inputs, least)
    if sampler.settings.greedy:
        return judge_greedy(run, stream, 512 if cheap else 16)
    return judge_tokens(run, stream)


def judge_ties(sampler: Sampler) -> Iterator[Finding]:
    yield from judge_rows(sampler)
    rows = np.arange(len(sampler.given)).repeat(8)
    if not np.array_equal(sampler(rows), sampler(rows)):
        yield sampler.run.finding(
            "greedy",
            "warning",
            "Two greedy calls on the same rows differ: exact ties are broken at random.",
            cause="greedy decoding is imitated by sampling at a tiny temperature.",
        )


def judge_seeding(sampler: Sampler) -> Iterator[Finding]:
    rows, names = np.zeros(256, int), sampler.subject.names
    seeded = "generator" in names or ("seeds" in names and any(sampler.seeded))
    # Only seeded rows need repeat, whatever their neighbours draw.
    kept = np.resize(sampler.seeded if any(sampler.seeded) else (True,), len(rows))
    return arrays.judge_streams(sampler.run, seeded, lambda seed: sampler(rows, seed)[kept])


def judge_independence(sampler: Sampler) -> Iterator[Finding]:
    return arrays.judge_rows_and_calls(sampler.run, 4, lambda: sampler(np.zeros(4, int))[:, None])


def judge_forced(sampler: Sampler) -> Iterator[Finding]:
    rows = np.arange(len(sampler.given))
    possible = np.any([distribution.possible for distribution in sampler.distributions.values()], 0)

    def attempt() -> list[Violation]:
        tokens = sampler(rows)
        remark = f" ({sampler.inputs})"
        return [impossible_token((), (), int(t), remark) for t in tokens[~possible[rows, tokens]]]

    return judge_extremes(sampler.run, sampler.subject, attempt, (0, -1))
