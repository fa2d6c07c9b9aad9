"""The decoder's scenarios, as requests to a server: plain output, stops, seeds and logprobs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, cycle
from typing import Any

from scipy.stats import binom

from losscheck.checks.server.alternatives import judge_counts
from losscheck.probes.tokens import LETTER_IDS
from losscheck.report import Finding, Witness
from losscheck.serving.judging import sampled_judge
from losscheck.serving.lengths import LONGEST_BLOCK
from losscheck.serving.seeds import TOKENS, check_seeds
from losscheck.serving.settings import strong
from losscheck.serving.workload import Exchange, Workload
from losscheck.subjects.source import ALTERNATIVES, SEEDS
from losscheck.transcript import Generation

_PROMPT = 12
_MODES: Sequence[Mapping[str, Any]] = ({}, {"temperature": 0}, {}, {"temperature": 0.5})
# A near-tie may flip a greedy token between two runs: in bfloat16, one in 150. The output then ends
# early only if the new text happens to hold the stop. This is several times that chance.
_EARLY_BY_CHANCE = 0.05


def greedy(load: Workload) -> None:
    tokens = load.length(8, 64)
    load.send(load.request(_PROMPT, tokens, temperature=0) for _ in count())


def plain(load: Workload) -> None:
    """A seed takes some engines to another sampler, so most requests have none."""
    tokens = load.length(32, 128)
    load.send((load.request(_PROMPT, tokens) for _ in count()), share=0.7)
    load.send(load.request(_PROMPT, tokens, seeded=True) for _ in count())


def eos(load: Workload) -> None:
    """With the EOS switched on, about one token in 17 is the end, at any offset of a block."""
    tokens = load.length(8, 24)
    prompts = ([*load.prompt(_PROMPT), *load.subject.eos_switch] for _ in count())
    load.send(load.request(ids, tokens, **mode) for ids, mode in zip(prompts, cycle(_MODES)))


def stop_tokens(load: Workload) -> None:
    tokens = load.length(8, 16)
    load.send(
        load.request(_PROMPT, tokens, eos_token_ids=load.rng.sample(LETTER_IDS, 2), **mode)
        for mode in cycle(_MODES)
    )


def stop_strings(load: Workload) -> Iterator[Finding]:
    """Greedy requests again, each with a piece of its own output as the stop, at every offset.

    A reply may leave out the tokens of its stop, which would look like a bias if it were sampled.
    """
    tokens = load.length(8, LONGEST_BLOCK + 7)
    first = (load.request(_PROMPT, tokens, temperature=0) for _ in count())
    texts, again = {}, []
    for number, each in enumerate(load.send(first, share=0.5)):
        text, start = each.generation.text or "", number % max(tokens - 6, 1)
        if stop := text[start : start + 1 + number % 5]:
            texts[repr(each.request.prompt_token_ids)] = text.partition(stop)[0]
            again.append(replace(each.request, stop=("zz", stop)))

    def ends_early(each: Exchange) -> bool:
        text, expected = each.generation.text or "", texts[repr(each.request.prompt_token_ids)]
        return text != expected and expected.startswith(text)

    replies = load.send(again)
    early = list(filter(ends_early, replies))
    if binom.sf(len(early) - 1, len(replies), _EARLY_BY_CHANCE) < load.alpha:
        request, reply = early[0].request, early[0].generation
        message = (
            f"{len(early)} of {len(replies)} outputs end before their stop string. With the stop "
            f"{request.stop[-1]!r} one is {reply.text!r}, where "
            f"{texts[repr(request.prompt_token_ids)]!r} comes before that stop."
        )
        witness = Witness(prompt=request.prompt_token_ids or [], prefix=reply.token_ids or [])
        yield Finding(check="stopping", verdict="fail", message=message, witness=witness)


def seeds(load: Workload) -> Iterator[Finding]:
    """One seed gives one output. Other seeds, or none, give fresh ones, also in one batch."""
    prompts = [load.prompt(_PROMPT) for _ in range(8)]

    def ask(prompt: int, seed: int | None, cache: bool = False) -> Generation:
        request = load.request(prompts[prompt], TOKENS)
        return load.subject.server.ask(replace(request, seed=seed, cache=cache))

    fresh = (load.rng.randrange(SEEDS) for _ in count())
    by_model = sampled_judge(load.subject, load.alpha).judge.log_chance
    yield from check_seeds(ask, fresh, load.alpha, by_model, partial(ask, cache=True))[0]
    tokens = load.length(16, 24)
    load.send((load.request(prompts[0], tokens) for _ in count()), share=0.5)
    load.send(load.request(prompts[1], tokens, seeded=True) for _ in count())


def logprobs(load: Workload) -> Iterator[Finding]:
    """Greedy and sampled rows side by side, with settings, and asking for different numbers."""
    tokens = load.length(8, 24)
    rows = [*_MODES, *(strong(load, [name]) for name in ("top_k", "presence_penalty", "top_p"))]
    requests = (
        replace(load.request(_PROMPT, tokens, seeded=number % 3 == 0, **row), top_logprobs=listed)
        for number, row, listed in zip(count(), cycle(rows), cycle((ALTERNATIVES, 1, 3, 0)))
    )
    answered = load.send(requests)
    if not any(each.generation.logprobs for each in answered):
        load.untested.append("the server gave no logprobs")
    return judge_counts(load.subject.server, answered)


def prompt_logprobs(load: Workload) -> Iterator[Finding]:
    """Of short prompts, and of some that take several steps to read."""
    sizes = cycle((min(600, load.left.prompt_tokens // 4), 40, 17, 130))
    requests = (
        replace(load.request(size, 4, **mode), top_logprobs=listed, prompt_logprobs=True)
        for size, mode, listed in zip(sizes, cycle((*_MODES, {})), cycle((ALTERNATIVES, 2, 0)))
    )
    answered = load.send(requests, 4)
    if not any(each.generation.prompt_logprobs for each in answered):
        load.untested.append("the server gave no logprobs for a prompt")
    return judge_counts(load.subject.server, answered)
