"""The list of scenarios for a server that holds a probe, from plain to heavy."""

from functools import partial
from itertools import combinations

from losscheck.checks.server import decoding, grammars
from losscheck.serving import batches, caching, delivery, lengths, settings
from losscheck.serving.workload import CHECKS, Budget, ServerScenario


def _first(check: str) -> tuple[str, ...]:
    return (check, *(other for other in CHECKS if other != check))


# About 2,500 sampled tokens rule out a total variation of 0.05, so each scenario has that many or
# more. `plain` has enough to show by itself a temperature that is 3% off.
SCENARIOS = (
    ServerScenario(
        "greedy", decoding.greedy, Budget.short(8000), _first("greedy"), provokes="drafted"
    ),
    ServerScenario("plain", decoding.plain, Budget.short(100_000), provokes="drafted"),
    *(settings.with_settings([name], Budget.short(4000)) for name in settings.SETTINGS),
    *(
        settings.with_settings(pair, Budget.short(3000))
        for pair in combinations(settings.SETTINGS, 2)
    ),
    ServerScenario("budgets", lengths.budgets, Budget.short(3000), _first("length")),
    ServerScenario("eos", decoding.eos, Budget.short(9000), _first("stopping")),
    ServerScenario(
        "stop tokens",
        decoding.stop_tokens,
        Budget.short(4000),
        _first("stopping"),
        ("eos_token_ids",),
    ),
    ServerScenario("stop strings", decoding.stop_strings, Budget.short(3000), _first("stopping")),
    ServerScenario("seeds", decoding.seeds, Budget.short(4000), _first("seeding")),
    ServerScenario("logprobs", decoding.logprobs, Budget.short(4000), _first("logprobs")),
    ServerScenario(
        "prompt logprobs", decoding.prompt_logprobs, Budget(200, 4000), _first("logprobs")
    ),
    *(settings.left_out(name, Budget.short(3000)) for name in settings.DEFAULTED),
    ServerScenario("streaming", delivery.streaming, Budget.short(5000)),
    ServerScenario("several choices", delivery.choices, Budget.short(4000)),
    ServerScenario("grammar of choices", grammars.choices, Budget.short(3000), needs=("grammar",)),
    ServerScenario(
        "grammar of a pattern",
        partial(grammars.patterns, rows=grammars.ALONE),
        Budget.short(4000),
        needs=("grammar",),
    ),
    ServerScenario(
        "grammar with settings",
        partial(grammars.patterns, rows=grammars.WITH_SETTINGS),
        Budget.short(5000),
        needs=("grammar",),
    ),
    ServerScenario("mixed batch", batches.mixed_batch, Budget(16_000, 50_000)),
    ServerScenario("unseeded batch", batches.unseeded_batch, Budget(8000, 25_000)),
    ServerScenario(
        "shared prefixes", caching.shared_prefixes, Budget(6000, 160_000), provokes="cached"
    ),
    ServerScenario("spliced prefixes", caching.spliced_prefixes, Budget(2000, 20_000)),
    ServerScenario("conversations", caching.conversations, Budget(5000, 25_000), provokes="cached"),
    ServerScenario(
        "cached prompt logprobs",
        caching.cached_prompt_logprobs,
        Budget(200, 5000),
        _first("logprobs"),
    ),
    ServerScenario("evicted prefixes", caching.evicted_prefixes, Budget(1200, 90_000)),
    ServerScenario("prompt lengths", lengths.prompt_lengths, Budget(2000, 70_000)),
    ServerScenario("output lengths", lengths.output_lengths, Budget(11_000, 20_000)),
    ServerScenario("context limit", lengths.context_limit, Budget(3200, 800_000)),
    ServerScenario("pressure", batches.pressure, Budget(20_000, 50_000), provokes="preempted"),
)
DEFAULT_TOKENS = sum(scenario.budget.tokens for scenario in SCENARIOS)
