"""The serving scenarios in an audit: on the user's own model, at a size that fits the budget."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from losscheck.auditing.live import Light
from losscheck.auditing.options import AuditOptions
from losscheck.auditing.resend import resend_command
from losscheck.judges.results import Results
from losscheck.judges.rounding import Precision
from losscheck.models.compat import context_length
from losscheck.report.coverage import shortfalls
from losscheck.serving import abilities, batches, caching, delivery, lengths, settings
from losscheck.serving.judging import ANY_RESOLUTION
from losscheck.serving.running import Campaign, explain_fails, run_scenarios
from losscheck.serving.subject import ServerUnderTest, limits_of
from losscheck.serving.workload import LEAST_CONTEXT, Budget, ServerScenario
from losscheck.subjects.server import Server, ServerOptions
from losscheck.subjects.source import ALTERNATIVES, Source

PROMPT_TOKENS = 10  # for each new token of the budget
SPARE = 4  # budgets that following up a hint, or finding a trigger, may take
_LEAST_SCALE = 0.2  # below it a scenario has too few tokens to show even a gross fault
# Text made from so many ids may come back as more, and a chat template adds its own.
_ROOM_FOR_TEXT, _TEMPLATE_TOKENS = 0.75, 64


# At the default budget, from light to heavy. Most rows are greedy or narrowly filtered, since one
# wrong token there is proof, where an unfiltered row needs dozens.
_SCENARIOS = (
    ServerScenario("budgets", lengths.budgets, Budget.short(180)),
    *(settings.with_settings([name], Budget.short(96)) for name in (*settings.PENALTIES, "min_p")),
    settings.left_out("temperature", Budget.short(280)),
    *(
        settings.left_out(name, Budget.short(72))
        for name in (*settings.FILTERS, *settings.PENALTIES)
    ),
    ServerScenario("streaming", delivery.streaming, Budget.short(160)),
    ServerScenario("several choices", delivery.choices, Budget(180, 400)),
    ServerScenario("mixed batch", batches.mixed_batch, Budget(640, 2400)),
    ServerScenario("unseeded batch", batches.unseeded_batch, Budget(380, 1200)),
    ServerScenario(
        "shared prefixes", caching.shared_prefixes, Budget(260, 9000), provokes="cached"
    ),
    ServerScenario("spliced prefixes", caching.spliced_prefixes, Budget(160, 1000)),
    ServerScenario("conversations", caching.conversations, Budget(160, 1200), provokes="cached"),
    ServerScenario("cached prompt logprobs", caching.cached_prompt_logprobs, Budget(12, 240)),
    ServerScenario("prompt lengths", lengths.prompt_lengths, Budget(200, 17_000)),
    ServerScenario("output lengths", lengths.output_lengths, Budget(460, 8500)),
    ServerScenario("context limit", lengths.context_limit, Budget(420, 17_000)),
    ServerScenario("pressure", batches.pressure, Budget(1200, 12_000), provokes="preempted"),
)
_WHOLE = sum((scenario.budget for scenario in _SCENARIOS), Budget(0, 0))
SHARE = 0.6  # of the budget that is kept for them where the light traffic would fill it


def announce(server: Server, options: AuditOptions, results: Results) -> bool:
    """Whether the audit is to send these scenarios. If so, say what load that is."""
    if not options.stress:
        _not_sent("--no-stress leaves them out", results)
    elif options.target is None:
        _not_sent("only a model can judge them: give --model", results)
    elif options.settings.keys() - {"order"}:
        _not_sent("they have settings of their own, and --set fixes these", results)
    else:
        context = _limits(server, options)["context"]
        at_once = min(batches.MOST_AT_ONCE, _most_at_once(options) or batches.MOST_AT_ONCE)
        logging.getLogger("losscheck").warning(
            f"This audit sends light traffic first, and the heaviest last: up to {at_once} "
            f"requests at once, of up to {context:,} tokens. It draws about {options.max_tokens:,} "
            f"tokens at most, after {PROMPT_TOKENS * options.max_tokens:,} of prompts, and up to "
            f"{SPARE} times that to follow up a fault. Such load can crash a faulty server: "
            "--no-stress sends only the light traffic."
        )
        return True
    return False


def send_stress(
    server: Server, source: Source, light: Light, options: AuditOptions, results: Results
) -> None:
    """Send the scenarios, with what `light` has left of the budget, or find why `light` failed."""
    subject = _under_test(server, source, light, options)
    budget = Budget(options.max_tokens, PROMPT_TOKENS * options.max_tokens)
    left = budget - light.spent - abilities.COST
    scale = left.tokens / _WHOLE.tokens
    prompts = min(left.prompt_tokens / _WHOLE.prompt_tokens, PROMPT_TOKENS * scale)
    campaign = Campaign(
        scenarios=[scenario.scaled(scale, prompts) for scenario in _SCENARIOS],
        alpha=options.share("serving"),
        out_of=len(_SCENARIOS),
        spare=budget * SPARE,
        resend=partial(resend_command, server, options),
        resolution=ANY_RESOLUTION,  # the light traffic has met the one that was asked for
        folder=options.folder,
        stop_at_a_fail=True,
        progress=options.progress,
    )
    if any(finding.verdict == "fail" for finding in results.findings):
        _not_sent("a fault was already found", results)
        sent = {name: [wave] for name, wave in light.sent.items() if wave.requests}
        explain_fails(subject, campaign, sent, results.findings)
    elif any(finding.verdict == "error" for finding in shortfalls(results.coverage)):
        _not_sent("the server already fails light requests", results)
    elif 2 * sum(line.output_is_exact for line in light.drawn) < len(light.drawn):
        _not_sent("the server does not list the ids of its tokens", results)
    elif subject.context < LEAST_CONTEXT:
        _not_sent(f"they need a context of {LEAST_CONTEXT} tokens", results)
    elif scale < _LEAST_SCALE:
        least = options.max_tokens - left.tokens + _LEAST_SCALE * _WHOLE.tokens
        _not_sent(f"they take a --max-tokens of {least:,.0f} or more", results)
    else:
        subject = abilities.with_its_settings(subject, results)
        run_scenarios(subject, campaign, results)
        results.untested.append("grammars: `losscheck check` sends them, to a probe")


def _not_sent(why: str, results: Results) -> None:
    results.untested.append(f"long, concurrent and cached requests, and penalties: {why}")


def _under_test(
    server: Server, source: Source, light: Light, options: AuditOptions
) -> ServerUnderTest:
    model, plan, traits, limits = options.target, light.plan, light.traits, _limits(server, options)
    assert model
    if as_text := not server.form.takes_ids:
        limits["context"] = int(limits["context"] * _ROOM_FOR_TEXT) - _TEMPLATE_TOKENS
    special = set(model.tokenizer.all_special_ids if model.tokenizer else model.eos_token_ids)
    prompts: Sequence[list[int]] = [prompt.ids or [] for prompt in plan.prompts]
    material = [token for ids in prompts for token in ids if token not in special]
    return ServerUnderTest(
        server=server,
        source=source,
        model=model,
        draft=options.drafter,
        precision=Precision.of(options.dtype, options.logit_tolerance),
        convention=options.convention,
        seed=options.seed,
        material=material or prompts[0],
        start=[token for token in prompts[0][:1] if token in special and not options.chat],
        as_text=as_text,
        chat=as_text and (options.chat or server.form.templated),
        order=options.settings.get("order", "auto"),
        most_at_once=_most_at_once(options),
        settings=server.capabilities.settings - traits.ignored,
        # Logprobs show a wrong context at once, but turn speculation off in some engines.
        listed=(None, None, ALTERNATIVES) if traits.ids_without_logprobs else (ALTERNATIVES,),
        **limits,
    )


def _limits(server: Server, options: AuditOptions) -> dict[str, Any]:
    assert options.target
    return limits_of(server, context_length(options.target.config), options.max_context)


def _most_at_once(options: AuditOptions) -> int | None:
    """The user's limit. A width other than the default, in `server`, is one too."""
    width = options.server.concurrency
    return options.concurrency or (None if width == ServerOptions.concurrency else width)
