"""The list of scenarios for a verifier of chains or of trees."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from losscheck import strategies
from losscheck.checks.harness.arrays import CHEAP_SAMPLES
from losscheck.checks.harness.forms import other_forms
from losscheck.checks.harness.outcome import unless_it_raises
from losscheck.checks.harness.run import Run, RunOptions, Scenario
from losscheck.checks.harness.sampling import plan_looks
from losscheck.checks.harness.search import search
from losscheck.checks.verifier import cases, judging
from losscheck.checks.verifier.calling import Verifier
from losscheck.checks.verifier.cases import VerifierCase, by_position, chain, synthetic
from losscheck.checks.verifier.causes import judge_and_shrink
from losscheck.models.real_rows import NAMES
from losscheck.report import Finding
from losscheck.subjects.function import Subject

# These draw enough to find a faint bias. Where p equals q every row ends in a bonus token, and
# with disjoint supports in a residual, so a bias in either shows at its full size.
_MAIN = (
    *("plain", "two tokens", "zipf", "p equals q", "disjoint supports", "ragged"),
    *("two siblings", "two levels"),
)
_SAMPLED = ("distribution", "support", "length")
_FORK, _THREE, _LOPSIDED = (-1, -1), (-1, -1, -1), (-1, -1, 0, 0)
_DEEP = (-1, -1, -1, 0, 0, 1, 1, 2, 3, 3, 5, 8)
_DEPTH_FIRST = (-1, 0, 1, 0, -1, 4, 4, -1)  # the others are listed level by level

# No event where c are expected has a chance of exp(-c). Sharing alpha among scenarios, looks and
# tests takes about 11 nats, and 5 more let a bias a little under the residual show too.
_SHARED_NATS = 16


@dataclass(frozen=True)
class Scenarios:
    subject: Subject
    options: RunOptions
    children: str

    def for_chains(self) -> Iterator[Scenario]:
        ragged = "draft_lengths" in self.subject.names
        if not self.options.greedy:
            for name, pair, size, drafts in (
                ("plain", cases.varied, 3, 2),
                ("two tokens", cases.varied, 2, 4),
                ("uniform", cases.uniform, 4, 1),
                ("zipf", cases.zipf, 5, 1),
                ("peaked", cases.peaked, 4, 1),
                ("close", cases.close, 3, 1),
                ("p equals q", cases.equal, 3, 2),
                ("disjoint supports", cases.disjoint, 4, 1),
                ("zeros", cases.sparse, 4, 2),
                ("ties", cases.tied, 4, 1),
                ("certain drafts", cases.certain, 2, 8),
            ):
                yield self._small(name, partial(synthetic, pair, size, chain(drafts)))
            yield Scenario("faint residual", _SAMPLED, self._faint_residual)
            if ragged:
                yield self._small(
                    "ragged", partial(synthetic, cases.varied, 3, chain(2), ragged=True)
                )
            if self.options.batched:
                one = partial(synthetic, cases.varied, 4, chain(1), rows=1)
                yield self._scenario(
                    "each row", _SAMPLED, one, partial(judging.judge_large, by_row=True)
                )
            yield Scenario("search", _SAMPLED, self._search)
            yield from self._randomness(chain(1))
            yield from self._other_forms(chain(2))
        else:
            yield self._large("ties", partial(synthetic, cases.tied, 4, chain(3), rows=7))
            yield self._large("close", partial(synthetic, cases.close, 4, chain(1), rows=31))
        yield self._large("eight drafts", partial(synthetic, cases.good, 16, chain(8), rows=7))
        yield self._large("five drafts", partial(synthetic, cases.sparse, 7, chain(5), rows=5))
        if ragged:
            case = partial(synthetic, cases.good, 8, chain(6), rows=7, ragged=True)
            yield self._large("ragged batch", case)
        yield self._large("1,025 tokens", partial(synthetic, cases.zipf, 1025, chain(3), rows=3))
        yield self._large(
            "131,073 tokens", partial(synthetic, cases.zipf, 131_073, chain(1), rows=1)
        )
        for name in NAMES:
            yield self._large(name, partial(cases.real, name))
        if ragged and self.subject.defaults.get("draft_lengths", 0) is None:
            yield self._without("draft_lengths", cases.good)
        # With no such argument, leaving out q could be the way to ask for a greedy match.
        if "greedy" in self.subject.names:
            for name in ("draft_probs", "draft_logits"):
                if self.subject.defaults.get(name, 0) is None:
                    yield self._without(name, cases.certain)
        yield from self._greedy_too(Scenarios.for_chains)

    def for_trees(self) -> Iterator[Scenario]:
        if not self.options.greedy:
            yield self._small("two siblings", partial(synthetic, cases.varied, 4, _FORK))
            yield self._small("three siblings", partial(synthetic, cases.varied, 4, _THREE))
            yield self._small("two levels", partial(synthetic, cases.varied, 3, _LOPSIDED))
            yield self._small("chain", partial(synthetic, cases.varied, 3, chain(2)))
            yield self._small("zeros", partial(synthetic, cases.sparse, 4, _FORK))
            yield self._small("p equals q", partial(synthetic, cases.equal, 3, _FORK))
            yield Scenario("faint residual", _SAMPLED, self._faint_residual)
            if self.children == "with_replacement":
                case = partial(synthetic, cases.varied, 4, _FORK, models=2)
                yield self._small("two draft models", case)
            yield from self._randomness(_FORK)
            yield from self._other_forms(_FORK)
        yield self._large("deep", partial(synthetic, cases.good, 16, _DEEP, rows=7))
        case = partial(synthetic, cases.varied, 5, _DEPTH_FIRST, rows=7)
        yield self._scenario("depth first", self._checks, case, _judge_if_taken)
        yield self._large("ties", partial(synthetic, cases.tied, 5, _LOPSIDED, rows=7))
        yield self._large("1,025 tokens", partial(synthetic, cases.zipf, 1025, _LOPSIDED, rows=3))
        yield from self._greedy_too(Scenarios.for_trees)

    def _greedy_too(self, listed: Callable[..., Iterable[Scenario]]) -> Iterator[Scenario]:
        """A subject that names `greedy` has two modes, and a pass must cover both."""
        if self.options.greedy or "greedy" not in self.subject.names:
            return
        options = dataclasses.replace(self.options, greedy=True)

        def judge(scenario: Scenario, run: Run) -> Iterable[Finding]:
            return scenario.run(dataclasses.replace(run, options=options))

        for each in listed(dataclasses.replace(self, options=options)):
            if each.name not in NAMES:  # they add the time to load them, and nothing to an argmax
                yield Scenario(f"greedy, {each.name}", each.checks, partial(judge, each))

    def _without(self, argument: str, pair: cases.Pair) -> Scenario:
        """An argument that may be None has a path of its own for that."""
        subject = dataclasses.replace(self.subject, names=self.subject.names - {argument})

        def judge(run: Run) -> Iterable[Finding]:
            case = synthetic(pair, 5, chain(3), rows=7)
            return _judge_if_taken(Verifier(subject, run, case, self.children))

        return Scenario(f"no {argument}", self._checks, judge)

    def _other_forms(self, parents: tuple[int, ...]) -> Iterator[Scenario]:
        def judge(run: Run) -> Iterable[Finding]:
            case = synthetic(cases.varied, 3, parents)
            return judging.judge_small(Verifier(self.subject, run, case, self.children))

        def greedy(run: Run) -> Iterable[Finding]:
            run = dataclasses.replace(run, options=dataclasses.replace(run.options, greedy=True))
            case = synthetic(cases.good, 8, parents, rows=7)
            return judging.judge_large(Verifier(self.subject, run, case, self.children))

        if "greedy" in self.subject.names:
            return other_forms(self.options, (*_SAMPLED, "greedy"), [judge, greedy])
        return other_forms(self.options, _SAMPLED, [judge])

    @property
    def _checks(self) -> tuple[str, ...]:
        return ("greedy", "length") if self.options.greedy else _SAMPLED

    def _randomness(self, parents: tuple[int, ...]) -> Iterator[Scenario]:
        def case(p: Any, q: Any) -> Callable[[], VerifierCase]:
            rows = np.array([p, p]) / sum(p), np.array([q]) / sum(q)
            return lambda: dataclasses.replace(by_position(*rows), parents=parents)

        # Whatever the drafts, no token of this case has a chance above a half.
        flat = case([1] * 16, [1, 1, 1] + [0] * 13)
        yield self._scenario("seeds", ("seeding",), flat, judging.judge_seeding)
        checks = ("batching", "seeding") if self.options.batched else ("seeding",)
        even = case([4, 2, 2, 2], [17, 1, 1, 1])
        yield self._scenario("independence", checks, even, judging.judge_independence)
        ends_ruled_out = case([0, 3, 3, 1, 0], [4, 1, 1, 2, 2])
        yield self._scenario("extremes", ("support",), ends_ruled_out, judging.judge_forced)
        same = case([0, 1, 2, 4], [0, 1, 2, 4])
        yield self._scenario("broken rows", ("support",), same, judging.judge_broken_rows)

    def _faint_residual(self, run: Run) -> Iterable[Finding]:
        """As faint as the samples that the run plans can tell from none at all."""
        options, least = run.options, CHEAP_SAMPLES if run.options.batched else 0
        likely = np.full(2, 0.5)  # the sequences in which both drafts are accepted
        planned = options.max_samples if options.shard else plan_looks(run, likely, least)[0]
        assert planned
        # Three tokens, each with an epsilon of rounding and its row's sum off by half of one.
        allowed = run.tolerance(4.5 * torch.finfo(options.precision).eps)
        chance = min(0.5, allowed + (_SHARED_NATS - math.log(options.alpha)) / planned)
        case = cases.faint_residual(chance)
        return judge_and_shrink(Verifier(self.subject, run, case, self.children))

    def _search(self, run: Run) -> Iterable[Finding]:
        def judge(inner: Run, rows: Any) -> Iterable[Finding]:
            return judging.judge_small(
                Verifier(self.subject, inner, by_position(*rows), self.children)
            )

        return search(run, strategies.distribution_pairs(), judge, examples=10)

    def _small(self, name: str, case: Callable[[], VerifierCase]) -> Scenario:
        scenario = self._scenario(name, _SAMPLED, case, judge_and_shrink)
        return dataclasses.replace(scenario, main=self.options.batched and name in _MAIN)

    def _large(self, name: str, case: Callable[[], VerifierCase]) -> Scenario:
        return self._scenario(name, self._checks, case, judging.judge_large)

    def _scenario(
        self,
        name: str,
        checks: tuple[str, ...],
        case: Callable[[], VerifierCase],
        judge: Callable[[Verifier], Iterable[Finding]],
    ) -> Scenario:
        return Scenario(
            name, checks, lambda run: judge(Verifier(self.subject, run, case(), self.children))
        )


def _judge_if_taken(verifier: Verifier) -> Iterable[Finding]:
    return unless_it_raises(verifier.run, partial(judging.judge_large, verifier))
