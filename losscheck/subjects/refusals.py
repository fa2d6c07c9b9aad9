"""Reading a server's refusals: which field it turned down, and how to reword the request."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from losscheck.errors import SubjectError
from losscheck.subjects.dialects import CHAT, COMPLETIONS, NATIVE, Body, Form, features
from losscheck.subjects.http import Client, Failed, Refused, TimedOut
from losscheck.subjects.source import Request

BAD_REQUEST = (400, 413, 422)
CONTEXT_LENGTH = "context length"

_NO_SUCH_ROUTE = (404, 405, 501)
_MOST_REWORDINGS = 40
_BUDGETS = {"max_tokens", "max_completion_tokens", "n_predict"}
_CORE = {"model", "prompt", "messages", "temperature", "logprobs", *_BUDGETS}
_STANDARD = _CORE | {"top_logprobs", "top_p", "presence_penalty", "frequency_penalty", "seed"}
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|(prompt|input) is too long", re.I
)
_OTHER_NAMES = {"n": ("n_cmpl",), "grammar": ("structured outputs?",), "stream": ("streaming",)}


def refused_field(request: Request, form: Form, reason: str) -> str | None:
    """What `reason` turns down, of all that `request` asks. None: it names none of that."""
    if _TOO_LONG.search(reason):
        return CONTEXT_LENGTH
    asked: dict[str, Iterable[str]] = {**features(request, form)}
    if request.top_logprobs is not None or request.prompt_logprobs:
        asked["logprobs"] = ("top_logprobs", "prompt_logprobs", "n_probs", "echo")
    if request.seed is not None:
        asked["seed"] = ()
    for name, fields in asked.items():
        if any(_names(reason, each) for each in (name, *fields, *_OTHER_NAMES.get(name, ()))):
            return name
    return None


def accepted_form(
    client: Client, first: Form, word: Callable[[Form], Body], *, has_text: bool
) -> tuple[Form, Any]:
    """The first form in which the server takes the request that `word` makes, and its reply."""
    form: Form | None = first
    tried: set[Form] = set()
    errors: list[SubjectError] = []
    while form and len(tried) < _MOST_REWORDINGS:
        tried.add(form)
        body = word(form)
        try:
            return form, client.post(form.route, body).body
        except (Refused, Failed) as error:
            errors.append(error)
            usable = (each for each in _fallbacks(form, body, error) if each.takes_ids or has_text)
            form = next((each for each in usable if each not in tried), None)
    told = (error for error in errors if getattr(error, "status", None) not in _NO_SUCH_ROUTE)
    raise next(told, errors[-1])


def _fallbacks(form: Form, body: Body, error: Refused | Failed) -> Iterator[Form]:
    if isinstance(error, Failed):
        if not isinstance(error, TimedOut):  # it may have tripped over the ids
            yield replace(form, takes_ids=False)
    elif error.status in BAD_REQUEST:
        yield from _rewordings(form, body, error.reason)
    elif error.status in _NO_SUCH_ROUTE and form.route == NATIVE:
        yield replace(form, route=COMPLETIONS)
    elif error.status in _NO_SUCH_ROUTE and form.route == COMPLETIONS:
        yield replace(form, route=CHAT, takes_ids=False, templated=True)


def _rewordings(form: Form, body: Body, reason: str) -> Iterator[Form]:
    """Forms that the server may take in place of `body`: first those that its reason points at."""
    named = {name for name in body if _names(reason, name)}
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


def _names(reason: str, field: str) -> bool:
    return bool(re.search(rf"(?<![a-z_\\]){field}(?![a-z_])", reason, re.I))
