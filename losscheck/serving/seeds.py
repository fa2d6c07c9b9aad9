"""The `seeding` check on a server: a seed must repeat an output, and nothing else may."""

import math
from collections.abc import Callable, Iterator
from itertools import islice, repeat

from losscheck.judges.losses import judgeable
from losscheck.report import Finding
from losscheck.transcript import Generation

TOKENS = 10
_MOST_REPEATS, _MOST_PROMPTS = 5, 4

Ask = Callable[[int, int | None], Generation]
"""From a prompt's number and a seed to about `TOKENS` tokens, at temperature 1 with no filter."""

Chance = Callable[[Generation], float]
"""The log of the most that the model gives to an output: see `SampledJudge.log_chance`."""


def output_of(generation: Generation) -> object:
    return generation.text, generation.reasoning, generation.token_ids


def check_seeds(
    ask: Ask,
    seeds: Iterator[int],
    alpha: float,
    log_chance: Chance = lambda _: 0.0,
    ask_cached: Ask | None = None,
) -> tuple[list[Finding], Generation | None]:
    """The findings, and a seeded output if the server is seen to repeat it for that seed.

    `ask_cached` leaves the server's caches on, as users do: a salt would hide a cache of replies.
    """
    seed = next(seeds)
    first, again, cached = ask(0, seed), ask(0, seed), ask_cached or ask
    seeded, prompt = _repeats(cached, log_chance, seeds, alpha / 2, "different seeds")
    findings = seeded + _repeats(cached, log_chance, repeat(None), alpha / 2, "no seed")[0]
    pairs = [(first, again)]
    if prompt:  # the first prompt gives one output whatever the seed, so its repeat shows nothing
        pairs.append((ask(prompt, seed), ask(prompt, seed)))
    if any(output_of(one) != output_of(other) for one, other in pairs):
        message = (
            f"Two requests with seed {seed}, one after the other, gave different outputs: the "
            "server ignores the seed, or its arithmetic varies from run to run."
        )
        return [*findings, Finding(check="seeding", verdict="warning", message=message)], None
    message = "One seed gives one output; another seed, or none, gives a fresh one."
    passed = Finding(check="seeding", verdict="pass", message=message)
    return findings or [passed], None if findings else first


def _repeats(
    ask: Ask,
    by_model: Chance,
    seeds: Iterator[int | None],
    alpha: float,
    scenario: str,
) -> tuple[list[Finding], int | None]:
    """A finding if requests that should be independent keep giving one output.

    A model may be sure of its output, as when it ends at once. So repeats that chance could
    explain lead on to the next prompt. Also gives the prompt whose outputs varied, if one did.
    """
    log_chance, requests = 0.0, 0
    for prompt in range(_MOST_PROMPTS):
        first = ask(prompt, next(seeds))
        for seed in islice(seeds, _MOST_REPEATS):
            if output_of(ask(prompt, seed)) != output_of(first):
                return [], prompt
        # At temperature 1 with no filter, a logprob is the token's chance under any convention.
        known = [value for value in first.logprobs or () if value is not None and -100 < value <= 0]
        log_chance += _MOST_REPEATS * (by_model(judgeable(first)) or sum(known))
        requests += _MOST_REPEATS + 1
        if log_chance < math.log(alpha):
            break
    message = f"{requests} sampled requests with {scenario} always gave a prompt the same output."
    if log_chance >= math.log(alpha):
        message += " Neither a model nor the server's logprobs show that to be impossible."
        finding = Finding(check="seeding", scenario=scenario, verdict="warning", message=message)
        return [finding], None
    message += f" The chance of that is at most 1e{math.ceil(log_chance / math.log(10))}."
    cause = "requests share one random stream or a cached reply, or nothing is sampled"
    finding = Finding(
        check="seeding", scenario=scenario, verdict="fail", message=message, cause=cause
    )
    return [finding], None
