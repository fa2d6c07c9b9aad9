"""Scenarios on the scheduler: unlike requests side by side, and more than its cache holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from losscheck.serving.workload import Workload
from losscheck.subjects.source import Request

# Narrow rows sit beside wide ones. A row that gets its neighbour's settings then draws tokens that
# its own rule out, and one such token says more than a hundred that are merely unlikely.
_SAMPLED_ROWS: Sequence[Mapping[str, Any]] = (
    {"top_k": 1},
    {"temperature": 1.25},
    {"top_k": 2, "temperature": 1.5},
    {"top_k": 12},
    {"top_p": 0.3},
    {"top_p": 0.95},
    {"temperature": 0.4},
    {"min_p": 0.5},
    {},
)
_OTHER_ROWS: Sequence[Mapping[str, Any]] = (
    {"temperature": 0},
    {"temperature": 0, "presence_penalty": 1.5},
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.6},
    {"frequency_penalty": 0.7, "top_k": 3},
)
# Half as many again as a usual batch, so that rows wait and then take freed places.
MOST_AT_ONCE = 48
_LONGEST_PROMPT, _MEAN_OUTPUT = 150, 32
_LATEST = 0.05  # seconds that a request may come late: several steps of a small model
_CANCELLED = 8  # one in so many
_PRESSURE_ROWS = 40


def mixed_batch(load: Workload) -> None:
    """Everything differs between rows. Some arrive late, and some are cancelled."""
    ample = load.length(MOST_AT_ONCE, _MEAN_OUTPUT) == _MEAN_OUTPUT

    def lasting(request: Request) -> int:
        """A small model ends a short output before it learns that the client has gone."""
        room = load.subject.context - len(request.prompt_token_ids or ())
        return min(request.max_new_tokens * (4 if ample else 1), room)

    def requests() -> Iterator[Request]:
        for number, request in enumerate(_unlike(load, [*_SAMPLED_ROWS, *_OTHER_ROWS], 0.5)):
            late = load.rng.uniform(0, _LATEST) if number % 4 == 3 else 0.0
            if number % _CANCELLED == _CANCELLED - 2:
                request = replace(request, cancel=True, max_new_tokens=lasting(request))
            yield replace(request, delay=late)

    load.send(requests(), MOST_AT_ONCE)


def unseeded_batch(load: Workload) -> None:
    """With no seed and no greedy row, engines take their fused samplers."""
    load.send(_unlike(load, _SAMPLED_ROWS, 0.0), MOST_AT_ONCE)


def _unlike(load: Workload, rows: Sequence[Mapping[str, Any]], seeded: float) -> Iterator[Request]:
    rng, tokens = load.rng, load.length(MOST_AT_ONCE, _MEAN_OUTPUT)
    longest = min(_LONGEST_PROMPT, max(2, load.left.prompt_tokens * tokens // load.left.tokens))
    while True:
        for values in rng.sample(rows, len(rows)):
            output = rng.randint(tokens // 2, tokens * 3 // 2)
            prompt = rng.randint(2, longest)
            yield load.request(prompt, output, seeded=rng.random() < seeded, **values)


def pressure(load: Workload) -> None:
    """Long requests, all at once. A scheduler admits them by their prompts, and then they grow."""
    rows = _PRESSURE_ROWS
    tokens = load.length(rows, load.subject.context)
    prompt = max(2, load.left.prompt_tokens // rows)

    def requests() -> Iterator[Request]:
        for number in count():
            # A token that is repeated or lost shows at once in a greedy row.
            values = {"temperature": 0} if number % 4 else {"top_k": 4}
            length = load.rng.randint(prompt * 3 // 4, prompt)
            yield load.request(length, tokens, seeded=number % 8 == 0, **values)

    load.send(requests(), rows)
