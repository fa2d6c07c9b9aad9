"""The list of scenarios for a decoder."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from losscheck import strategies
from losscheck.checks.decoder import long, seeding, short
from losscheck.checks.decoder.builder import GREEDY, SAMPLED, Builder
from losscheck.checks.decoder.calling import DRAFTS, Decoder, DecoderCase
from losscheck.checks.decoder.cases import (
    BAD,
    FAIR,
    GOOD,
    IDENTICAL,
    MILD,
    STRONG,
    combinations,
    echoing_prompt,
    ragged_prompts,
    values_of,
)
from losscheck.checks.decoder.watch.depths import judge_depths
from losscheck.checks.harness.outcome import unless_it_raises
from losscheck.checks.harness.run import Run, Scenario
from losscheck.checks.harness.search import search
from losscheck.report import Finding
from losscheck.settings import FILTERS, PENALTIES, Settings
from losscheck.subjects.decoder import STOPS

_TOKENS_A_ROW = 4000  # what a pass takes, so that a fault in one row is not lost among the others
_PROMPT_LENGTHS = (17, 34, 67, 130, 195)  # just past the usual sizes of a chunk or a page


class Scenarios(Builder):
    def __iter__(self) -> Iterator[Scenario]:
        if self.factory.samples:
            yield from self._rounds()
            yield from self._settings()
            yield from self._stops()
            yield from self._seeds()
            if self.baseline is None:
                yield from self._per_token()
                yield from self._unusual()
        if self.factory.varies("temperature") or not self.factory.samples:
            yield from self._greedy()
        if self.baseline is None:
            yield from self._contexts()
            yield from self._endings()
            yield from self._depths()

    def _rounds(self) -> Iterator[Scenario]:
        yield self._short("plain", 3, 3, 2)
        if not self.factory.subject.names.isdisjoint(DRAFTS):
            yield self._short("identical draft", 2, 4, 2, IDENTICAL)
        yield self._short("residual", 5, 2, 1, BAD, choose=short.with_uneven_residual, scale=2.0)
        if self.factory.varies("num_draft_tokens"):
            yield self._short("one draft", 3, 3, 1, GOOD)
            yield self._short("three drafts", 2, 4, 3, FAIR)
            # A draft with no choices to make leaves one path for each output, however long it is.
            yield self._short("six drafts", 2, 7, 6, GOOD, joint_only_if_exact=True, certain=True)

    def _settings(self) -> Iterator[Scenario]:
        names = self.factory.settings
        for group in (*((name,) for name in names), *combinations(names)):
            filters = sum(name in FILTERS for name in group)
            values = values_of(STRONG, group)
            if filters < 2 and "top_k" in group:
                values["top_k"] = 2
            elif filters and "temperature" in group:  # else the filters leave a single token
                values["temperature"] = 1.8
            remembers = "frequency_penalty" in group or "min_new_tokens" in group
            length = 3 if remembers or (len(group) == 1 and group != ("logit_bias",)) else 2
            drafts = 2 if len(group) == 1 and (filters or group[0] in PENALTIES) else 1
            yield self._short("+".join(group), 3 + min(filters, 2), length, drafts, FAIR, values)
        if self.factory.varies("top_k"):
            yield self._short("top_k with ties", 4, 2, 1, FAIR, {"top_k": 2}, tied=True)

    def _stops(self) -> Iterator[Scenario]:
        if self.factory.varies("eos_token_ids"):
            # The target and the draft treat each id differently, and a fault may show at only one.
            # With these models, to draw an accepted EOS again moves 0.07 or more at every id.
            one = functools.partial(
                self._short, "eos", 3, 3, 2, BAD, choose=short.with_rejection_after_eos, scale=1.5
            )
            each_id = {f"EOS id {token}": one({"eos_token_ids": [token]}) for token in range(3)}
            yield self._each_of("eos", each_id)
            yield self._short("two eos", 4, 3, 2, GOOD, {"eos_token_ids": [3, 0]})
        if self.factory.varies("stop_sequences"):
            yield self._short("stop sequences", 3, 3, 2, GOOD, {"stop_sequences": [[0, 1], [2]]})

    def _seeds(self) -> Iterator[Scenario]:
        subject = self.factory.subject
        varied = self.factory.case(16, 16, 3, FAIR, scale=0.5)
        brief = self.factory.case(4, 2, 1, BAD, prompts=[(0, 1, 2, 3, 0, 1, 2)])

        def add(name: str, judge: Any, case: DecoderCase, check: str = "seeding") -> Scenario:
            return self._scenario(name, (check,), lambda decoder: judge(decoder, case))

        if self.factory.capabilities.seeds:
            yield add("same seed", seeding.judge_same_seed, varied)
        if self.baseline is None:
            yield add("repeats", seeding.judge_repeats, varied)
            if subject.defaults.get("seed", 0) is None:
                yield add("no seed", functools.partial(seeding.judge_repeats, seed=None), varied)
        yield add("successive calls", seeding.judge_calls, brief)
        if self.factory.capabilities.batches:
            yield add("rows of a batch", seeding.judge_rows, brief, "batching")

    def _per_token(self) -> Iterator[Scenario]:
        factory = self.factory
        yield self._long(
            "long",
            SAMPLED,
            lambda rng: [
                factory.case(8, 128, drafts, GOOD, prompts=[echoing_prompt(rng, 7)], decoy=-30.0)
                for drafts in (4, 8, 3, 6)
            ],
        )
        yield self._long(
            "wide vocabulary",
            SAMPLED,
            lambda rng: [
                factory.case(2053, 32, 3, GOOD, prompts=[echoing_prompt(rng, 2053)], scale=2.0)
            ],
        )
        if factory.varies("top_k") or factory.varies("top_p"):
            # Each keeps far more tokens than a shortcut over the best few would look at.
            wide = {"top_k": 1500, "top_p": 0.95}
            yield self._long(
                "wide filters",
                SAMPLED,
                lambda rng: [
                    factory.case(2053, 32, 3, GOOD, {name: value}, [echoing_prompt(rng, 2053)])
                    for name, value in wide.items()
                    if factory.varies(name)
                ],
            )
        if factory.settings:
            values = values_of(MILD, factory.settings) | {"stop_sequences": [[4, 9, 4]]}
            checks = (*SAMPLED, *self._stopping(factory.case(16, 1, 1, values=values)))
            yield self._long(
                "all settings",
                checks,
                lambda rng: [
                    factory.case(16, 40, drafts, GOOD, values, [echoing_prompt(rng, 16)])
                    for drafts in (3, 5)
                ],
            )
        if not factory.varies("temperature"):
            # With no greedy mode, logits this far apart do its work: a wrong context shows at once.
            yield self._long(
                "peaked",
                ("support", "length"),
                lambda rng: [
                    factory.case(
                        8, 128, drafts, noise, prompts=[echoing_prompt(rng, 8)], scale=1000.0
                    )
                    for drafts, noise in (
                        (1, FAIR),
                        (2, GOOD),
                        (4, GOOD),
                        (8, GOOD),
                        (5, IDENTICAL),
                    )
                ],
            )
        if factory.capabilities.batches:
            # In half precision nearly every row would lie on a filter's edge, and be left out.
            names = [name for name in factory.settings if not (factory.half and name in FILTERS)]
            values = values_of(MILD, names)
            yield self._ragged("ragged batch", "distribution", values, 1.0)
            yield self._batched(
                "each row",
                "distribution",
                lambda rng: [
                    factory.case(4, 4, drafts, BAD, {}, ragged_prompts(rng, 4, 4), scale=1.5)
                    for drafts in (1, 3)
                ],
                least=4 * _TOKENS_A_ROW,
            )
            if not factory.varies("temperature"):
                yield self._ragged("ragged batch, peaked", "support", {}, 1000.0)

    def _unusual(self) -> Iterator[Scenario]:
        factory = self.factory
        # The draft is sure of tokens that the target rules out.
        opposed = factory.case(8, 4, 2, BAD, {"top_k": 2}, [(0, 1, 2, 0, 1)], scale=3000.0, seed=2)
        yield self._scenario("extremes", ("support",), lambda d: long.judge_forced(d, opposed))
        names = [name for name in factory.settings if name != "min_new_tokens"]
        if not names or factory.least_vocabulary > 4 or "max_new_tokens" in factory.subject.bound:
            return

        def judge(decoder: Decoder) -> Iterable[Finding]:
            def example(run: Run, settings: Settings) -> Iterable[Finding]:
                case = factory.case(4, 2, 1, FAIR, settings.active(), [(0, 2, 1, 0, 2)])
                return short.judge_example(Decoder(factory.subject, run, decoder.models), case)

            # Sampling every example would take minutes, so a distribution is judged only if
            # enumerable.
            examples = min(12, 3 * len(names))
            settings = strategies.settings(4, names=names)
            return search(decoder.run, settings, example, examples, skip="distribution")

        yield self._scenario("search", SAMPLED, judge)

    def _greedy(self) -> Iterator[Scenario]:
        factory, greedy = self.factory, {"temperature": 0.0}

        def cases(rng: np.random.Generator) -> list[DecoderCase]:
            shapes = itertools.product((1, 2, 3, 5, 8), (IDENTICAL, GOOD, BAD))
            runs = [*((24, *shape) for shape in shapes), (200, 4, GOOD), (140, 7, FAIR)]
            return [
                factory.case(8, *run, greedy, [echoing_prompt(rng, 8, 1 + index)])
                for index, run in enumerate(runs)
            ]

        yield self._long("greedy", GREEDY, cases)
        if names := [name for name in factory.settings if name != "temperature"]:
            groups = [*([name] for name in names if name not in FILTERS), names, names]
            everything = factory.case(16, 1, 1, values=values_of(MILD, names))
            checks = (*GREEDY, *self._stopping(everything))
            yield self._long(
                "greedy with settings",
                checks,
                lambda rng: [
                    factory.case(
                        16,
                        32,
                        drafts,
                        GOOD,
                        values_of(MILD, group) | greedy,
                        [echoing_prompt(rng, 16)],
                    )
                    for group in groups
                    for drafts in (2, 5)
                ],
            )
        if self.baseline is None:

            def tied(rng: np.random.Generator) -> list[DecoderCase]:
                prompts = [echoing_prompt(rng, 4) for _ in range(3)]
                return [
                    factory.case(4, 24, 3, GOOD, greedy, [prompt], tied=True) for prompt in prompts
                ]

            yield self._scenario("greedy ties", GREEDY, lambda d: long.judge_ties(d, tied))
        if factory.capabilities.batches:
            yield self._ragged("greedy ragged batch", "greedy", greedy, 1.0)

    def _contexts(self) -> Iterator[Scenario]:
        """Long and short prompts, and penalties that must remember far back."""
        factory = self.factory
        greedy = factory.varies("temperature") or not factory.samples
        mode, scale = ({"temperature": 0.0}, 1.0) if greedy else ({}, 1000.0)
        checks = GREEDY if greedy else ("support", "length")
        yield self._long(
            "long prompts",
            checks,
            lambda rng: [
                factory.case(16, 24, 3, GOOD, mode, [echoing_prompt(rng, 16, n - 6)], scale=scale)
                for n in _PROMPT_LENGTHS
            ],
        )

        def shortest(length: int, decoder: Decoder) -> Iterable[Finding]:
            """Code that reads all but the last token first has nothing, or one token, to read."""

            def cases(rng: np.random.Generator) -> list[DecoderCase]:
                prompts = rng.integers(16, size=(6, 1, length)).tolist()
                return [factory.case(16, 24, 3, GOOD, mode, each, scale=scale) for each in prompts]

            return unless_it_raises(decoder.run, lambda: long.judge_long(decoder, cases))

        for length in () if "prompt" in factory.subject.bound else (1, 2):
            yield self._scenario(f"prompt of {length}", checks, functools.partial(shortest, length))
        if names := [name for name in PENALTIES if factory.varies(name)]:
            yield self._long(
                "long penalties",
                GREEDY if greedy else SAMPLED,
                lambda rng: [
                    factory.case(
                        128, 150, 4, GOOD, {**STRONG[name], **mode}, [echoing_prompt(rng, 128, 64)]
                    )
                    for name in names
                ],
            )

    def _depths(self) -> Iterator[Scenario]:
        judge = functools.partial(judge_depths, factory=self.factory)
        if self.factory.samples:
            sampled = functools.partial(judge, greedy=False)
            yield self._scenario("every depth", ("support", "length"), sampled)
        if self.factory.varies("temperature") or not self.factory.samples:
            yield self._scenario(
                "greedy at every depth", GREEDY, functools.partial(judge, greedy=True)
            )

    def _ragged(self, name: str, check: str, values: Mapping[str, Any], scale: float) -> Scenario:
        stops = {"eos_token_ids": [2], "min_new_tokens": 4}
        shapes: tuple[tuple[int, int, Mapping[str, Any]], ...]
        shapes = ((2, 2, {}), (8, 4, {}), (3, 1, stops), (5, 3, stops), (19, 2, stops))
        return self._batched(
            name,
            check,
            lambda rng: [
                self.factory.case(
                    16,
                    24,
                    drafts,
                    GOOD,
                    {**values, **more},
                    ragged_prompts(rng, 16, rows),
                    scale=scale,
                )
                for rows, drafts, more in shapes
            ],
        )

    def _endings(self) -> Iterator[Scenario]:
        """Budgets and stops that fall at every offset of a block."""
        factory = self.factory
        shapes = list(itertools.product((1, 2, 3, 5, 8), (IDENTICAL, GOOD)))
        modes = [{}, {"temperature": 0.0}]
        yield self._long(
            "budgets",
            ("length", "support"),
            lambda rng: [
                factory.case(4, budget, drafts, noise, modes[budget % 2], [echoing_prompt(rng, 4)])
                for drafts, noise in shapes
                for budget in range(1, drafts + 3)
            ],
        )
        stops: list[Mapping[str, Any]] = [
            {"eos_token_ids": [5]},
            {"eos_token_ids": [6, 1, 3], "min_new_tokens": 3},
            {"stop_sequences": [[2, 3], [1, 1], [0, 6], [4, 7], [6, 2], [3, 3, 1]]},
            {"stop_sequences": [[1, 2], [7], [2, 2, 2]], "eos_token_ids": [0]},
        ]
        if any(factory.varies(name) for name in STOPS):
            checks = ("stopping", "length", "support")
            # Most prompts end with the start of a stop sequence, which must not count.
            yield self._long(
                "stops",
                checks,
                lambda rng: [
                    factory.case(8, 12, drafts, noise, {**values, **mode}, [echoing_prompt(rng, 8)])
                    for drafts, noise in shapes
                    for values in stops
                    if any(factory.varies(name) for name in values.keys() & set(STOPS))
                    for mode in (modes[0], *modes)
                ],
            )
        if factory.varies("stop_sequences"):
            # Over two tokens, a match often begins inside one that has just failed.
            overlapping = (
                [[0, 0, 1]],
                [[1, 1, 0]],
                [[1, 0, 1, 0, 0]],
                [[0, 1, 1, 1], [1, 1, 0, 0, 0, 1]],
            )
            yield self._long(
                "overlapping stops",
                ("stopping", "length"),
                lambda rng: [
                    factory.case(
                        2, 16, drafts, noise, {"stop_sequences": each}, [echoing_prompt(rng, 2)]
                    )
                    for drafts, noise in shapes * 2
                    for each in overlapping
                ],
            )
