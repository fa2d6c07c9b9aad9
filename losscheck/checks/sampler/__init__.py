"""The check of a sampler: logits and settings in, one token a row out."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st
from numpy.typing import NDArray

from losscheck import strategies
from losscheck.checks.harness.forms import other_forms
from losscheck.checks.harness.outcome import unless_it_raises
from losscheck.checks.harness.plan import CheckPlan, fixed_settings, read_options, untried_dtypes
from losscheck.checks.harness.pool import run_check
from losscheck.checks.harness.run import Run, RunOptions, Scenario
from losscheck.checks.harness.search import search
from losscheck.checks.sampler import judging
from losscheck.checks.sampler.causes import judge_and_shrink
from losscheck.checks.sampler.judging import BY_ROW, Sampler
from losscheck.keywords import Progress, given, names_its_keywords
from losscheck.models.real_rows import real_rows
from losscheck.report import Finding, Report
from losscheck.settings import Settings
from losscheck.subjects.function import Subject, bind

SETTINGS = tuple(BY_ROW)
ARGUMENTS = ("logits", *SETTINGS, *BY_ROW.values(), "generator", "seeds", "device")
_SAMPLED = ("distribution", "support")

# On this row each of these values bites alone, and each pair tells the engines' orders apart.
_ROW = np.log([[0.07, 0.03, 0.3, 0.11, 0.21, 0.045, 0.15, 0.085]]) + 3
_VALUES = {"temperature": 0.6, "top_k": 5, "top_p": 0.7, "min_p": 0.33}
# Engines take another path below 1e-5 or 1e-6, where dividing by a temperature gets unsafe.
_TINY_TEMPERATURE = 1e-7
_MIXED: Sequence[Mapping[str, Any]] = (
    {},
    {"temperature": 0.0},
    {"temperature": 0.4},
    {"temperature": 2.0},
    {"top_k": 2},
    {"top_k": 5},
    {"top_p": 0.45},
    {"top_p": 0.85},
    {"min_p": 0.6},
    {"min_p": 0.2},
    _VALUES | {"temperature": 0.0},
    _VALUES | {"temperature": 1.5},
)


@names_its_keywords
def check_sampler(
    f: Callable[..., Any],
    *,
    order: str = "auto",
    greedy: bool = False,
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
    """Check that `f` draws each row's token from its logits, under the settings that it names.

    `order` names the engine whose order of settings must fit. `greedy` judges it against argmax.
    """
    return run_check(plan, **given(locals()))


def plan(f: Callable[..., Any], **keywords: Any) -> CheckPlan:
    options = read_options("sampler", keywords, ("order", "greedy"))
    subject = bind(f, ARGUMENTS)
    fixed = fixed_settings(subject, options.greedy)
    scenarios = _Scenarios(subject, fixed, options)
    unnamed = [name for name in SETTINGS if name not in (*scenarios.free, *scenarios.fixed)]
    untested = [f"settings that the subject does not name: {', '.join(unnamed)}"] if unnamed else []
    if scalars := [BY_ROW[name] for name in scenarios.free if name not in scenarios.by_row]:
        untested.append(
            f"mixed settings in a batch, because the subject does not name {', '.join(scalars)}"
        )
    return CheckPlan(
        "sampler", subject, options, list(scenarios), untested + untried_dtypes(options)
    )


@dataclass(frozen=True)
class _Scenarios:
    subject: Subject
    fixed: Mapping[str, Any]
    options: RunOptions

    @property
    def free(self) -> list[str]:
        named = (name for name in SETTINGS if self.subject.names & {name, BY_ROW[name]})
        return [name for name in named if name not in self.fixed]

    @property
    def by_row(self) -> list[str]:
        return [name for name in self.free if name not in self.subject.names]

    def __iter__(self) -> Iterator[Scenario]:
        greedy_only = self.fixed.get("temperature") == 0
        if not greedy_only:
            yield from self._short()
            yield from self._wide()
            yield from self._randomness()
            yield from self._other_forms()
            yield from self._mixed() if self.by_row else ()
        if greedy_only or "temperature" in self.free:
            greedy = partial(
                self._scenario, checks=("greedy",), values=_VALUES | {"temperature": 0.0}
            )
            yield greedy("greedy", judging.judge_rows, partial(_normal, 256, 16))
            yield greedy("greedy, GPT-2", judging.judge_rows, partial(_real, "GPT-2"))
            yield greedy("greedy ties", judging.judge_ties, lambda: _normal(32, 8).round())

    def _short(self) -> Iterator[Scenario]:
        for size in (0, 1, 2, 3, 4):
            for names in itertools.combinations(self.free, size):
                values = {name: _VALUES[name] for name in names}
                if size > 2 and "temperature" in names:
                    values["temperature"] = 1.5
                name = "+".join(names) or "plain"
                scenario = self._scenario(name, judging.judge_row, _ROW.copy, values)
                yield replace(scenario, main=size in (0, 1, len(self.free)))
        two = self._scenario("two tokens", judging.judge_row, lambda: np.array([[-1.0, 0.5]]))
        yield replace(two, main=True)
        yield self._scenario("large logits", judging.judge_row, lambda: _ROW.round() * 0.5 - 110)
        if "top_k" in self.free:
            tie = np.array([[1.0, 2.0, 0.0, 1.0, 1.0]])
            yield self._scenario("top_k with ties", judging.judge_row, tie.copy, {"top_k": 2})
        # In float16 the quotient would leave the range.
        if "temperature" in self.free and self.options.precision != torch.float16:
            tiny = {"temperature": _TINY_TEMPERATURE}
            yield self._scenario("tiny temperature", _judge_if_taken, _apart, tiny, ("support",))
        yield Scenario("search", _SAMPLED, self._search)
        yield self._scenario("many rows", judging.judge_rows, partial(_normal, 16, 32), _VALUES)
        by_row = partial(judging.judge_rows, by_row=True)
        yield self._scenario("each row", by_row, partial(_normal, 2, 8), {"temperature": 0.6})

    def _wide(self) -> Iterator[Scenario]:
        rows = partial(self._scenario, judge=judging.judge_rows)
        yield rows("GPT-2", logits=partial(_real, "GPT-2"))
        filters = {"temperature": 0.8, "top_k": 50, "min_p": 0.02}
        yield rows("SmolLM2", logits=partial(_real, "SmolLM2"), values=filters)
        if "top_p" in self.free:
            yield rows("GPT-2, top_p", logits=partial(_real, "GPT-2"), values={"top_p": 0.9})
        yield rows("131,073 tokens", logits=_mostly_masked)
        yield rows("edges of blocks", logits=_heavy_at_edges)
        if "top_k" in self.free:
            for top_k, size in ((40, 515), (1500, 2053)):
                flat = partial(_stepped, size, top_k)
                yield rows(f"top_k of {top_k:,}", logits=flat, values={"top_k": top_k})

    def _randomness(self) -> Iterator[Scenario]:
        flat, mixed = partial(np.zeros, (1, 16)), (True, True, False, False)
        yield self._scenario("seeds", judging.judge_seeding, flat, checks=("seeding",))
        if "seeds" in self.subject.names:
            for name, pattern in (("unseeded", (False,)), ("seeded and unseeded", (False, *mixed))):
                logits = partial(_normal, 4, 16)
                yield self._scenario(name, judging.judge_rows, logits, seeded=pattern)
                yield self._scenario(
                    f"seeds, {name}", judging.judge_seeding, flat, {}, ("seeding",), pattern
                )
        four, checks = partial(np.zeros, (1, 4)), ("batching", "seeding")
        yield self._scenario("independence", judging.judge_independence, four, {}, checks, mixed)
        masked = np.pad(_normal(8, 5), ((0, 0), (1, 1)), constant_values=-np.inf)
        yield self._scenario("extremes", judging.judge_forced, masked.copy, checks=("support",))

    def _mixed(self) -> Iterator[Scenario]:
        def own(values: Mapping[str, Any]) -> Settings:
            return self._settings({name: values[name] for name in self.by_row if name in values})

        mixed = list({repr(each): each for each in map(own, _MIXED)}.values())
        logits = np.concatenate([np.roll(_ROW, shift) for shift in range(len(mixed))])
        fullest = own(_VALUES | {"temperature": 0.4})

        def judge(run: Run, small: bool) -> Iterable[Finding]:
            what, seeded = f"{len(mixed)} input rows", (True, False, True)
            pattern = seeded if "seeds" in self.subject.names and small else (True,)
            sampler = Sampler(self.subject, run, logits, fullest, what, pattern, mixed)
            return judge_and_shrink(sampler, partial(judging.judge_rows, by_row=small), self.free)

        yield Scenario("mixed settings", _SAMPLED, partial(judge, small=False))
        yield Scenario("mixed settings, small batches", _SAMPLED, partial(judge, small=True))

    def _other_forms(self) -> Iterator[Scenario]:
        def judge(values: Mapping[str, Any], run: Run) -> Iterable[Finding]:
            settings, what = self._settings(values), f"logits {_ROW[0].round(3).tolist()}"
            sampler = Sampler(self.subject, run, _ROW.copy(), settings, what)
            return (judging.judge_rows if settings.greedy else judging.judge_row)(sampler)

        alone = [{}, *({name: _VALUES[name]} for name in self.free)]
        greedy = [{"temperature": 0.0}] * ("temperature" in self.free)
        judges = [partial(judge, values) for values in (*alone, *greedy)]
        return other_forms(self.options, (*_SAMPLED, *["greedy"] * len(greedy)), judges)

    def _search(self, run: Run) -> Iterable[Finding]:
        def judge(inner: Run, example: tuple[NDArray, Settings]) -> Iterable[Finding]:
            row, settings = example
            logits = torch.from_numpy(row[None]).log().numpy()
            what = f"the logits of {row.round(4).tolist()}"
            sampler = Sampler(self.subject, inner, logits, self._settings(settings.active()), what)
            on_an_edge = any(
                distribution.slack.any() for distribution in sampler.distributions.values()
            )
            return () if on_an_edge else judging.judge_row(sampler)

        examples = st.integers(2, 6).flatmap(
            lambda size: st.tuples(
                strategies.distributions(size), strategies.settings(size, names=self.free)
            )
        )
        return search(run, examples, judge, examples=16)

    def _settings(self, values: Mapping[str, Any]) -> Settings:
        wanted = {name: value for name, value in values.items() if name in self.free}
        return Settings.from_mapping(wanted | dict(self.fixed))

    def _scenario(
        self,
        name: str,
        judge: Callable[[Sampler], Iterable[Finding]],
        logits: Callable[[], NDArray],
        values: Mapping[str, Any] | None = None,
        checks: tuple[str, ...] = _SAMPLED,
        seeded: tuple[bool, ...] = (True,),
    ) -> Scenario:
        def run(run: Run) -> Iterable[Finding]:
            rows = logits()
            what = f"logits {rows[0].round(3).tolist()}" if rows.size <= 8 else f"{len(rows)} rows"
            sampler = Sampler(self.subject, run, rows, self._settings(values or {}), what, seeded)
            return judge_and_shrink(sampler, judge, self.free)

        return Scenario(name, checks, run)


def _judge_if_taken(sampler: Sampler) -> Iterable[Finding]:
    return unless_it_raises(sampler.run, partial(judging.judge_rows, sampler))


def _normal(rows: int, vocabulary: int, scale: float = 1.0) -> NDArray:
    return scale * np.random.default_rng(vocabulary).standard_normal((rows, vocabulary))


def _apart() -> NDArray:
    """Rows of either sign, whose best logit leads by 1: enough under any floor on a temperature."""
    rows = _normal(32, 9) + np.linspace(-8, 4, 32)[:, None]
    return rows + (rows == rows.max(-1, keepdims=True))


def _stepped(size: int, best: int) -> NDArray:
    """Flat, so that one token too many or too few shows, with a step that rounding cannot cross."""
    rows = _normal(2, size, scale=0.3)
    return rows + 0.5 * (rows >= np.sort(rows)[:, -best, None])


def _heavy_at_edges() -> NDArray:
    """Nearly all the mass is on the first ids, the last, and those either side of a power of two.

    A kernel that works in blocks goes wrong there, and in a real row those ids weigh nothing.
    """
    size = 8195
    edges = [0, 1, *(2**power + side for power in range(7, 14) for side in (-1, 0)), size - 1]
    row = _normal(1, size, scale=0.3)
    row[0, edges] += 9
    return row - 5


def _real(name: str) -> NDArray:
    rows = real_rows(name)[:2]
    return rows - rows.max(-1, keepdims=True) + 4


def _mostly_masked() -> NDArray:
    """A Zipf row whose best token is the last, with three quarters of the rest at -inf.

    Noise that underflows in float16 lets a masked token win 3 draws in 1,000 here, so a scenario
    of 3,000 draws misses it once in 10,000 runs.
    """
    rng, size = np.random.default_rng(0), 131_073
    ranks = np.append(rng.permutation(size - 1) + 2, 1)
    return np.where(ranks <= size // 4, 4 - np.log(ranks), -np.inf)[None]
