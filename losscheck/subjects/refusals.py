"""Reading a server's refusals: which field it turned down, and how to reword the request."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from losscheck.errors import SubjectError
from losscheck.subjects.dialects import Body, Form, features, mentions, next_route, rewordings
from losscheck.subjects.http import Client, Failed, Refused, TimedOut
from losscheck.subjects.source import Request

BAD_REQUEST = (400, 413, 422)
CONTEXT_LENGTH = "context length"

_NO_SUCH_ROUTE = (404, 405, 501)
_MOST_REWORDINGS = 40
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _-]model[ _-]len|(prompt|input) is too long", re.I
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
        if any(mentions(reason, each) for each in (name, *fields, *_OTHER_NAMES.get(name, ()))):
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
        yield from rewordings(form, body, error.reason)
    elif error.status in _NO_SUCH_ROUTE and (other := next_route(form)):
        yield other
