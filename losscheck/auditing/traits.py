"""Small requests that find what a server silently ignores, applies or adds."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from losscheck.auditing.plan import AuditPlan
from losscheck.errors import SubjectError, UsageError
from losscheck.judges.results import Results
from losscheck.serving import seeds
from losscheck.subjects import dialects
from losscheck.subjects.recognition import dig
from losscheck.subjects.server import Server
from losscheck.subjects.token_ids import chat_text
from losscheck.transcript import Generation

# Each leaves one token to choose from, where a temperature of 2 would leave hundreds.
_NARROWING: dict[str, dict[str, Any]] = {
    "temperature": {"temperature": 0},
    "top_k": {"temperature": 2, "top_k": 1},
    "top_p": {"temperature": 2, "top_p": 1e-6},
    "min_p": {"temperature": 2, "min_p": 1.0},
}
_DEFAULTED = (*_NARROWING, "presence_penalty", "frequency_penalty", "repetition_penalty")
_NO_TIE = 1.0  # nats; at least four steps of bfloat16, at any logit below 64
_STOP_TOKENS = 14


@dataclass
class ServerTraits:
    results: Results
    ignored: set[str] = field(default_factory=set)  # filters that are no use to test further
    stopped: list[Generation] = field(default_factory=list)  # for the `stopping` check
    echoed: list[Generation] = field(default_factory=list)  # with prompt logprobs
    ids_without_logprobs: bool = False


def find_traits(
    server: Server, plan: AuditPlan, traits: ServerTraits, alpha: float, log_chance: seeds.Chance
) -> None:
    server.settle(plan.request())
    if plan.fixed:
        _require_taken(server, plan)
    traits.results.notes.append(_wording(server))
    trials: dict[str, Callable[[Server, AuditPlan, ServerTraits], None]] = {
        "seeds and the server's defaults": partial(_seeds, alpha=alpha, log_chance=log_chance),
        **{name: partial(_narrowing, name=name) for name in _NARROWING},
        "requests without logprobs": _without_logprobs,
        "stop strings and prompt logprobs": _stops_and_echo,
        "the server's BOS and chat template": _prompts,
    }
    for name, trial in trials.items():
        try:
            trial(server, plan, traits)
        except (SubjectError, UsageError) as error:  # a trial asks for what a server may lack
            traits.results.untested.append(f"{name}: {error}")
            traits.ignored |= {name} & _NARROWING.keys() - {"temperature"}


def _require_taken(server: Server, plan: AuditPlan) -> None:
    """With the user's own settings refused, there would be nothing to audit."""
    request = plan.request(0, 1, **plan.fixed)
    unsendable = (
        request.settings.eos_token_ids and "eos_token_ids" not in server.capabilities.settings
    )
    if unsendable and not plan.has_model:  # nothing shows that they are the model's own
        raise dialects.NoSuchField("eos_token_ids")
    (reply,) = server.generate([request])
    if reply.refused:
        raise UsageError(f"the server does not take the setting {reply.refused}: {reply.failure}")


def _wording(server: Server) -> str:
    form = server.form
    kind = "OpenAI's dialect" if form.dialect == dialects.GENERIC else f"{form.dialect}'s dialect"
    model = f" for model {server.client.redact(form.model)[:100]}" if form.model else ""
    note = f"Requests went to {form.route}{model}, in {kind}, with every setting spelled out."
    if not form.takes_ids:
        note += " The server takes prompts only as text."
    if form.refused:
        note += f" It refuses the fields {', '.join(sorted(form.refused))}."
    return note


def _seeds(
    server: Server, plan: AuditPlan, traits: ServerTraits, alpha: float, log_chance: seeds.Chance
) -> None:
    def ask(prompt: int, seed: int | None, cache: bool = False) -> Generation:
        return server.ask(replace(plan.request(prompt, seeds.TOKENS, seed=seed), cache=cache))

    findings, seeded = seeds.check_seeds(
        ask, plan.seeds("seeding"), alpha, log_chance, partial(ask, cache=True)
    )
    traits.results.findings += findings
    if seeded is None:
        traits.results.untested.append("the server's defaults: they show only where a seed repeats")
        return
    server.replays_seeds = True
    request = plan.request(0, seeds.TOKENS, seed=seeded.settings.get("seed"))
    if seeds.output_of(server.ask(replace(request, omit=_DEFAULTED))) != seeds.output_of(seeded):
        traits.results.notes.append(
            f"A request that leaves out its settings gets hidden defaults{_defaults(server)}, "
            "and does not sample from the model as it is."
        )


def _defaults(server: Server) -> str:
    values = dig(
        server.client.look_up("/props"), "default_generation_settings", "params", kind=dict
    )
    stated = {
        name: dig(values, sent) for name, sent in dialects.setting_fields(server.form).items()
    }
    lead = ""
    if not values and server.engine and not server.engine.reads_generation_config:
        stated, lead = dict(server.engine.defaults), "usually "
    listed = [f"{n} {stated[n]:.3g}" for n in _DEFAULTED if isinstance(stated.get(n), int | float)]
    return f" ({lead}{', '.join(listed)})" if listed else ""


def _narrowing(server: Server, plan: AuditPlan, traits: ServerTraits, name: str) -> None:
    """Only first tokens count. A setting lost later, in verification, is for the judges to fail."""
    fresh = plan.seeds(name)
    answered: list[Generation] = []
    for _ in range(2):
        requests = [plan.request(0, 1, seed=seed, **_NARROWING[name]) for seed in islice(fresh, 3)]
        replies = list(server.generate(requests))
        if all(each.refused for each in replies):
            raise UsageError(replies[0].failure)
        answered += [each for each in replies if not each.failure]
        drawn = Counter(str(seeds.output_of(each)) for each in answered)
        if len(drawn) <= 1:
            return
    if len(drawn) == 2 and min(drawn.values()) == 1:  # rounding may flip a near tie
        return
    asked = f"{name}={_NARROWING[name][name]}"
    message = (
        f"The server silently ignores {name}: with {asked}, which leaves one token, "
        f"{len(answered)} requests began in {len(drawn)} ways."
    )
    if server.engine is None:
        message += " If it has a default of its own for that, no request can switch it off."
        traits.ignored |= {name} - {"temperature"}
    # An engine that documents the setting is held to it. Exact ties could explain the variety, so
    # without its own logprobs as proof, the verdict is left to the requests that follow.
    proven = server.engine is not None and any(map(_is_far_from_best, answered))
    traits.results.add("support", "fail" if proven else "warning", message, scenario=name)


def _is_far_from_best(reply: Generation) -> bool:
    listed = dig(reply.top_logprobs or reply.top_logprobs_by_text, 0)
    own = dig(reply.logprobs, 0)
    return bool(listed) and own is not None and max(listed.values()) - own > _NO_TIE


def _without_logprobs(server: Server, plan: AuditPlan, traits: ServerTraits) -> None:
    reply = server.ask(replace(plan.request(0, 2, temperature=0), top_logprobs=None))
    traits.ids_without_logprobs = reply.output_is_exact


def _stops_and_echo(server: Server, plan: AuditPlan, traits: ServerTraits) -> None:
    request = plan.request(1, _STOP_TOKENS, temperature=0)
    plain = server.ask(request)
    if plain.logprobs is None:
        traits.results.notes.append("The server gives no logprobs, though it was asked for them.")
    stopped = [server.ask(replace(request, stop=(stop,))) for stop in _stops_in(plain.text or "")]
    acted = any(each.text != plain.text and each.finish_reason != "length" for each in stopped)
    # Every known engine documents stop strings. Without a tokenizer, though, nothing shows that
    # the reply's text is the one in which the server looks for them.
    if acted or (server.engine and server.tokenizer):
        traits.stopped += stopped
    elif stopped:
        message = (
            f"The server silently ignores stop strings, such as {stopped[0].settings['stop']}."
        )
        traits.results.add("stopping", "warning", message, scenario="stop")
    if request.prompt_token_ids and plain.output_is_exact and server.form.takes_ids:
        whole = [*request.prompt_token_ids, *(plain.token_ids or ())[:-1]]
        request = replace(request, prompt_token_ids=whole, prompt=None)
    echoed = server.ask(replace(request, max_new_tokens=1, prompt_logprobs=True))
    if echoed.prompt_logprobs:
        traits.echoed.append(echoed.head(0))
    else:
        traits.results.untested.append(
            "prompt logprobs: the server ignores echo and prompt_logprobs"
        )


def _stops_in(text: str) -> list[str]:
    """Two strings that first occur inside `text`, so that one may end inside a drafted block."""
    pieces = (text[at : at + 3] for at in (len(text) // 4, len(text) // 2))
    usable = (piece for piece in pieces if piece.isascii() and piece.strip())
    return [piece for piece in dict.fromkeys(usable) if text.partition(piece)[2].strip()]


def _prompts(server: Server, plan: AuditPlan, traits: ServerTraits) -> None:
    """The audit sends ids, but users send text, which the server may read in another way."""
    tokenizer, text = server.tokenizer, plan.prompts[0].text
    if tokenizer is None or text is None or not server.form.takes_ids:
        return
    request = replace(plan.request(0, 1, temperature=0), prompt_token_ids=None)
    _compare_prompts("a text prompt", server.ask(request), tokenizer.encode(text), traits)
    templated = chat_text(tokenizer, [{"role": "user", "content": text}])
    if templated is not None:
        ours = tokenizer.encode(templated, add_special_tokens=False)
        _compare_prompts("a chat", server.ask(request, route=dialects.CHAT), ours, traits)


def _compare_prompts(kind: str, reply: Generation, ours: list[int], traits: ServerTraits) -> None:
    count = reply.prompt_token_count
    if count not in (None, len(ours)) or reply.prompt_token_ids != ours:
        what = "chat template" if reply.messages else "BOS or tokenizer"
        traits.results.notes.append(
            f"The server's {what} differs from the reference's: it reads {kind} as {count} tokens, "
            f"and the reference as {len(ours)}{', other ones' if count == len(ours) else ''}. That "
            "is no bias in sampling, and the audit avoids it by sending ids."
        )
