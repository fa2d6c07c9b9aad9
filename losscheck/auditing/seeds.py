"""The `seeding` check on a server: a seed must repeat an output, and nothing else may."""

import math
from collections.abc import Iterator
from itertools import islice, repeat

from losscheck.auditing.plan import AuditPlan
from losscheck.report import Finding
from losscheck.subjects.server import Server
from losscheck.transcript import Generation

TOKENS = 10
_MOST_REPEATS, _MOST_PROMPTS = 5, 4


def output_of(generation: Generation) -> object:
    return generation.text, generation.token_ids


def check_seeds(
    server: Server, plan: AuditPlan, alpha: float
) -> tuple[list[Finding], Generation | None]:
    """The findings, and a seeded output if the server is seen to repeat it for that seed."""
    seeds = plan.seeds("seeding")
    seed = next(seeds)
    first, again = (server.ask(plan.request(0, TOKENS, seed=seed)) for _ in range(2))
    unseeded = server.ask(plan.request(0, TOKENS))
    seeded, prompt = _repeats(server, plan, first, seeds, alpha / 2, "different seeds")
    findings = seeded + _repeats(server, plan, unseeded, repeat(None), alpha / 2, "no seed")[0]
    pairs = [(first, again)]
    if prompt:  # the first prompt gives one output whatever the seed, so its repeat shows nothing
        request = plan.request(prompt, TOKENS, seed=seed)
        pairs.append((server.ask(request), server.ask(request)))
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
    server: Server,
    plan: AuditPlan,
    first: Generation,
    seeds: Iterator[int | None],
    alpha: float,
    scenario: str,
) -> tuple[list[Finding], int | None]:
    """A finding if requests that should be independent keep giving one output, from `first` on.

    A model may be sure of its output, as when it ends at once. So repeats that chance could
    explain lead on to the next prompt. Also gives the prompt whose outputs varied, if one did.
    """
    log_chance, requests = 0.0, 0
    for prompt in range(_MOST_PROMPTS):
        if prompt:
            first = server.ask(plan.request(prompt, TOKENS, seed=next(seeds)))
        for seed in islice(seeds, _MOST_REPEATS):
            if output_of(server.ask(plan.request(prompt, TOKENS, seed=seed))) != output_of(first):
                return [], prompt
        # At temperature 1 with no filter, a logprob is the token's chance under any convention.
        known = [value for value in first.logprobs or () if value is not None and -100 < value <= 0]
        log_chance += _MOST_REPEATS * sum(known)
        requests += _MOST_REPEATS + 1
        if log_chance < math.log(alpha):
            break
    message = f"{requests} sampled requests with {scenario} always gave a prompt the same output."
    if log_chance >= math.log(alpha):
        message += " The server's logprobs do not show that to be impossible."
        finding = Finding(check="seeding", scenario=scenario, verdict="warning", message=message)
        return [finding], None
    message += f" By its own logprobs, the chance of that is 1e{log_chance / math.log(10):.0f}."
    cause = "requests share one random stream or a cached reply, or nothing is sampled"
    finding = Finding(
        check="seeding", scenario=scenario, verdict="fail", message=message, cause=cause
    )
    return [finding], None
