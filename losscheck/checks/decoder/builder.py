"""Making a scenario for a decoder out of its cases and the way to judge them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from losscheck.checks.decoder import baseline, long, short
from losscheck.checks.decoder.calling import DRAFTS, TARGETS, Decoder, DecoderCase
from losscheck.checks.decoder.cases import (
    FAIR,
    GOOD,
    CaseFactory,
    echoing_prompt,
)
from losscheck.checks.decoder.watch.causes import with_causes
from losscheck.checks.harness.calls import Declined
from losscheck.checks.harness.parts import judge_each
from losscheck.checks.harness.run import Run, Scenario
from losscheck.models.devices import one_thread
from losscheck.report import Finding
from losscheck.subjects.decoder import STOPS
from losscheck.subjects.function import Subject

SAMPLED = ("distribution", "support", "length")
GREEDY = ("greedy", "length")
_CANDIDATES = 32  # the prompts from which a short scenario takes the most telling
_MOST_SEQUENCES = 256  # with more, as under a bound budget, a scenario goes token by token


@dataclass
class Builder:
    factory: CaseFactory
    baseline: Subject | None

    def _short(
        self,
        name: str,
        vocabulary: int,
        length: int,
        drafts: int,
        noise: float = FAIR,
        values: Mapping[str, Any] | None = None,
        choose: Callable[..., DecoderCase] = short.most_telling,
        joint_only_if_exact: bool = False,
        **toy: Any,
    ) -> Scenario:
        make = functools.partial(
            self.factory.case, vocabulary, length, drafts, noise, values, **toy
        )
        case = make()
        checks = (*SAMPLED, *self._stopping(case))
        if self.baseline is not None:
            checks = tuple(check for check in checks if check != "support")
        few = case.target.vocabulary**case.max_new_tokens <= _MOST_SEQUENCES

        def with_prompt(rng: np.random.Generator) -> DecoderCase:
            return make(prompts=[echoing_prompt(rng, vocabulary, self.factory.short_middle)])

        def judge(decoder: Decoder) -> Iterable[Finding]:
            run = decoder.run
            # The prompt depends on the name alone, so that shards and seeds share one scenario.
            rng = np.random.default_rng(list(name.encode()))
            prompts = sorted({with_prompt(rng).prompt for _ in range(_CANDIDATES)})
            chosen = choose(case, prompts, run.options.precision) if few else with_prompt(rng)
            if self.baseline is not None:
                return baseline.compare_short(
                    decoder, Decoder(self.baseline, run.uncounted()), chosen
                )
            by_token = functools.partial(long.judge_long, decoder, lambda rng: [with_prompt(rng)])
            if not few:
                return by_token()
            return short.judge_short(decoder, chosen, by_token if joint_only_if_exact else None)

        return self._scenario(name, checks, judge)

    def _each_of(self, name: str, parts: Mapping[str, Scenario]) -> Scenario:
        checks = tuple(dict.fromkeys(check for part in parts.values() for check in part.checks))
        judges = {label: part.run for label, part in parts.items()}
        return Scenario(name, checks, lambda run: judge_each(run, judges))

    def _long(self, name: str, checks: tuple[str, ...], cases: long.Cases) -> Scenario:
        def judge(decoder: Decoder) -> Iterable[Finding]:
            if self.baseline is None:
                return long.judge_long(decoder, cases)
            plain = Decoder(self.baseline, decoder.run.uncounted())
            return baseline.compare_greedy(decoder, plain, cases)

        return self._scenario(name, checks, judge)

    def _batched(self, name: str, check: str, cases: long.Cases, least: int = 0) -> Scenario:
        if self.baseline is not None:
            return self._long(name, (*GREEDY, "stopping"), cases)
        checks = tuple(dict.fromkeys(("batching", check, "support", "length", "stopping")))
        return self._scenario(
            name, checks, lambda decoder: long.judge_ragged(decoder, cases, check, least)
        )

    def _stopping(self, case: DecoderCase) -> tuple[str, ...]:
        return ("stopping",) if case.settings.eos_token_ids or case.settings.stop_sequences else ()

    def _scenario(
        self, name: str, checks: tuple[str, ...], judge: Callable[[Decoder], Iterable[Finding]]
    ) -> Scenario:
        if any(self.factory.fixed.get(stop) for stop in STOPS) and "length" in checks:
            checks = tuple(dict.fromkeys((*checks, "stopping")))

        named_draft = not self.factory.subject.names.isdisjoint(DRAFTS)
        on_toys = not self.factory.subject.names.isdisjoint(TARGETS)

        def run(run: Run) -> Iterator[Finding]:
            decoder = Decoder(self.factory.subject, run)
            with one_thread() if on_toys else contextlib.nullcontext():
                yield from with_causes(judge(decoder), run, self.factory, self.baseline)
                if named_draft and not decoder.draft_calls:
                    # It may draft only when the target is sure, or only well into the output.
                    with contextlib.suppress(Declined):
                        aside = dataclasses.replace(decoder, run=run.uncounted())
                        aside(self.factory.case(8, 64, 4, GOOD, scale=1000.0))
            if named_draft:
                run.calls.drafted = bool(decoder.draft_calls or run.calls.drafted)

        return Scenario(name, checks, run)
