"""Scenarios on lengths: both sides of each power of two, the context limit, and short budgets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, cycle, islice, product
from typing import Any

from losscheck.serving.workload import Workload
from losscheck.subjects.source import Request

_AT_ONCE = 4
_OUTPUT = 32
_LAST = 8  # tokens, at most, in an output that ends at the limit
LONGEST_BLOCK = 17  # a token, and 16 drafts
_MODES: Sequence[Mapping[str, Any]] = ({"temperature": 0}, {})


def _powers(load: Workload, room: int) -> list[int]:
    """The usual sizes of a block, a window or a prefill chunk, that leave `room` in the context."""
    return [2**k for k in range(4, 31) if 2**k + room <= load.subject.context]


def prompt_lengths(load: Workload) -> None:
    """The longest goes first: on a small budget, it alone lies past every boundary."""
    load.ask_for_logprobs()
    tokens = load.length(24, _OUTPUT)
    powers = _powers(load, tokens + 1)
    longest = min(load.subject.context - tokens - LONGEST_BLOCK, load.left.prompt_tokens // 2)
    lengths = [longest, 1, 2, *(power + side for side in (1, -1, 0) for power in powers)]
    pairs = product(_MODES, lengths)
    load.send((load.request(length, tokens, **mode) for mode, length in pairs), _AT_ONCE)


def output_lengths(load: Workload) -> None:
    """Outputs that cross each power of two: short ones that start just below it, and long ones."""
    load.ask_for_logprobs()
    tokens = load.length(36, _OUTPUT)
    crossing = (
        load.request(max(power - load.rng.randint(1, tokens // 2), 1), tokens, **mode)
        for mode in _MODES
        for power in _powers(load, tokens)
    )
    load.send(crossing, _AT_ONCE, share=0.9)
    longest = min(load.left.tokens, load.subject.context * 5 // 8)
    load.send((load.request(8, max(longest, 1), **mode) for mode in cycle(_MODES)), _AT_ONCE)


def context_limit(load: Workload) -> None:
    """Outputs that end at the limit, where a block of drafts no longer fits.

    Only their last few tokens can show a fault, so they are many and short, and share a prompt.
    Where the budget holds few prompts so long, each asks for several choices.
    """
    subject = load.subject
    if subject.as_text or not subject.context_is_its_limit:
        why = "prompts travel as text" if subject.as_text else "it lies beyond --max-context"
        load.untested.append(why)
        return
    shared = load.prompt(subject.context)

    def request(tokens: int, n: int = 1, **mode: Any) -> Request:
        prompt = [*shared[: max(subject.context - tokens - 2, 0)], *load.tokens(2)]
        return replace(load.request(prompt, tokens, **mode), cache=True, n=n)

    def requests(n: int) -> Iterator[Request]:
        for number in count(1):
            tokens = load.rng.randint(_LAST - 3, _LAST)
            yield request(tokens, n) if number % 8 else request(tokens, temperature=0)

    load.send([request(LONGEST_BLOCK + 3, temperature=0)], 1)
    prompts = max(load.left.prompt_tokens // subject.context, 1)
    n = max(1, min(load.left.tokens // (_LAST * prompts), subject.server.capabilities.slots or 32))
    takes_n = load.send(islice(requests(n), 1), 1)
    load.send(requests(n if takes_n else 1), _AT_ONCE)


def budgets(load: Workload) -> None:
    """Budgets that end at every offset of a block."""
    sizes = cycle(product((*_MODES, {"temperature": 0.5}), range(1, LONGEST_BLOCK + 2)))
    load.send(load.request(8, tokens, **mode) for mode, tokens in sizes)
