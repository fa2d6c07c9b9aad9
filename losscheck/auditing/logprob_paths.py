"""Sending the same tokens down several paths of one engine, to compare their logprobs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from losscheck.judges.logprobs.paths import compare_logprobs, same_tokens
from losscheck.judges.logprobs.structure import entry_at
from losscheck.report import Finding
from losscheck.settings import Settings
from losscheck.subjects.source import ALTERNATIVES, Request, Source
from losscheck.transcript import Generation

_TRIAL_TOKENS = 12
_PREFILLS = (2, 5, 9)  # how many of a trial's tokens are sent again as part of the prompt


def compare_paths(
    source: Source,
    requests: Sequence[Request],
    *,
    tolerance: float,
    alpha: float = 1e-6,
    router: bool = False,
) -> list[Finding]:
    """Send the prompts of a few `requests` down several paths; about 60 tokens for each.

    There are no findings if the source reports no logprobs.
    """

    def run(batch: Iterable[Request]) -> list[Generation]:
        return list(source.generate(list(batch)))

    def compare(name: str, one: list[Generation], other: list[Generation]) -> list[Finding]:
        finding = compare_logprobs(
            one, other, tolerance=tolerance, scenario=name, alpha=alpha / 3, router=router
        )
        return [finding] if finding.details else []

    asked = {
        "max_new_tokens": _TRIAL_TOKENS,
        "top_logprobs": ALTERNATIVES,
        "prompt_logprobs": False,
    }
    sampled = [replace(each, settings=Settings(), **asked) for each in requests]  # type: ignore[arg-type]
    greedy = [replace(each, settings=Settings(temperature=0.0)) for each in sampled]
    alone = run(greedy)
    if not any(each.logprobs for each in alone):
        return []
    silent = run(replace(each, top_logprobs=None) for each in greedy)
    mixed = run(each for pair in zip(greedy, sampled, strict=True) for each in pair)
    tails, prefilled = [], []
    for sent, decoded in ((greedy, alone), (sampled, mixed[1::2])):  # apart, so as not to mix them
        positions, prefills = _prefills(sent, decoded)
        tails += positions
        prefilled += run(prefills)
    return [
        same_tokens(alone, silent, tolerance, router),
        *compare("decode against prefill", tails, prefilled),
        *compare("greedy rows in a mixed batch", alone, mixed[::2]),
    ]


def _prefills(
    requests: Sequence[Request], generations: Sequence[Generation]
) -> tuple[list[Generation], list[Request]]:
    """Single positions of `generations`, and requests that reach each of them in the prompt."""
    tails, prefills = [], []
    for request, generation in zip(requests, generations, strict=True):
        prompt, tokens = generation.prompt_token_ids, generation.token_ids
        if generation.retokenised or not prompt or not tokens:
            continue
        for cut in (cut for cut in _PREFILLS if cut < len(tokens)):
            longer = prompt + tokens[:cut]
            prefills.append(
                replace(request, prompt_token_ids=longer, prompt=None, max_new_tokens=1)
            )
            tails.append(
                Generation(
                    prompt_token_ids=longer,
                    token_ids=[tokens[cut]],
                    logprobs=[entry_at(generation.logprobs, cut)],
                    top_logprobs=[entry_at(generation.top_logprobs, cut)],
                )
            )
    return tails, prefills
