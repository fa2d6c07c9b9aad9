"""Ways to change one thing about some traffic, each with the words for a fault that needs it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

from losscheck.serving.workload import SEEDS, Workload
from losscheck.settings import Settings
from losscheck.subjects.source import Request
from losscheck.subjects.waves import Wave

Traffic = Sequence[Wave]

_COPIES = 4  # of a request that is tried alone, each with a new prompt
_MOST_COPIES = 8


def requests_in(traffic: Traffic) -> Iterator[Request]:
    return (request for wave in traffic for request in wave.requests)


def _each(traffic: Traffic, change: Callable[[Request], Request]) -> Traffic:
    return [Wave([*map(change, wave.requests)], wave.concurrency) for wave in traffic]


def _with(traffic: Traffic, **fields: Any) -> Traffic:
    return _each(traffic, lambda request: replace(request, **fields))


def _with_settings(traffic: Traffic, **values: Any) -> Traffic:
    return _each(traffic, lambda r: replace(r, settings=replace(r.settings, **values)))


def renewed(traffic: Traffic, load: Workload, prompts: bool) -> Traffic:
    """With new seeds, and perhaps with new prompts of the same lengths, kept from the cache."""
    subject = load.subject
    marks = {*subject.start, *subject.eos_switch}

    def renew(request: Request) -> Request:
        if request.seed is not None:
            request = replace(request, seed=load.rng.randrange(SEEDS))
        if not prompts:
            return request
        old = request.prompt_token_ids or []
        ids = [o if o in marks else new for o, new in zip(old, load.tokens(len(old)), strict=True)]
        made = load.request(ids, request.max_new_tokens)
        return replace(
            request, prompt_token_ids=made.prompt_token_ids, prompt=made.prompt, cache=False
        )

    return _each(traffic, renew)


def only(traffic: Traffic, prompt: Sequence[int]) -> Traffic:
    """The request with this prompt, sent a few times by itself."""
    found = [request for request in requests_in(traffic) if request.prompt_token_ids == prompt]
    if len(found) != 1 or found[0].stop:  # a stop string is made for its own prompt
        return []
    return [Wave([replace(found[0], delay=0.0)] * _COPIES, 1)]


def halves(traffic: Traffic) -> Iterator[Traffic]:
    """Every other request of each wave, as long as enough are left to run as many at once."""

    def half(wave: Wave, start: int) -> Wave:
        enough = len(wave.requests) >= 2 * (wave.concurrency or 1)
        # In pairs, since scenarios make two kinds of request in turn.
        step = 2 if len(wave.requests) >= 4 else 1
        kept = [each for i, each in enumerate(wave.requests) if i // step % 2 == start]
        return Wave(kept, wave.concurrency) if enough else wave

    for start in (0, 1):
        if (smaller := [half(wave, start) for wave in traffic]) != traffic:
            yield smaller


@dataclass(frozen=True)
class Size:
    of: Callable[[Traffic], int]
    cap: Callable[..., Traffic]  # (traffic, most)
    least: int
    words: Callable[[int], str]  # for the least size that fails


def _at_most(traffic: Traffic, most: int) -> Traffic:
    return [Wave(wave.requests, min(wave.concurrency or 1, most)) for wave in traffic]


def _cut_prompts(traffic: Traffic, most: int) -> Traffic:
    def cut(request: Request) -> Request:
        ids = request.prompt_token_ids or []
        return replace(request, prompt_token_ids=ids[: most - 1] + ids[most - 1 :][-1:])

    return _each(traffic, cut)


def _cut_outputs(traffic: Traffic, most: int) -> Traffic:
    """Shorter outputs hold less evidence, so there are more of them."""
    waves = []
    for wave in traffic:
        cut = [replace(r, max_new_tokens=min(r.max_new_tokens, most)) for r in wave.requests]
        before, after = (sum(r.max_new_tokens for r in each) for each in (wave.requests, cut))
        waves.append(Wave(cut * min(before // after, _MOST_COPIES), wave.concurrency))
    return waves


AT_ONCE = Size(
    lambda traffic: max(wave.concurrency or 1 for wave in traffic),
    _at_most,
    1,
    lambda count: f"with {count} or more requests at once",
)
# Below 16 tokens a length says little: a drafter needs some context, and some rounds, to work.
LENGTHS = (
    Size(
        lambda traffic: max(len(r.prompt_token_ids or ()) for r in requests_in(traffic)),
        _cut_prompts,
        16,
        lambda count: f"past {count - 1:,} prompt tokens",
    ),
    Size(
        lambda traffic: max(request.max_new_tokens for request in requests_in(traffic)),
        _cut_outputs,
        32,
        lambda count: f"past {count - 1:,} new tokens",
    ),
)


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

    return _each(traffic, bare)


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
        width = wave.concurrency or 1
        apart = [[*islice(cycle(kind), max(len(kind), width))] for kind in kinds.values()]
        waves += [Wave(kind, width) for kind in apart] if width > 1 and apart[1:] else [wave]
    return waves


def _one_choice(traffic: Traffic) -> Traffic:
    return [
        Wave([replace(r, n=1) for r in wave.requests for _ in range(r.n)], wave.concurrency)
        for wave in traffic
    ]


def _seeded(traffic: Traffic) -> Traffic:
    return _each(traffic, lambda request: replace(request, seed=request.seed or 1))


def _unit_temperature(traffic: Traffic) -> Traffic:
    def change(request: Request) -> Request:
        if request.settings.greedy or "temperature" in request.omit:
            return request
        return replace(request, settings=replace(request.settings, temperature=1.0))

    return _each(traffic, change)


def _greedy_by_top_k(traffic: Traffic) -> Traffic:
    """The same tokens by the sampler's path, where a wrong one shows as plainly."""

    def change(request: Request) -> Request:
        narrow = replace(request.settings, temperature=1.0, top_k=1)
        return replace(request, settings=narrow) if request.settings.greedy else request

    return _each(traffic, change)
