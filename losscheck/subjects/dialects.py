"""How to word a request for each kind of server, and how to reword one that it refuses."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from losscheck.errors import UsageError
from losscheck.subjects.http import Client
from losscheck.subjects.source import Request

GENERIC = "generic"
NATIVE, COMPLETIONS, CHAT = "/completion", "/v1/completions", "/v1/chat/completions"
MOST_ALTERNATIVES = 20  # the cap of vLLM and of OpenAI

_OWNERS = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp", "llama.cpp": "llama.cpp"}
_ASK_FOR_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
_EXTRAS: dict[str, dict[str, Any]] = {
    GENERIC: _ASK_FOR_IDS,
    "vllm": _ASK_FOR_IDS,
    "sglang": {"return_token_ids": True, "return_spec_tokens_details": True},
    "llama.cpp": {
        "samplers": ["penalties", "top_k", "top_p", "min_p", "temperature"],
        "repeat_last_n": -1,
        "dynatemp_range": 0,
        "mirostat": 0,
        "cache_prompt": False,  # a cached prompt is rounded differently from a fresh one
        "return_tokens": True,
    },
}
_CORE = {"model", "prompt", "messages", "max_tokens", "n_predict", "temperature", "logprobs"}
_STANDARD = _CORE | {"top_logprobs", "top_p", "presence_penalty", "frequency_penalty", "seed"}
_SETTING_FIELDS = {
    "repeat_penalty": "repetition_penalty",
    "min_tokens": "min_new_tokens",
    "stop_token_ids": "eos_token_ids",
}


@dataclass(frozen=True)
class Form:
    """The wording that one server accepts."""

    dialect: str
    route: str
    model: str | None
    takes_ids: bool = True
    alternatives: int | None = MOST_ALTERNATIVES  # None where it refuses logprobs altogether
    top_k_off: int = 0
    refused: frozenset[str] = frozenset()


def recognise(client: Client, model: str | None, local_name: str | None) -> Form:
    """The first form to try, from the server's list of models."""
    listing = client.look_up("/v1/models")
    cards = listing.get("data") if isinstance(listing, dict) else None
    cards = [card for card in cards if isinstance(card, dict)] if isinstance(cards, list) else []
    names = [str(card["id"]) for card in cards if "id" in card]
    owner = str(cards[0].get("owned_by")).lower() if cards else ""
    dialect = _OWNERS.get(owner) or _by_own_pages(client)
    model = model or (local_name if local_name in names or not names else names[0])
    return first_form(dialect, model, chat=client.wants_chat)


def first_form(dialect: str, model: str | None, *, chat: bool) -> Form:
    # llama.cpp's own route is the only one that lists every id.
    route = CHAT if chat else NATIVE if dialect == "llama.cpp" else COMPLETIONS
    top_k_off = -1 if dialect == "sglang" else 0
    return Form(dialect, route, model, takes_ids=not chat, top_k_off=top_k_off)


def _by_own_pages(client: Client) -> str:
    properties = client.look_up("/props")
    if isinstance(properties, dict) and "default_generation_settings" in properties:
        return "llama.cpp"
    metrics = client.look_up("/metrics")
    match = re.search(r"^(vllm|sglang|llamacpp):", metrics, re.M) if type(metrics) is str else None
    return _OWNERS[match[1]] if match else GENERIC


def body_for(request: Request, form: Form) -> dict[str, Any]:
    """The request with every setting spelled out, so that no default of the server's applies."""
    body = _prompt(request, form) | _settings(request, form) | _EXTRAS[form.dialect]
    body["n_predict" if form.route == NATIVE else "max_tokens"] = request.max_new_tokens
    optional = {"model": form.model, "seed": request.seed, "stop": list(request.stop) or None}
    body |= {name: value for name, value in optional.items() if value is not None}
    body |= _logprobs(request, form)
    for name in form.refused & body.keys():
        if _SETTING_FIELDS.get(name, name) in request.settings.active():
            raise UsageError(f"the server does not take the setting {name}")
        del body[name]
    return body


def _prompt(request: Request, form: Form) -> dict[str, Any]:
    if form.takes_ids and request.prompt_token_ids is not None:
        return {"prompt": request.prompt_token_ids}
    if request.prompt is None:
        raise UsageError("the server takes no token ids, and there is no tokenizer to make text")
    if form.route == CHAT:
        return {"messages": [{"role": "user", "content": request.prompt}]}
    return {"prompt": request.prompt}


def _settings(request: Request, form: Form) -> dict[str, Any]:
    settings, llama_cpp = request.settings, form.dialect == "llama.cpp"
    if settings.stop_sequences or (llama_cpp and settings.min_new_tokens):
        name = "stop_sequences" if settings.stop_sequences else "min_new_tokens"
        raise UsageError(f"the server has no way to take the setting {name}")
    body: dict[str, Any] = {
        "temperature": settings.temperature,
        "top_k": settings.top_k or form.top_k_off,
        "top_p": settings.top_p,
        "min_p": settings.min_p,
        "presence_penalty": settings.presence_penalty,
        "frequency_penalty": settings.frequency_penalty,
        "repeat_penalty" if llama_cpp else "repetition_penalty": settings.repetition_penalty,
    }
    without_defaults = {
        "logit_bias": {str(token): bias for token, bias in settings.logit_bias.items()},
        "min_tokens": settings.min_new_tokens,
        "stop_token_ids": list(settings.eos_token_ids) if form.dialect in _OWNERS else None,
    }
    return body | {name: value for name, value in without_defaults.items() if value}


def _logprobs(request: Request, form: Form) -> dict[str, Any]:
    wanted = request.top_logprobs
    if form.alternatives is None or (wanted is None and not request.prompt_logprobs):
        return {}
    count = min(max(wanted or 0, 1), form.alternatives)  # to some servers, 0 means none
    if form.route == NATIVE:
        return {"n_probs": count}
    if form.route == CHAT:
        return {"logprobs": True, "top_logprobs": count}
    if not request.prompt_logprobs:
        return {"logprobs": count}
    by_id = form.dialect == "vllm" and "prompt_logprobs" not in form.refused
    return {"logprobs": count} | ({"prompt_logprobs": count} if by_id else {"echo": True})


def next_route(form: Form) -> Form | None:
    """The form to try when the server has no such route."""
    if form.route == NATIVE:
        return replace(form, route=COMPLETIONS)
    return replace(form, route=CHAT, takes_ids=False) if form.route == COMPLETIONS else None


def rewordings(form: Form, body: dict[str, Any], reason: str) -> Iterator[Form]:
    """Forms that the server may take in place of `body`: first those that its reason points at."""
    named = {name for name in body if re.search(rf"(?<![a-z_]){name}(?![a-z_])", reason, re.I)}
    if "top_k" in named and form.top_k_off == 0:
        yield replace(form, top_k_off=-1)
    if optional := named - _CORE - {"top_logprobs"}:
        yield replace(form, refused=form.refused | optional)
    if "logprob" in reason.lower() and form.alternatives is not None:
        yield replace(form, alternatives=next((n for n in (5, 1) if n < form.alternatives), None))
    if "prompt" in named and form.takes_ids:
        yield replace(form, takes_ids=False)
    extensions = form.refused | (body.keys() - _STANDARD)
    for alternatives, takes_ids, refused in product(
        (form.alternatives, 5, None), (form.takes_ids, False), (form.refused, extensions)
    ):
        yield replace(form, alternatives=alternatives, takes_ids=takes_ids, refused=refused)
