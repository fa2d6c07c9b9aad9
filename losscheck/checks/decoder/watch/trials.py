"""Asking a failed subject again, to see whether the fault shows in other cases."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from losscheck.checks.decoder import long, short
from losscheck.checks.decoder.calling import Decoder, DecoderCase
from losscheck.checks.decoder.watch.attempts import Attempt, attempts
from losscheck.checks.decoder.watch.blocks import shared_length
from losscheck.checks.harness.triggers import (
    ABSENT,
    SAMPLE_MARGIN,
    SHOWN,
    Unsettled,
    any_fails,
    trial_run,
)

Cases = Sequence[DecoderCase]
Symptom = Callable[[Attempt], int | None]
"""The index of the first token that shows the fault, if one does."""

LONG = 512  # tokens. A prompt or an output of more is too dear to vary freely
_BUDGET = 24_000  # tokens, for all the trials of one finding
_PROMPT_SHARE = 8  # a prompt's token costs no more than this part of a new one
_PAIRS = 2**14  # of tokens that attend to each other, which cost as much as a new one
_WIDE = 512  # a row of so many tokens takes about as long to judge as to draw
_FAILURES, _FAILURES_IF_LONG = 10, 3  # outputs that must show the fault before anything is varied
_TO_FIND_THEM = 2500  # tokens
# A fault is absent if it does not show in this many times the tokens that showed it ten times. One
# that is five times as rare would then pass unseen once in 20,000 trials.
_MARGIN = 5
_MARGIN_IF_ALWAYS = 2  # if every output showed it, most of them many times over
_SAMPLES = (512, 2048)  # in which a bias must show again
_SAMPLED = ("distribution", "support")


@dataclass
class Trials:
    decoder: Decoder  # watched, and counted towards no verdict
    baseline: Decoder | None
    left: int = _BUDGET

    def spend(self, tokens: int) -> None:
        if tokens > self.left:
            raise Unsettled
        self.left -= tokens

    def attempts(self, cases: Cases, tokens: int, anew: bool = False) -> Iterator[Attempt]:
        """For about so many tokens. The cases take turns: as they are, then with new prompts."""
        again = (renewed(case, self.decoder) for case in itertools.cycle(cases))
        for case in again if anew else itertools.chain(cases, again):
            if tokens <= 0:
                return
            self.spend(cost_of(case))
            tokens -= cost_of(case)
            yield from attempts(self.decoder, case)

    def differs_from_baseline(self, attempt: Attempt) -> int | None:
        assert self.baseline is not None
        ours, theirs = attempt.output.tokens, self.baseline.outputs(attempt.case)[0].tokens
        return None if ours == theirs else shared_length(ours, theirs)

    def biased(self, cases: Cases, samples: int, alpha: float) -> bool:
        self.spend(samples * (1 + cases[0].target.vocabulary // _WIDE))
        run = trial_run(self.decoder.run, _SAMPLED, alpha, max_samples=samples)
        decoder = Decoder(self.decoder.subject, run)
        return any_fails(
            long.judge_long(decoder, lambda rng: [renewed(c, decoder) for c in cases], samples)
        )

    def biased_exactly(self, cases: Cases) -> bool:
        (case,) = cases
        run = trial_run(self.decoder.run, _SAMPLED, method="auto", max_samples=64)
        findings = list(short.judge_short(Decoder(self.decoder.subject, run), case))
        if findings[0].method != "exact" and not any_fails(findings):
            raise Unsettled
        return any_fails(findings)


@dataclass(frozen=True)
class Shown:
    """Outputs in which a fault has been seen again."""

    trials: Trials
    symptom: Symptom
    every: list[Attempt]
    failures: list[tuple[Attempt, int]]
    evidence: int | None  # the tokens without it that show its absence; None if it is too rare

    @classmethod
    def of(
        cls, trials: Trials, cases: Cases, symptom: Symptom, known: Sequence[Attempt] = ()
    ) -> "Shown":
        """`known` holds outputs for these cases that have been drawn already."""
        every, failures, tokens = [], [], 0
        most = max(_TO_FIND_THEM, _FAILURES_IF_LONG * cost_of(cases[0]))
        left = most - sum(cost_of(each.case) for each in known)
        for attempt in itertools.chain(known, trials.attempts(cases, left, anew=bool(known))):
            every.append(attempt)
            tokens += cost_of(attempt.case)
            if (index := symptom(attempt)) is not None:
                failures.append((attempt, index))
            if len(failures) >= _FAILURES and tokens >= sum(map(cost_of, cases)):
                margin = _MARGIN if len(failures) < len(every) else _MARGIN_IF_ALWAYS
                return cls(trials, symptom, every, failures, margin * tokens)
        always = len(failures) == len(every)
        return cls(trials, symptom, every, failures, tokens if always else None)

    def first_in(self, cases: Cases, varied: bool = False) -> int | None:
        """The index of the wrong token in the first output that has one.

        A rare fault may miss the few texts that a small vocabulary repeats. With `varied`, its
        absence counts only if most of the outputs differ.
        """
        if self.evidence is None:
            raise Unsettled
        clean = []
        for attempt in self.trials.attempts(cases, self.evidence):
            if (index := self.symptom(attempt)) is not None:
                return index
            clean.append((attempt.case.target, *attempt.prompt, *attempt.output.tokens))
        if varied and 2 * len(set(clean)) < len(clean):
            raise Unsettled
        return None

    def fails(self, cases: Cases) -> bool:
        return self.first_in(cases) is not None

    def fails_or_is_biased(self, cases: Cases) -> bool:
        """Without a filter a wrong token may be possible, and yet too frequent."""
        if self.fails(cases):
            return True
        sampled = [case for case in cases if not case.settings.greedy]
        return bool(sampled) and self.trials.biased(sampled, _SAMPLES[-1], ABSENT)


def by_sampling(trials: Trials, cases: Cases) -> Callable[[Cases], bool]:
    """Whether other cases have the bias that these have."""
    for samples in _SAMPLES:
        if trials.biased(cases, samples, SHOWN):
            return lambda others: trials.biased(others, samples * SAMPLE_MARGIN, ABSENT)
    raise Unsettled


def cost_of(case: DecoderCase) -> int:
    reading = (len(each) // _PROMPT_SHARE + len(each) ** 2 // _PAIRS for each in case.prompts)
    return case.max_new_tokens * len(case.prompts) + sum(reading)


def renewed(case: DecoderCase, decoder: Decoder) -> DecoderCase:
    """With its prompts shuffled. One that ended as it began still does, for n-gram drafts."""
    if "prompt" in decoder.subject.bound:
        return case

    def shuffled(prompt: tuple[int, ...], rng: np.random.Generator) -> tuple[int, ...]:
        tokens = rng.permutation(prompt).tolist()
        return (*tokens[:-3], *tokens[:3]) if len(tokens) > 6 else tuple(tokens)

    prompts = tuple(shuffled(prompt, decoder.run.rng) for prompt in case.prompts)
    return dataclasses.replace(case, prompts=prompts)
