"""Scenarios on grammars, which are written in a probe's letters."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

from losscheck.grammars import Choice, Grammar, Pattern
from losscheck.probes.tokens import EOS_ID, LETTERS
from losscheck.serving.workload import Workload
from losscheck.subjects.source import Request

ALONE: Sequence[Mapping[str, Any]] = ({}, {}, {}, {"temperature": 0})
WITH_SETTINGS: Sequence[Mapping[str, Any]] = (
    {"temperature": 0.6},
    {"top_k": 3},
    {"top_p": 0.7},
    {"presence_penalty": 1.5},
    {"temperature": 0, "frequency_penalty": 0.9},
)
_GRAMMARS = 4  # an engine compiles each one, so few are used many times
_STEPS, _OPTIONS = 24, 12


def patterns(load: Workload, rows: Sequence[Mapping[str, Any]]) -> None:
    """Each step allows none of the letters of the one before, so a mask that lags shows at once."""

    def pattern() -> Pattern:
        steps = [""]
        for _ in range(load.length(4, _STEPS)):
            others = [letter for letter in LETTERS if letter not in steps[-1]]
            steps.append("".join(sorted(load.rng.sample(others, load.rng.randint(3, 8)))))
        return Pattern(steps[1:], [EOS_ID])

    made = [pattern() for _ in range(_GRAMMARS)]
    load.send(_requests(load, made, len(made[0].steps), rows))


def choices(load: Workload) -> None:
    """Options that share their first letters. None begins another, since the EOS is unlikely."""

    def choice() -> Choice:
        starts = load.rng.sample([a + b for a in LETTERS[:4] for b in LETTERS[4:8]], _OPTIONS)
        rests = ("".join(load.rng.choices(LETTERS, k=load.rng.randint(1, 4))) for _ in starts)
        return Choice([start + rest for start, rest in zip(starts, rests, strict=True)], [EOS_ID])

    load.send(_requests(load, [choice() for _ in range(_GRAMMARS)], 6, ALONE))


def _requests(
    load: Workload, grammars: Sequence[Grammar], longest: int, rows: Sequence[Mapping[str, Any]]
) -> Iterator[Request]:
    for number, values in enumerate(cycle(rows)):
        request = load.request(8, longest + 2, seeded=number % 3 == 0, **values)
        # A row with no grammar sits among the others, whose masks must not reach it.
        grammar = None if number % 7 == 6 else load.rng.choice(grammars)
        yield replace(request, settings=replace(request.settings, grammar=grammar))
