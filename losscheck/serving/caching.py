"""Scenarios on the prefix cache: prompts that share a start, and conversations."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, cycle
from typing import Any

from losscheck.serving.workload import Budget, Workload
from losscheck.subjects.source import ALTERNATIVES, Request

_AT_ONCE = 8
_BLOCKS = (128, 64, 32, 16, 4)  # the largest that the budget covers is used
_OUTPUT = 24
_TURNS = 4
_FILLER = 512  # tokens in a prompt that only takes up room
_LONG_PREFIX = 2100  # past a prefill chunk of 2,048


def _cached(load: Workload, prompt: Sequence[int], tokens: int, **values: Any) -> Request:
    return replace(load.request(prompt, tokens, **values), cache=True)


def _parting(load: Workload, shared: Sequence[int], place: int) -> list[int]:
    """`shared` with another token at `place`. What follows is the same, or new, or nothing."""
    other = load.rng.choice([token for token in load.tokens(64) if token != shared[place]] or [0])
    rest = load.rng.choice([shared[place + 1 :], load.tokens(3), []])
    return [*shared[:place], other, *rest]


def shared_prefixes(load: Workload) -> None:
    """Prompts that part from a cached one at every offset of a block."""
    load.ask_for_logprobs()
    left, context = load.left, load.subject.context
    fitting = (b for b in _BLOCKS if 4 * b * b <= left.prompt_tokens and 8 * b <= left.tokens)
    block = min(next(fitting, _BLOCKS[-1]), max(context // 6, 1))
    tokens = load.length(block + 16, _OUTPUT)
    shared = load.prompt(3 * block + 3)
    load.send([_cached(load, shared, tokens, temperature=0)], 1)

    def prompts() -> Iterator[Sequence[int]]:
        yield from (shared, shared[: 2 * block], shared[: 2 * block + 1], shared[: 2 * block - 1])
        for place in range(2 * block, 3 * block + 1):
            yield _parting(load, shared, place)

    load.send((_cached(load, prompt, tokens, temperature=0) for prompt in prompts()), _AT_ONCE)
    length = min(_LONG_PREFIX, context - 2 * tokens, load.left.prompt_tokens // 3)
    if length > len(shared):  # these arrive together, while their prefix is still being computed
        longer = load.prompt(length)
        places = (length - 1 - number % block for number in count())
        forks = (_parting(load, longer, place) for place in places)
        load.send(
            (_cached(load, fork, tokens, temperature=n % 2) for n, fork in enumerate(forks)),
            _AT_ONCE,
        )


def spliced_prefixes(load: Workload) -> None:
    """Cached blocks after another start, or at another place: a cache must not take them."""
    load.ask_for_logprobs()
    tokens = load.length(8, _OUTPUT)
    sizes = [size for size in (16, 32, 16, 128, 16, 64) if 4 * size < load.subject.context] or [4]
    primed, spliced, left = list[Request](), list[Request](), load.left
    for size in cycle(sizes):
        one, other = load.prompt(3 * size + 2), load.prompt(3 * size + 2)
        prompts = (
            [*one[:size], *other[size : 2 * size], *one[2 * size :]],
            [*other[:size], *one[size : 2 * size + 1]],
            [*one[:size], *one[2 * size :]],
        )
        first = [_cached(load, prompt, 1, temperature=0) for prompt in (one, other)]
        then = [_cached(load, prompt, tokens, temperature=0) for prompt in prompts]
        if not left.covers(cost := Budget.of(first + then)):
            break
        primed, spliced, left = primed + first, spliced + then, left - cost
    load.send(primed, _AT_ONCE)
    load.send(spliced, _AT_ONCE)


def conversations(load: Workload) -> None:
    """Each turn resends the output before it, whose cache entries were made while decoding."""
    load.ask_for_logprobs()
    tokens = min(load.length(2 * _TURNS, 3 * _OUTPUT), load.subject.context // (2 * _TURNS))
    talks = max(1, load.left.tokens // (_TURNS * tokens))
    prompts = [load.prompt(load.rng.randint(tokens // 2 + 1, 2 * tokens)) for _ in range(talks)]
    for _ in range(_TURNS):
        requests = (
            _cached(load, prompt, tokens, temperature=int(number % 4 == 3))
            for number, prompt in enumerate(prompts)
        )
        prompts = []
        for each in load.send(requests, _AT_ONCE):
            ends = load.subject.model.eos_token_ids
            said = [token for token in each.generation.token_ids or () if token not in ends]
            kept = said[: len(said) - load.rng.choice((0, 0, 1, 3))]  # a client may trim a reply
            prompts.append([*(each.request.prompt_token_ids or ()), *kept, *load.tokens(3)])


def evicted_prefixes(load: Workload) -> None:
    """Prompts that come again, once others have had the time to push them out of the cache."""
    load.ask_for_logprobs()
    length, tokens = min(_FILLER, load.subject.context // 2), load.length(48, _OUTPUT)
    prompts = [load.prompt(min(length, 100)) for _ in range(_AT_ONCE)]
    load.send((_cached(load, prompt, 1, temperature=0) for prompt in prompts), _AT_ONCE)
    fillers = (_cached(load, load.prompt(length), 1, temperature=0) for _ in count())
    load.send(fillers, _AT_ONCE, share=0.8)
    load.send((_cached(load, prompt, tokens, temperature=0) for prompt in prompts), _AT_ONCE)


def cached_prompt_logprobs(load: Workload) -> None:
    """The logprobs of prompt tokens that the cache spares the model from reading."""
    length = min(300, load.subject.context // 2, load.left.prompt_tokens // 3)
    while load.left.prompt_tokens >= 3 * length > 3:
        shared = load.prompt(length)
        if not load.send([_cached(load, shared, 2, temperature=0)], 1):
            break
        again = (_cached(load, each, 2, temperature=0) for each in (shared, shared[:-3] or shared))
        asking = (replace(r, top_logprobs=ALTERNATIVES, prompt_logprobs=True) for r in again)
        if not any(each.generation.prompt_logprobs for each in load.send(asking, 1)):
            load.untested.append("the server gave no logprobs for a prompt")
            break
