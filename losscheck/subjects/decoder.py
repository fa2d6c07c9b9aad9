"""A decoder function as a source: what it is passed, and what it may return."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from losscheck.errors import SubjectError, UsageError
from losscheck.models.views import VIEWS
from losscheck.settings import SETTING_NAMES, Settings
from losscheck.subjects.function import Subject, bind, parameters_of, show_call
from losscheck.subjects.source import Capabilities, Request
from losscheck.transcript import Generation

TARGETS = tuple(f"target{view}" for view in VIEWS)
DRAFTS = tuple(f"draft{view}" for view in (*VIEWS, "_head"))
ARGUMENTS = (
    *TARGETS,
    *DRAFTS,
    "prompt",
    "prompts",
    "max_new_tokens",
    "num_draft_tokens",
    "seed",
    "device",
    *SETTING_NAMES,
)
STOPS = ("eos_token_ids", "stop_sequences")
INPUTS = ("prompt", "prompts", "requests")
_SUPPORTABLE = (*SETTING_NAMES, "seed")
_OR_MORE = ", or a losscheck.Generation(token_ids=..., logprobs=...)"

Call = Callable[[Mapping[str, Any], Request, Callable[[], str]], Any]
"""Runs the subject, given its arguments, the first of their requests, and the call in words."""


class Models(Protocol):
    """The target and the draft that a function is given: toys, or copies of real models."""

    @property
    def device(self) -> torch.device: ...

    @property
    def vocabulary(self) -> int | None:
        """None if the function brings its own model."""

    def view(self, role: str, suffix: str) -> Any: ...


def bind_decoder(function: Callable[..., Any], settings: Sequence[str] | None = None) -> Subject:
    """`settings` are those that it supports if it names `requests`: by default all, and `seed`.

    One that it also names is an argument of the call, and is the same in all of its requests.
    """
    parameters = parameters_of(function)
    asked = parameters.get("requests")
    if asked is None or not parameters.keys().isdisjoint(("prompt", "prompts")):
        if asked and asked.default is asked.empty:
            raise UsageError("name `requests` in place of `prompt` or `prompts`, not beside it")
        if settings is not None:
            raise UsageError(
                "settings is for a decoder that names `requests`; any other names its settings"
            )
        return bind(function, ARGUMENTS)
    subject = bind(function, (*ARGUMENTS, "requests"))
    if "requests" in subject.bound:
        raise UsageError("leave `requests` unbound")
    if unknown := [name for name in settings or () if name not in _SUPPORTABLE]:
        raise UsageError(f"unknown setting {unknown[0]!r}; known: {', '.join(_SUPPORTABLE)}")
    supported = frozenset(("max_new_tokens", *(_SUPPORTABLE if settings is None else settings)))
    return replace(subject, carried=supported.difference(subject.names, subject.bound))


def capabilities_of(subject: Subject) -> Capabilities:
    return Capabilities(
        settings=frozenset(SETTING_NAMES) & {*subject.takes, *subject.bound},
        seeds="seed" in subject.takes,
        batches=not subject.names.isdisjoint(("prompts", "requests")),
        mixed_batches="requests" in subject.names,
    )


@dataclass
class DecoderFunction:
    """It is synchronous and draws nothing itself, so that exact mode can follow the subject."""

    subject: Subject
    models: Models
    num_draft_tokens: int
    call: Call
    changed_input: str | None = None  # the first sign that the subject works in place

    @property
    def name(self) -> str:
        return self.subject.label

    @property
    def capabilities(self) -> Capabilities:
        return capabilities_of(self.subject)

    def generate(
        self, requests: Iterable[Request], *, concurrency: int | None = None
    ) -> Iterator[Generation]:
        """Neighbours share a call if they agree on its arguments. Its seed is the first's."""
        width = (concurrency or 1) if self.capabilities.batches else 1
        batch: list[Request] = []
        for request in requests:
            if batch and not self._may_share_a_call(batch[0], request):
                yield from self._run(batch)
                batch = []
            batch.append(request)
            if len(batch) >= width:
                yield from self._run(batch)
                batch = []
        yield from self._run(batch) if batch else ()

    def speculation_ran(self) -> bool | None:
        return None

    def close(self) -> None:
        return None

    def _may_share_a_call(self, first: Request, second: Request) -> bool:
        if "requests" not in self.subject.names:
            return (first.settings, first.max_new_tokens) == (
                second.settings,
                second.max_new_tokens,
            )
        ours, theirs = (
            vars(each.settings) | {"max_new_tokens": each.max_new_tokens}
            for each in (first, second)
        )
        return all(ours[name] == theirs[name] for name in self.subject.names & ours.keys())

    def _run(self, batch: Sequence[Request]) -> list[Generation]:
        plain = self._plain_arguments(batch)
        arguments = {name: _fresh(value) for name, value in plain.items()} | self._views()

        def described() -> str:
            return show_call(self.subject, arguments | plain)

        result = self.call(arguments, batch[0], described)
        if not self.changed_input:
            for name in (name for name in plain if arguments[name] != plain[name]):
                self.changed_input = f"{described()} changed its argument {name!r} in place."
        try:
            outputs = [self._output(row) for row in self._rows(result, len(batch))]
        except ValueError as problem:
            raise SubjectError(f"{described()} {problem}") from None
        return [
            self._generation(request, output, self._stated(request, len(batch)))
            for request, output in zip(batch, outputs, strict=True)
        ]

    def _plain_arguments(self, batch: Sequence[Request]) -> dict[str, Any]:
        prompts = [list(request.prompt_token_ids or ()) for request in batch]
        values = {
            "prompt": prompts[0],
            "prompts": prompts,
            "max_new_tokens": batch[0].max_new_tokens,
            "num_draft_tokens": self.num_draft_tokens,
            "seed": batch[0].seed,
            "device": self.models.device,
        } | batch[0].settings.to_dict()
        if "requests" in self.subject.names:
            seeded = "seed" in self.subject.carried
            values["requests"] = [each if seeded else replace(each, seed=None) for each in batch]
        return {name: value for name, value in values.items() if name in self.subject.names}

    def _views(self) -> dict[str, Any]:
        return {
            name: self.models.view(role, name.removeprefix(role))
            for role, names in (("target", TARGETS), ("draft", DRAFTS))
            for name in names
            if name in self.subject.names
        }

    def _rows(self, result: Any, count: int) -> Sequence[Any]:
        if self.subject.names.isdisjoint(("prompts", "requests")):
            return [result[0] if getattr(result, "ndim", 1) == 2 and len(result) == 1 else result]
        rows = _listed(result)
        if not isinstance(rows, list | tuple) or len(rows) != count:
            raise ValueError(f"returned {_short(rows)}; expected {count} lists of token ids")
        return rows

    def _output(self, row: Any) -> Generation | list[int]:
        if not isinstance(row, Generation):
            return _token_ids(row, self.models.vocabulary)
        _token_ids(row.token_ids, self.models.vocabulary)
        return row

    def _stated(self, request: Request, rows: int) -> dict[str, Any]:
        """Rows that share one stream are independent, so they state no seed."""
        stated = {"temperature": request.settings.temperature} | request.settings.active()
        stated["max_new_tokens"] = request.max_new_tokens
        own = "seed" in (self.subject.takes if rows == 1 else self.subject.carried)
        return stated | {"seed": request.seed} if own and request.seed is not None else stated

    def _generation(
        self, request: Request, output: Generation | list[int], stated: dict[str, Any]
    ) -> Generation:
        known: dict[str, Any] = {
            "prompt_token_ids": request.prompt_token_ids,
            "prompt": request.prompt,
            "settings": stated,
        }
        if isinstance(output, Generation):
            if request.top_logprobs is None or "requests" not in self.subject.names:
                output = _as_asked(output, request.top_logprobs)
            generation = output.model_copy(update=known)
        else:
            generation = Generation(token_ids=output, **known)
        return self._stopped_if_untold(generation, request)

    def _stopped_if_untold(self, generation: Generation, request: Request) -> Generation:
        """A decoder that is not told where to stop is stopped here, and not blamed."""
        told = self.subject.takes | self.subject.bound.keys()
        untold = {
            name: stops
            for name in STOPS
            if name not in told and (stops := getattr(request.settings, name))
        }
        limit = None if "max_new_tokens" in told else request.max_new_tokens
        if not untold and limit is None:
            return generation
        return generation.head(len(Settings(**untold).cut(generation.token_ids or [], limit)))


def _as_asked(result: Generation, alternatives: int | None) -> Generation:
    if alternatives is None:
        return Generation(
            token_ids=result.token_ids, drafted=result.drafted, accepted=result.accepted
        )
    lists = [dict(list((top or {}).items())[:alternatives]) for top in result.top_logprobs or ()]
    return result.model_copy(update={"top_logprobs": lists if alternatives and lists else None})


def _fresh(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, list | dict) else value


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value


def _token_ids(row: Any, vocabulary: int | None) -> list[int]:
    row = _listed(row)
    if not isinstance(row, Iterable) or isinstance(row, str | bytes | Mapping | set):
        raise ValueError(f"returned {_short(row)}; expected a list of token ids{_OR_MORE}")
    ids = []
    for item in row:
        try:
            if isinstance(item, bool):
                raise TypeError
            ids.append(operator.index(item))
        except TypeError:
            raise ValueError(
                f"returned {_short(row)}; expected a flat list of integer token ids{_OR_MORE}"
            ) from None
        if not 0 <= ids[-1] < (vocabulary or 2**63):
            size = f" of {vocabulary}" if vocabulary else ""
            raise ValueError(f"returned token id {ids[-1]}, outside the vocabulary{size}")
    return ids


def _short(value: Any) -> str:
    text = " ".join(repr(value).split())
    return f"the {type(value).__name__} {text if len(text) <= 80 else text[:77] + '...'}"
