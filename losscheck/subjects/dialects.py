"""How to word a request for each kind of server, and how to reword one that it refuses."""

import json
import re
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from losscheck.engines import ENGINES, LLAMA_CPP, MLX_LM, OLLAMA, SGLANG, TRANSFORMERS, VLLM
from losscheck.errors import UsageError
from losscheck.grammars import Grammar
from losscheck.settings import PENALTIES
from losscheck.subjects.http import Client
from losscheck.subjects.recognition import GENERIC as GENERIC
from losscheck.subjects.recognition import identify
from losscheck.subjects.source import Request

NATIVE, COMPLETIONS, CHAT = "/completion", "/v1/completions", "/v1/chat/completions"
GENERATE = "/api/generate"
MOST_ALTERNATIVES = 20  # the cap of vLLM and of OpenAI

Body = dict[str, Any]

# For what the server adds to a prompt, where a penalty's window must cover all of it.
_TEMPLATE_TOKENS = 4096


class NoSuchField(UsageError):
    """The request needs something that this server has no way to take."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the server does not take the setting {name}")
        self.name = name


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
    budget_field: str = "max_tokens"
    templated: bool = False  # the server puts the prompt into its chat template


def _as_is(body: Body, request: Request, form: Form) -> Body:
    return body


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """What an engine's requests have beside its settings' fields, which are in `Engine`."""

    route: str = COMPLETIONS
    chat_route: str = CHAT
    takes_ids: bool = True
    takes_n: bool = True
    alternatives: int | None = MOST_ALTERNATIVES
    extras: Mapping[str, Any] = field(default_factory=dict)  # sent with every request
    cache: Callable[[bool], Body] = lambda allowed: {}
    grammar: Callable[[Grammar], Body] | None = None
    tokenise: Callable[[str, str | None], Body] | None = None  # the body for /tokenize
    arrange: Callable[[Body, Request, Form], Body] = _as_is  # from OpenAI's layout to its own


def _salted(allowed: bool) -> Body:
    return {} if allowed else {"cache_salt": uuid.uuid4().hex}


def _naming_tokens(body: Body, request: Request, form: Form) -> Body:
    """For a server that names its tokens only beside logprobs.

    Alternatives are asked for only on request: with them, mlx-lm names other tokens.
    """
    if not request.top_logprobs:
        body.pop("top_logprobs", None)
    return body if form.alternatives is None else body | {"logprobs": True}


def _for_ollama(body: Body, request: Request, form: Form) -> Body:
    body = _naming_tokens(body, request, form)
    outer = {name: body.pop(name) for name in _OLLAMA_OUTER if name in body}
    # Unless told not to, it cuts a long prompt, and drops old tokens to make room for new ones.
    fixed = {"raw": not form.templated, "truncate": False, "shift": False}
    return {"stream": False} | outer | fixed | {"options": body}


def _for_transformers(body: Body, request: Request, form: Form) -> Body:
    """`do_sample` is left to the server, as it is in its users' requests."""
    inner = {name: body.pop(name) for name in _GENERATION_CONFIG if name in body}
    if "repetition_penalty" in inner:  # `generate` refuses an int
        inner["repetition_penalty"] = float(inner["repetition_penalty"])
    return body | ({"generation_config": json.dumps(inner)} if inner else {})


_OLLAMA_OUTER = ("model", "prompt", "stream", "logprobs", "top_logprobs")
_GENERATION_CONFIG = ("top_k", "min_p", "repetition_penalty")
_ASK_FOR_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
DIALECTS: Mapping[str, Dialect] = {
    GENERIC: Dialect(extras=_ASK_FOR_IDS),
    VLLM.name: Dialect(
        extras=_ASK_FOR_IDS,
        cache=_salted,
        grammar=lambda grammar: {"structured_outputs": {"regex": grammar.regex()}},
        tokenise=lambda text, model: {"model": model, "prompt": text},
    ),
    SGLANG.name: Dialect(
        extras={"return_token_ids": True, "return_spec_tokens_details": True},
        cache=_salted,
        grammar=lambda grammar: {"regex": grammar.regex()},
        tokenise=lambda text, model: {"model": model, "prompt": text},
    ),
    LLAMA_CPP.name: Dialect(
        route=NATIVE,  # the only one that lists every id
        extras={
            "samplers": ["penalties", "top_k", "top_p", "min_p", "temperature"],
            "dynatemp_range": 0,
            "mirostat": 0,
            "return_tokens": True,
        },
        cache=lambda allowed: {"cache_prompt": allowed},
        grammar=lambda grammar: {"grammar": grammar.gbnf()},
        tokenise=lambda text, model: {"content": text, "add_special": True},
    ),
    OLLAMA.name: Dialect(
        route=GENERATE,  # OpenAI's routes have no top_k, and so always apply its default of 40
        chat_route=GENERATE,
        takes_ids=False,
        takes_n=False,
        extras={"typical_p": 1.0},
        arrange=_for_ollama,
    ),
    MLX_LM.name: Dialect(takes_ids=False, takes_n=False, alternatives=10, arrange=_naming_tokens),
    TRANSFORMERS.name: Dialect(
        takes_ids=False, takes_n=False, alternatives=None, arrange=_for_transformers
    ),
}

# A server of no known engine is sent vLLM's fields, which many have adopted. Its stop tokens are
# left out, since to ignore that field is no fault in such a server.
_GENERIC_FIELDS = {name: sent for name, sent in VLLM.fields.items() if name != "eos_token_ids"}
_BUDGET_FIELDS = {NATIVE: "n_predict", GENERATE: "num_predict"}
_SENT_ONLY_WHEN_ON = ("logit_bias", "min_new_tokens", "eos_token_ids")
_BUDGETS = {"max_tokens", "max_completion_tokens", "n_predict"}
_CORE = {"model", "prompt", "messages", "temperature", "logprobs", *_BUDGETS}
_STANDARD = _CORE | {"top_logprobs", "top_p", "presence_penalty", "frequency_penalty", "seed"}


def recognise(client: Client, model: str | None, local_name: str | None) -> Form:
    """The first form to try, from what the server says of itself."""
    found = identify(client, model, local_name)
    return first_form(found.dialect, found.model, chat=client.wants_chat)


def first_form(dialect: str, model: str | None, *, chat: bool) -> Form:
    own, engine = DIALECTS[dialect], ENGINES.get(dialect)
    return Form(
        dialect,
        own.chat_route if chat else own.route,
        model,
        takes_ids=own.takes_ids and not chat,
        alternatives=own.alternatives,
        top_k_off=engine.top_k_off if engine else 0,
        templated=chat,
    )


def setting_fields(form: Form) -> dict[str, str]:
    """The settings that this server takes, each with the field that carries it."""
    engine = ENGINES.get(form.dialect)
    fields = engine.fields if engine else _GENERIC_FIELDS
    lost = PENALTIES if form.refused & set(_window_fields(form)) else ()
    return {
        name: sent for name, sent in fields.items() if not (sent in form.refused or name in lost)
    }


def body_for(request: Request, form: Form, without: Collection[str] = ()) -> Body:
    """The request with every setting spelled out, so that no default of the server's applies."""
    dialect = DIALECTS[form.dialect]
    body = _prompt(request, form) | dict(dialect.extras) | dialect.cache(request.cache)
    for name, fields in features(request, form).items():
        if form.refused & fields.keys():
            raise NoSuchField(name)
        body |= fields
    body = _spelled_out(request, form) | body | _logprobs(request, form)
    body[_BUDGET_FIELDS.get(form.route, form.budget_field)] = request.max_new_tokens
    optional = {"model": form.model, "seed": request.seed}
    body |= {name: value for name, value in optional.items() if value is not None}
    kept = {name: value for name, value in body.items() if name not in {*form.refused, *without}}
    return dialect.arrange(kept, request, form)


def features(request: Request, form: Form) -> dict[str, Body]:
    """All that the request switches on, each with its fields. None of them may be dropped."""
    dialect, fields = DIALECTS[form.dialect], setting_fields(form)
    found: dict[str, Body] = {}
    for name, value in request.settings.active().items():
        if name in request.omit:
            continue
        if name not in fields:
            raise NoSuchField(name)
        by_text = {str(token): bias for token, bias in request.settings.logit_bias.items()}
        found[name] = {fields[name]: by_text if name == "logit_bias" else value}
    if grammar := request.settings.grammar:
        if dialect.grammar is None:
            raise NoSuchField("grammar")
        found["grammar"] = dialect.grammar(grammar)
    if request.n > 1:
        if not dialect.takes_n:
            raise NoSuchField("n")
        found["n"] = {"n": request.n}
    if request.stream or request.cancel:
        usage = {"stream_options": {"include_usage": True}}
        found["stream"] = {"stream": True} | (usage if form.route in (COMPLETIONS, CHAT) else {})
    if request.stop:
        found["stop"] = {"stop": list(request.stop)}
    return found


def _prompt(request: Request, form: Form) -> Body:
    if form.takes_ids and request.prompt_token_ids is not None:
        return {"prompt": request.prompt_token_ids}
    if request.prompt is None:
        raise UsageError("the server takes no token ids, and there is no tokenizer to make text")
    if form.route == CHAT:
        return {"messages": [{"role": "user", "content": request.prompt}]}
    return {"prompt": request.prompt}


def _spelled_out(request: Request, form: Form) -> Body:
    """The settings that a server may have defaults for, whether they are on or off."""
    settings = request.settings
    values = settings.to_dict() | {"top_k": settings.top_k or form.top_k_off}
    left_out = (*_SENT_ONLY_WHEN_ON, *request.omit)
    body = {
        sent: values[name] for name, sent in setting_fields(form).items() if name not in left_out
    }
    if "penalty_window" in request.omit:
        return body
    # No one number means "everything" to every release, so the window is simply long enough.
    prompt = max(len(request.prompt_token_ids or ()), len((request.prompt or "").encode()))
    whole = prompt + _TEMPLATE_TOKENS + request.max_new_tokens
    return body | dict.fromkeys(_window_fields(form), settings.penalty_window or whole)


def _window_fields(form: Form) -> tuple[str, ...]:
    return ENGINES[form.dialect].window_fields if form.dialect in ENGINES else ()


def alternatives_asked(request: Request, form: Form) -> int:
    """To vLLM's completions, 0 means the chosen token alone. To others it may mean no logprobs."""
    least = int((form.dialect, form.route) != (VLLM.name, COMPLETIONS))
    return min(max(request.top_logprobs or 0, least), form.alternatives or 0)


def _logprobs(request: Request, form: Form) -> Body:
    if form.alternatives is None or (request.top_logprobs is None and not request.prompt_logprobs):
        return {}
    count = alternatives_asked(request, form)
    if form.route == NATIVE:
        return {"n_probs": count}
    if form.route != COMPLETIONS or form.dialect == MLX_LM.name:
        return {"logprobs": True, "top_logprobs": count}
    if not request.prompt_logprobs:
        return {"logprobs": count}
    by_id = form.dialect == VLLM.name and "prompt_logprobs" not in form.refused
    return {"logprobs": count} | ({"prompt_logprobs": count} if by_id else {"echo": True})


def next_route(form: Form) -> Form | None:
    """The form to try when the server has no such route."""
    if form.route == NATIVE:
        return replace(form, route=COMPLETIONS)
    chat = replace(form, route=CHAT, takes_ids=False, templated=True)
    return chat if form.route == COMPLETIONS else None


def rewordings(form: Form, body: Body, reason: str) -> Iterator[Form]:
    """Forms that the server may take in place of `body`: first those that its reason points at."""
    named = {name for name in body if mentions(reason, name)}
    if "max_tokens" in named:
        yield replace(form, budget_field="max_completion_tokens")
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


def mentions(reason: str, field: str) -> bool:
    return bool(re.search(rf"(?<![a-z_\\]){field}(?![a-z_])", reason, re.I))
