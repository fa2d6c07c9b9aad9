"""A scenario that goes on until every way for a round to end has come up often enough.

A draft that knows little of the target is seldom accepted deep, so the code for a late rejection
or a bonus token would hardly run. Over two tokens even a guess is right half the time.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from losscheck.checks.decoder.calling import Decoder, DecoderCase
from losscheck.checks.decoder.cases import BAD, GOOD, CaseFactory, echoing_prompt
from losscheck.checks.decoder.long import judge_long
from losscheck.checks.decoder.watch.attempts import Attempt, attempts
from losscheck.checks.decoder.watch.blocks import Block, corrected, without_own_token
from losscheck.checks.harness.calls import Declined
from losscheck.checks.harness.outputs import CheckedOutput
from losscheck.report import Finding

ENOUGH = 6  # a wrong row gives a wrong token half the time or more, and so hides once in 64
_TELLING = (
    2  # bonus tokens unlike the token before. Only these tell the last row from its neighbour
)
DEEPEST = 8
_USUAL = 0.05  # a depth is the subject's own if it drafts so deep in this share of its rounds
_MOST_ROUNDS = 5000  # eight drafts that are right half the time need 1,536 on average
_SOON = 400  # rounds. A toy that should need no more is kept, and no other is tried
_LENGTH = 96
_TRIED_FOR_DRAFTS = 3  # toys, before the subject is taken to have no drafts
_PEAKED = 1000.0  # the scale at which a sampled token shows a wrong row as a greedy one does

# The vocabulary, the draft's noise, the last token's fixed logit, and the seed. With such a logit
# one token is the best nine times in ten, which suits drafts that copy from the text. An untrained
# head repeats that token on some of the seeds.
_TOYS = (
    (4, GOOD, None, 0),
    (2, GOOD, None, 0),
    (16, BAD, None, 0),
    (16, 0.1, None, 0),
    *((2, GOOD, last, seed) for seed in range(16) for last in (-1.3, 1.3)),
)

UNSEEN = "its rounds went uncounted, because no call of the target was seen"
NO_DRAFTS = "its rounds went uncounted, because the target was never given drafts in one call"


@dataclass(frozen=True)
class Events:
    """How the rounds ended."""

    deepest: int  # the longest draft that the subject usually takes, up to DEEPEST
    rejections: Counter[int]  # by depth, from 1
    full: int  # rounds that accepted every draft, and `deepest` or more
    bonus: int | None  # tokens that followed those; None if the subject takes none
    telling: int  # of those, the ones unlike the token before

    def missing(self) -> dict[int, int]:
        """The count of each rare event, by the drafts that must be accepted to reach it."""
        full = self.full if self.bonus is None or self.telling >= _TELLING else self.telling
        counts = [self.rejections[depth + 1] for depth in range(self.deepest)] + [full]
        return {accepted: count for accepted, count in enumerate(counts) if count < ENOUGH}

    def name(self, accepted: int) -> str:
        if accepted < self.deepest:
            return f"a rejection at depth {accepted + 1}"
        bonus = "" if self.bonus is None else " and its bonus token"
        return f"the full acceptance of {self.deepest} draft{'s' * (self.deepest > 1)}{bonus}"

    def details(self) -> dict[str, Any]:
        return {
            "rejections": [self.rejections[depth + 1] for depth in range(self.deepest)],
            "full_acceptances": self.full,
            "bonus_tokens": self.bonus or 0,
        }

    def describe(self) -> str:
        rejections = ", ".join(map(str, self.details()["rejections"]))
        bonus = "no bonus token" if self.bonus is None else f"{self.bonus} bonus tokens"
        return f"Rejections by depth: {rejections}; {self.full} full acceptances; {bonus}."


def events_of(outputs: Sequence[Sequence[Block]]) -> Events | None:
    """None if no round held a draft."""
    endings = without_own_token(outputs)
    blocks = [block for each in outputs for block in corrected(each, endings) if block.depth]
    if not blocks:
        return None
    depths = sorted((block.depth for block in blocks), reverse=True)
    deepest = min(DEEPEST, depths[int(_USUAL * len(depths))])
    rejections = Counter(block.accepted + 1 for block in blocks if block.rejected)
    full = [block for block in blocks if not block.rejected and block.accepted >= deepest]
    bonus = None if "full acceptance" in endings else len(full)
    return Events(deepest, rejections, len(full), bonus, sum(block.turns for block in full))


@dataclass
class _Recorded(Decoder):
    """Gives the outputs that were watched, so that they are judged as any others."""

    recorded: dict[int, list[CheckedOutput]] = field(default_factory=dict)

    def outputs(self, *cases: DecoderCase) -> list[CheckedOutput]:
        return self.recorded.pop(id(cases[0]), None) or super().outputs(*cases)


def judge_depths(decoder: Decoder, factory: CaseFactory, greedy: bool) -> Iterator[Finding]:
    run = decoder.run
    decoder.passes = []
    by_toy: dict[int, list[list[Block]]] = {index: [] for index in range(len(_TOYS))}
    cases: list[DecoderCase] = []
    again = _Recorded(decoder.subject, run, decoder.models)
    left = max(_MOST_ROUNDS, run.options.max_samples or 0)
    events, seen = None, False
    while (index := _next_toy(by_toy, events, left)) is not None:
        case = _case(factory, index, greedy, run.rng)
        try:
            (attempt,) = attempts(decoder, case)
        except Declined as declined:
            del by_toy[index]
            if not by_toy:
                raise
            run.untested.append(f"on some inputs, {declined}")
            continue
        cases.append(case)
        again.recorded[id(case)] = [attempt.output]
        seen |= bool(attempt.passes)
        left -= max(len(attempt.blocks), 1)
        by_toy[index].append(_finished(attempt))
        events = events_of([blocks for outputs in by_toy.values() for blocks in outputs])
        if attempt.output.violations or (attempt.impossible and not run.options.tolerance):
            break
    findings = list(judge_long(again, lambda rng: cases))
    if events is None:
        run.untested += [] if seen else [UNSEEN]
        run.untested += [NO_DRAFTS] if seen and decoder.draft_calls else []
    elif all(finding.verdict == "pass" for finding in findings):
        findings[0] = _with_events(findings[0], events)
    yield from findings


def _case(factory: CaseFactory, index: int, greedy: bool, rng: Any) -> DecoderCase:
    vocabulary, noise, last, seed = _TOYS[index]
    values, scale = ({"temperature": 0.0}, 1.0) if greedy else ({}, _PEAKED)
    prompts = [echoing_prompt(rng, vocabulary, int(rng.integers(4, 128)))]
    if last is not None:  # a draft that copies from the prompt then gets the usual token too
        usual = int(last > 0)
        prompts = [(1 - usual, *[usual] * len(prompts[0]))]
    decoy = last and last * scale
    return factory.case(
        vocabulary, _LENGTH, DEEPEST, noise, values, prompts, scale=scale, decoy=decoy, seed=seed
    )


def _finished(attempt: Attempt) -> list[Block]:
    """The rounds whose last token is in the output, where it is judged."""
    length = len(attempt.prompt) + len(attempt.output.tokens)
    return [block for block in attempt.blocks if block.end < length]


def _next_toy(by_toy: dict[int, list[list[Block]]], events: Events | None, left: int) -> int | None:
    """The likeliest to bring up the rarest event. None when there is no need, or no hope."""
    untried = [index for index, outputs in by_toy.items() if not outputs]
    if events is None:
        return untried[0] if untried and len(by_toy) - len(untried) < _TRIED_FOR_DRAFTS else None
    if not (missing := events.missing()) or left <= 0:
        return None
    rarest = min(missing, key=missing.__getitem__)
    chances = {i: _chance(each, rarest, events.deepest) for i, each in by_toy.items() if each}
    best = max(chances, key=chances.__getitem__)
    if untried and chances[best] * _SOON < ENOUGH - missing[rarest]:
        return untried[0]
    return best if chances[best] * left >= 1 else None


def _chance(outputs: Sequence[Sequence[Block]], accepted: int, deepest: int) -> float:
    """That a round ends after so many drafts. A depth seldom tried borrows the others' rate."""
    blocks = [block for each in outputs for block in each]
    kept = Counter(depth for block in blocks for depth in range(block.accepted))
    lost = Counter(block.accepted for block in blocks if block.rejected)
    usual = (kept.total() + 0.5) / (kept.total() + lost.total() + 1)
    rates = [(kept[d] + 4 * usual) / (kept[d] + lost[d] + 4) for d in range(deepest)]
    deep = sum(block.depth >= min(accepted + 1, deepest) for block in blocks)
    chance = math.prod(rates[:accepted]) * (deep + 0.5) / (len(blocks) + 1)
    if accepted < deepest:
        return chance * (1 - rates[accepted])
    full = [block for block in blocks if block.ending == "full acceptance"]
    telling = (sum(block.turns for block in full) + 0.5) / (len(full) + 1)
    return chance * min(1, telling * ENOUGH / _TELLING)


def _with_events(finding: Finding, events: Events) -> Finding:
    first, newline, inputs = finding.message.partition("\n")
    message, verdict = f"{first} {events.describe()}", "pass"
    if missing := events.missing():
        rare = "; ".join(f"{events.name(each)} ({count})" for each, count in missing.items())
        message = (
            f"Too seldom reached to be tested: {rare}. A pass needs {ENOUGH} of each. Drafts that "
            "come from `draft` or `draft_head` are made to reach them.\n" + message
        )
        verdict = "inconclusive"
    update = {"message": message + newline + inputs, "details": finding.details | events.details()}
    return finding.model_copy(update=update | {"verdict": verdict})
