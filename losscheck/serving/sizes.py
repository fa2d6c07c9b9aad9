"""Ways to change the size of some traffic: its requests, how many run at once, their lengths."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from losscheck.serving.variations import Traffic, each_request, requests_in
from losscheck.serving.workload import Budget
from losscheck.subjects.source import Request
from losscheck.subjects.waves import Wave

# Below these a length says little: a drafter needs some context, and some rounds, to work.
SHORT_PROMPT, SHORT_OUTPUT = 16, 32
_COPIES = 4  # of a request that is tried alone, each with a new prompt
_MOST_COPIES = 8
_OVERLAPPING = 64  # new tokens
_KINDS = 16  # requests that hold one of each kind, in any scenario


def widest(traffic: Traffic) -> int:
    return max(min(wave.concurrency or 1, len(wave.requests)) for wave in traffic)


def longest_prompt(traffic: Traffic) -> int:
    return max(len(request.prompt_token_ids or ()) for request in requests_in(traffic))


def longest_output(traffic: Traffic) -> int:
    return max((r.max_new_tokens for r in requests_in(traffic) if not r.cancel), default=0)


def alone(traffic: Traffic, prompt: Sequence[int]) -> Traffic:
    """The request with this prompt, sent a few times by itself, uncached."""
    found = [request for request in requests_in(traffic) if request.prompt_token_ids == prompt]
    if len(found) != 1 or found[0].stop:  # a stop string is made for its own prompt
        return []
    return [Wave([replace(found[0], delay=0.0, cache=False)] * _COPIES, 1)]


def first(traffic: Traffic, count: int | None) -> Traffic:
    """Scenarios make each kind of request in turn, so the first few of a wave have every kind."""
    return [Wave(wave.requests[:count], wave.concurrency) for wave in traffic]


def at_once(traffic: Traffic, most: int) -> Traffic:
    return [Wave(wave.requests, min(wave.concurrency or 1, most)) for wave in traffic]


def overlapping(traffic: Traffic, most: int, context: int) -> Traffic:
    """`at_once`, with fewer and longer outputs, so that all which are sent at once run at once."""
    tokens = max(Budget.of(wave.requests).tokens for wave in traffic)
    fewer = first(traffic, max(tokens // _OVERLAPPING, 2 * most, _KINDS))
    return at_once(with_outputs(fewer, _OVERLAPPING, context) if most > 1 else traffic, most)


def cut_both(traffic: Traffic, prompts: int = SHORT_PROMPT, outputs: int = SHORT_OUTPUT) -> Traffic:
    return cut_prompts(cut_outputs(traffic, outputs, copies=1), prompts)


def cut_prompts(traffic: Traffic, most: int) -> Traffic:
    """The last token stays, since it may be the one that switches the EOS on."""

    def cut(request: Request) -> Request:
        ids = request.prompt_token_ids or []
        return replace(request, prompt_token_ids=ids[: most - 1] + ids[most - 1 :][-1:])

    return each_request(traffic, cut)


def without_start(traffic: Traffic, tokens: int) -> Traffic:
    """Prompts that shared a prefix still do. The first token stays, since it may be a BOS."""

    def cut(request: Request) -> Request:
        ids = request.prompt_token_ids or []
        return replace(request, prompt_token_ids=ids[:1] + ids[1 + tokens :])

    return each_request(traffic, cut)


def cut_outputs(traffic: Traffic, most: int, copies: int = _MOST_COPIES) -> Traffic:
    """Shorter outputs hold less evidence, so there are more of them."""
    waves = []
    for wave in traffic:
        cut = [
            r if r.cancel else replace(r, max_new_tokens=min(r.max_new_tokens, most))
            for r in wave.requests
        ]
        before, after = (sum(r.max_new_tokens for r in each) for each in (wave.requests, cut))
        waves.append(Wave(cut * min(before // after, copies), wave.concurrency))
    return waves


def with_outputs(traffic: Traffic, tokens: int, context: int) -> Traffic:
    return each_request(
        traffic, lambda r: _resized(r, len(r.prompt_token_ids or ()), tokens, context)
    )


def outputs_as_prompts(traffic: Traffic) -> Traffic:
    """Short outputs that end at the same positions."""

    def moved(request: Request) -> Request:
        total = len(request.prompt_token_ids or ()) + request.max_new_tokens
        tokens = min(request.max_new_tokens, SHORT_OUTPUT)
        return _resized(replace(request, max_new_tokens=tokens), total - tokens, tokens, total)

    return each_request(traffic, moved)


def longer(traffic: Traffic, context: int) -> Traffic:
    """Three times as long, so that half as many requests hold more tokens than before."""
    return each_request(
        traffic,
        lambda r: _resized(r, 3 * len(r.prompt_token_ids or ()), 3 * r.max_new_tokens, context),
    )


def _resized(request: Request, prompt: int, tokens: int, context: int) -> Request:
    if request.cancel:
        return request
    ids = request.prompt_token_ids or []
    prompt = max(len(ids), min(prompt, context - request.max_new_tokens))
    longer = [*ids, *islice(cycle(ids[1:] or ids), prompt - len(ids))]
    return replace(request, prompt_token_ids=longer, max_new_tokens=min(tokens, context - prompt))
