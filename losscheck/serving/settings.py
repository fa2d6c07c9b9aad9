"""Scenarios on the settings: alone, in pairs, and left out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from losscheck.serving.workload import Budget, ServerScenario, Workload
from losscheck.settings import FILTERS, PENALTIES
from losscheck.subjects.source import Request

SETTINGS = ("temperature", *FILTERS, "logit_bias", *PENALTIES, "min_new_tokens")
DEFAULTED = ("temperature", *FILTERS, *PENALTIES)  # those for which engines have defaults

# Each moves a token's distribution by 0.1 or more in total variation, and leaves it a choice.
_STRONG: Mapping[str, Sequence[float]] = {
    "temperature": (0.6, 1.5),
    "top_k": (3, 5),
    "top_p": (0.7, 0.85),
    "min_p": (0.25, 0.1),
    "repetition_penalty": (1.8, 1.4),
    "presence_penalty": (1.5, 0.8),
    "frequency_penalty": (0.9, 0.4),
    "min_new_tokens": (4, 7),
}
# Under these the best token is far from certain, so that greedy output stands out.
_WIDE = {"top_k": 14, "top_p": 0.98, "min_p": 0.01}
_BIASES = (2.0, -2.0, 1.0)
_PROMPT = 6  # so short that a repetition penalty has new tokens left to favour
_OUTPUT = 20
_ENOUGH_TO_SAMPLE = 300  # with fewer tokens, only greedy ones can prove that a penalty is lost


def strong(load: Workload, names: Sequence[str], turn: int = 0) -> dict[str, Any]:
    """Telling values for these settings. Each `turn` has others."""
    values: dict[str, Any] = {n: _STRONG[n][turn % 2] for n in names if n in _STRONG}
    if "logit_bias" in names:
        favoured = load.subject.material[turn % 2 :: 2]
        values["logit_bias"] = dict(zip(dict.fromkeys(favoured), _BIASES, strict=False))
    return values


def with_settings(names: Sequence[str], budget: Budget) -> ServerScenario:
    return ServerScenario("+".join(names), partial(_send, names=names), budget, needs=tuple(names))


def _send(load: Workload, names: Sequence[str]) -> None:
    """A seed or a greedy row takes some engines to another sampler, so one wave has neither."""
    tokens = load.length(8, _OUTPUT)
    moves_the_best = "temperature" not in names and not set(names) <= set(FILTERS)
    few = moves_the_best and load.left.tokens < _ENOUGH_TO_SAMPLE
    one_in = 1 if few else 2 if moves_the_best else 8  # seeded requests is greedy

    def requests(seeded: bool) -> Iterator[Request]:
        for number in count():
            values = strong(load, names, seeded)
            if seeded and number % one_in == 0:
                values = strong(load, names) | {"temperature": 0}
            switch = load.subject.eos_switch if "min_new_tokens" in names else ()
            yield load.request([*load.prompt(_PROMPT), *switch], tokens, seeded=seeded, **values)

    load.send(requests(seeded=False), share=0.25 if few else 0.5)
    load.send(requests(seeded=True))


def left_out(name: str, budget: Budget) -> ServerScenario:
    return ServerScenario(f"without {name}", partial(_leave_out, name=name), budget, needs=(name,))


def _leave_out(load: Workload, name: str) -> None:
    """Beside one other setting at a time, since a default may depend on which are set.

    Those without a temperature share a prompt, so that a default of greedy shows as repeats.
    """
    tokens = load.length(6, _OUTPUT)
    others = [other for other in (*FILTERS, "temperature") if other != name]
    if not (defaults := load.subject.defaults_of(name)):
        load.untested.append(f"the server's engine is not known, nor its default for {name}")
        return

    shared = [*load.subject.start, *load.subject.material[:_PROMPT]]  # in every round alike

    def requests() -> Iterator[Request]:
        for number in count():
            other = others[number % len(others)]
            values = strong(load, [other], 1) if name != "temperature" else {other: _WIDE[other]}
            if name in PENALTIES and number % 2 == 0:
                values = {"temperature": 0}
            values[name] = defaults[0]
            prompt = shared if name == "temperature" and values[name] else _PROMPT
            yield replace(load.request(prompt, tokens, **values), omit=(name,))

    load.send(requests())
