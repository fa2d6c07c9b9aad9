"""Ways to change one thing about some traffic, each with the words for a fault that needs it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

from losscheck.settings import Settings
from losscheck.subjects.source import Request
from losscheck.subjects.waves import Wave

Traffic = Sequence[Wave]


def requests_in(traffic: Traffic) -> Iterator[Request]:
    return (request for wave in traffic for request in wave.requests)


def each_request(traffic: Traffic, change: Callable[[Request], Request]) -> Traffic:
    return [Wave([*map(change, wave.requests)], wave.concurrency) for wave in traffic]


def _with(traffic: Traffic, **fields: Any) -> Traffic:
    return each_request(traffic, lambda request: replace(request, **fields))


def _with_settings(traffic: Traffic, **values: Any) -> Traffic:
    return each_request(traffic, lambda r: replace(r, settings=replace(r.settings, **values)))


def uncached(traffic: Traffic) -> Traffic:
    """In a trial, such prompts are drawn afresh, and so share nothing."""
    return _with(traffic, cache=False)


def plain(traffic: Traffic) -> Traffic:
    """Greedy and nothing else. A wrong context shows best in such requests."""

    def bare(request: Request) -> Request:
        return Request(
            request.prompt_token_ids,
            Settings(temperature=0),
            request.max_new_tokens,
            prompt=request.prompt,
            top_logprobs=request.top_logprobs,
            prompt_logprobs=request.prompt_logprobs,
            cache=request.cache,
        )

    return each_request(traffic, bare)


@dataclass(frozen=True)
class Variation:
    condition: str
    apply: Callable[[Traffic], Traffic]
    is_setting: bool = False
    simplifies: bool = True


def changes(traffic: Traffic, checks: Sequence[str], taken: Collection[str]) -> list[Variation]:
    """Those that make a difference to `traffic`, and leave `checks` something to judge."""
    requests, off = list(requests_in(traffic)), Settings()
    omitted = " or ".join(sorted({name for request in requests for name in request.omit}))
    active = {name for request in requests for name in request.settings.active()}
    modes = {request.settings.greedy for request in requests}
    every = [
        Variation(
            "when requests that run together differ in their settings", _unmixed, False, False
        ),
        Variation("when the reply is streamed", partial(_with, stream=False)),
        Variation("with n above 1", _one_choice),
        Variation("beside cancelled requests", partial(_with, cancel=False)),
        Variation("when requests arrive late", partial(_with, delay=0.0)),
        Variation(f"when {omitted} is left out", partial(_with, omit=())),
        Variation("with stop strings", partial(_with, stop=())),
        Variation("with a seed", partial(_with, seed=None)),
        Variation("without a seed", _seeded, simplifies=False),
        Variation("with a grammar", partial(_with_settings, grammar=None)),
        Variation("with a temperature other than 1", _unit_temperature, True),
    ]
    every += [
        Variation(f"with {name}", partial(_with_settings, **{name: getattr(off, name)}), True)
        for name in sorted(active - {"temperature", "grammar"})
    ]
    if modes == {True, False} and "top_k" in taken:
        every.append(Variation("with greedy requests", _greedy_by_top_k, simplifies=False))
    if "logprobs" not in checks:
        every.append(Variation("when logprobs are asked for", partial(_with, top_logprobs=None)))
    return [change for change in every if change.apply(traffic) != traffic]


def _unmixed(traffic: Traffic) -> Traffic:
    """A wave for each kind of request, with as many at once as before."""
    waves = []
    for wave in traffic:
        kinds: dict[str, list[Request]] = {}
        for request in wave.requests:
            kinds.setdefault(repr(request.settings), []).append(request)
        width = min(wave.concurrency or 1, len(wave.requests))
        apart = [[*islice(cycle(kind), max(len(kind), width))] for kind in kinds.values()]
        waves += [Wave(kind, width) for kind in apart] if width > 1 and apart[1:] else [wave]
    return waves


def _one_choice(traffic: Traffic) -> Traffic:
    return [
        Wave([replace(r, n=1) for r in wave.requests for _ in range(r.n)], wave.concurrency)
        for wave in traffic
    ]


def _seeded(traffic: Traffic) -> Traffic:
    return each_request(traffic, lambda request: replace(request, seed=request.seed or 1))


def _unit_temperature(traffic: Traffic) -> Traffic:
    def change(request: Request) -> Request:
        if request.settings.greedy or "temperature" in request.omit:
            return request
        return replace(request, settings=replace(request.settings, temperature=1.0))

    return each_request(traffic, change)


def _greedy_by_top_k(traffic: Traffic) -> Traffic:
    """The same tokens by the sampler's path, where a wrong one shows as plainly."""

    def change(request: Request) -> Request:
        narrow = replace(request.settings, temperature=1.0, top_k=1)
        return replace(request, settings=narrow) if request.settings.greedy else request

    return each_request(traffic, change)
