"""Scenarios with prompts and outputs of thousands of tokens, and drafts accepted to their end."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from losscheck.checks.decoder import baseline, long
from losscheck.checks.decoder.builder import GREEDY, SAMPLED, Builder
from losscheck.checks.decoder.calling import DRAFTS, Decoder, DecoderCase
from losscheck.checks.decoder.cases import BAD, DECISIVE, FAIR, GOOD, IDENTICAL, echoing_prompt
from losscheck.checks.decoder.long_baseline import compare_long
from losscheck.checks.harness.run import MOST_RESERVED, Scenario
from losscheck.report import Finding

_POSITIONS = 8192
_LONG, _LONGEST = 640, 4400  # past 512 and 4,096, with room for a fault there to show
_PROMPTS = ((610, 48), (2100, 48), (4200, 96))  # each with its budget
_PEAKED = ("support", "length")
_GREEDY = {"temperature": 0.0}
# Each filter is the tightest on some rows. In half precision, their edges would cost many rows.
_WARM = {"temperature": 1.5}
_FILTERED = {**_WARM, "top_k": 6, "top_p": 0.95, "min_p": 0.03}
_NO_CACHE = (
    f"outputs of more than {_LONG} tokens, because the subject reads its whole context at each step"
)

Shapes = Sequence[tuple[int, int]]  # the lengths of a prompt and of its output


class Lengths(Builder):
    def __iter__(self) -> Iterator[Scenario]:
        factory = self.factory
        if "max_new_tokens" in factory.subject.bound or factory.least_vocabulary > MOST_RESERVED:
            return
        self = dataclasses.replace(self, factory=factory.without_stops())
        if self.baseline is None:
            yield from self._deep_drafts()
            yield from self._settings_at_every_depth()
        if "prompt" not in factory.subject.bound:
            yield from self._on_toys() if self.baseline is None else self._against_baseline()

    @property
    def _has_greedy(self) -> bool:
        return self.factory.varies("temperature") or not self.factory.samples

    def _case(
        self, rng: np.random.Generator, shape: tuple[int, int], values: Any, **toy: Any
    ) -> DecoderCase:
        prompt = echoing_prompt(rng, 16, shape[0] - 6)
        return self.factory.case(
            16, shape[1], 4, GOOD, values, [prompt], positions=_POSITIONS, **toy
        )

    def _on_toys(self) -> Iterator[Scenario]:
        # With no greedy mode, logits far apart do its work.
        checks, values, scale = (GREEDY, _GREEDY, 1) if self._has_greedy else (_PEAKED, {}, 1000)
        outputs = ((7, _LONG), (7, _LONGEST))
        yield self._far("very long prompts", checks, _PROMPTS, values, scale)
        yield self._far("very long outputs", checks, outputs, values, scale)
        if self.factory.samples:
            # At this scale, a token drawn after a wrong context is often a very unlikely one.
            yield self._far("very long, sampled", SAMPLED, ((4200, 256), outputs[1]), {}, 3)

    def _far(
        self,
        name: str,
        checks: tuple[str, ...],
        shapes: Shapes,
        values: Mapping[str, Any],
        scale: float,
    ) -> Scenario:
        def judge(decoder: Decoder) -> Iterable[Finding]:
            toy: dict[str, Any] = {"scale": scale, "sharpness": 4.0}
            if decoder.run.options.precision != torch.float32:  # both would amplify its rounding
                toy = {"scale": 1.0 if checks == SAMPLED else scale}
            late = _FILTERED if decoder.run.options.precision == torch.float32 else _WARM

            def make(rng: np.random.Generator, shape: tuple[int, int]) -> DecoderCase:
                """A setting may be lost late in an output, as when a buffer is made anew."""
                long_and_sampled = checks == SAMPLED and shape[1] >= _LONG
                return self._case(rng, shape, late if long_and_sampled else values, **toy)

            rounds: Iterator[Shapes] = itertools.repeat(shapes)
            if _rereads(decoder, make(np.random.default_rng(0), (480, 30))):
                # Its cost grows with the cube of the length. Short outputs make up the sample.
                first = {(p, min(n, _LONG if p < _LONG else 6)) for p, n in shapes}
                rounds = itertools.chain([sorted(first, reverse=True)], itertools.repeat([(7, 96)]))
                decoder.run.untested += [_NO_CACHE] * any(n > _LONG for _, n in shapes)
            return long.judge_long(decoder, lambda rng: [make(rng, each) for each in next(rounds)])

        return self._scenario(name, checks, judge)

    def _against_baseline(self) -> Iterator[Scenario]:
        factory, plain = self.factory, self.baseline
        assert plain is not None
        if self._has_greedy:
            for name, shape in {"prompts": (610, 48), "outputs": (7, _LONG)}.items():
                yield self._long(
                    f"very long {name}",
                    GREEDY,
                    lambda rng, shape=shape: [self._case(rng, shape, _GREEDY) for _ in range(3)],  # type: ignore[misc]
                )
        if not factory.samples:
            return

        def short(length: int, drafts: int, decoder: Decoder) -> Iterable[Finding]:
            prompt = echoing_prompt(np.random.default_rng(length), 3, length - 6)
            case = factory.case(3, drafts + 1, drafts, FAIR, {}, [prompt], positions=_POSITIONS)
            return baseline.compare_short(decoder, Decoder(plain, decoder.run.uncounted()), case)

        def outputs(decoder: Decoder) -> Iterable[Finding]:
            case = self._case(decoder.run.rng, (7, _LONG), {})
            return compare_long(decoder, Decoder(plain, decoder.run.uncounted()), case)

        # A rejected draft outlives the token that replaces it only if it was the second or later.
        # That takes many times the paths, so it is left to greedy outputs where there are any.
        # Sharp attention hides a wrong slot of 128 at about 1 position in 4, so three are tried.
        checks = ("distribution", "length")
        wrapped = [] if self._has_greedy else [(length, 2) for length in (130, 131, 132)]
        for length, drafts in [*wrapped, (610, 1)]:
            judge = functools.partial(short, length, drafts)
            yield self._scenario(f"prompt of {length}", checks, judge)
        yield self._scenario("very long, sampled", checks, outputs)

    def _settings_at_every_depth(self) -> Iterator[Scenario]:
        """A setting lost on one row of nine, such as the bonus token's, hardly moves a mean."""
        factory = self.factory
        if factory.samples and factory.settings and not factory.subject.names.isdisjoint(DRAFTS):
            yield self._long(
                "settings at every depth",
                _PEAKED,
                lambda rng: [
                    factory.case(16, 46, 8, noise, DECISIVE[name], [echoing_prompt(rng, 16)])
                    for name in factory.settings
                    for noise in (IDENTICAL, IDENTICAL, GOOD)
                ],
            )

    def _deep_drafts(self) -> Iterator[Scenario]:
        """The token after a whole draft, for a subject whose draft length cannot be made short."""
        factory = self.factory
        if factory.varies("num_draft_tokens") and "draft_head" not in factory.subject.names:
            return
        if not factory.subject.names.isdisjoint(DRAFTS):
            if factory.samples:  # greedy outputs have such drafts already
                yield self._long(
                    "deep drafts",
                    SAMPLED,
                    lambda rng: [
                        factory.case(4, 46, 8, noise, {}, [echoing_prompt(rng, 4)], scale=2.0)
                        for noise in (IDENTICAL, IDENTICAL, GOOD, IDENTICAL, BAD)
                    ],
                )
            return

        # Over two tokens, even an untrained head is right half of the time, and more often in
        # some of the toys that favour one. At depth 8, 3,000 tokens hold about 6 whole drafts
        # by the first alone.
        def cases(values: Mapping[str, Any], scale: float, rng: np.random.Generator) -> Any:
            toys: Iterable[dict[str, Any]]
            toys = ({"seed": seed, "decoy": -scale if seed % 2 else None} for seed in range(12))
            return [
                factory.case(2, 256, 8, GOOD, values, [echoing_prompt(rng, 2)], scale=scale, **toy)
                for toy in toys
            ]

        if self._has_greedy:
            yield self._long("own drafts", GREEDY, functools.partial(cases, _GREEDY, 1.0))
        if factory.samples:
            yield self._long("own drafts, peaked", _PEAKED, functools.partial(cases, {}, 1000.0))


def _rereads(decoder: Decoder, case: DecoderCase) -> bool:
    """Whether the subject makes a model compute its whole context again and again.

    With a cache, each model reads the prompt once or twice, and a few drafts for each new token.
    """
    pilot = Decoder(decoder.subject, decoder.run.uncounted())
    pilot(case)
    return any(model.tokens > 5 * len(case.prompt) for model in pilot.models.values())
