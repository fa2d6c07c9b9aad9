"""The one interface to a subject: requests in, generations out."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from losscheck.settings import SETTING_NAMES, Settings
from losscheck.transcript import Generation

SEEDS = 2**31 - 1  # llama.cpp takes a seed below 2**32 - 1, and some servers a signed 32-bit one
ALTERNATIVES = 5  # the top logprobs that a request asks for: the most that every server gives


@dataclass(frozen=True)
class Request:
    """One prompt, with its own settings, budget and seed."""

    prompt_token_ids: list[int] | None  # None where no tokenizer is at hand
    settings: Settings
    max_new_tokens: int
    prompt: str | None = None
    seed: int | None = None
    top_logprobs: int | None = None  # None asks for no logprobs, 0 for the chosen token's only
    prompt_logprobs: bool = False
    stop: tuple[str, ...] = ()  # stop strings, which only a server takes
    arrival: int = 0  # for a function: the engine's step at which to add it, if it has steps

    # Only a server reads the rest.
    omit: tuple[str, ...] = ()  # settings left out of the body; `settings` holds what is expected
    stream: bool = False
    n: int = 1  # how many generations it gives, in a row
    cache: bool = False  # whether the prefix cache may serve it
    delay: float = 0.0  # seconds to wait before sending
    cancel: bool = False  # stream it, and drop the connection after the first tokens

    def described(self) -> dict[str, Any]:
        """As JSON. An unused field is left out, unless it is in the keys of released recordings."""
        values = asdict(self)
        for name in ("omit", "stream", "n", "cache", "delay", "cancel", "arrival"):
            if values[name] == getattr(Request, name):
                del values[name]
        for name in ("penalty_window", "grammar"):
            if not values["settings"][name]:
                del values["settings"][name]
        return values


@dataclass(frozen=True)
class Counts:
    """A server's totals, over all its clients. None: it does not show that one."""

    drafted: int | None = None
    accepted: int | None = None
    cached: int | None = None  # prompt tokens that the prefix cache served
    preempted: int | None = None

    def since(self, earlier: "Counts") -> "Counts":
        """What was added. A counter may appear only once it is above 0."""
        pairs = zip(asdict(self).values(), asdict(earlier).values(), strict=True)
        return Counts(*(None if now is None else max(now - (then or 0), 0) for now, then in pairs))


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a source declares of itself. Commands ask this, and never for the source's class."""

    settings: frozenset[str] = frozenset(SETTING_NAMES)  # those that it takes or has fixed
    seeds: bool = True
    batches: bool = False  # whether several requests can run at once
    mixed_batches: bool = False  # also with different settings and budgets
    context_length: int | None = None  # where it states one
    slots: int | None = None  # how many requests it runs at once, where it states that
    saved: bool = False  # it generates nothing: it holds earlier answers, to be read
    served: bool = False  # a server, with its own defaults, stop tokens and tokenizer
    local: bool = False  # it runs on our copies of a real model, in any precision


class Source(Protocol):
    """A function, a model, an engine, a server or a file, with its models already bound."""

    @property
    def name(self) -> str: ...

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities()

    def generate(
        self, requests: Iterable[Request], *, concurrency: int | None = None
    ) -> Iterator[Generation]:
        """One generation for each request, in order. At most `concurrency` run at once."""

    def speculation_ran(self) -> bool | None:
        """Whether it has drafted any token so far; None if it cannot tell or does not claim to."""

    def close(self) -> None:
        return None


@dataclass(frozen=True)
class _WithDefaults:
    source: Any
    name: str
    capabilities: Capabilities

    def generate(
        self, requests: Iterable[Request], *, concurrency: int | None = None
    ) -> Iterator[Generation]:
        return iter(self.source.generate(requests))

    def speculation_ran(self) -> bool | None:
        return self.source.speculation_ran()

    def close(self) -> None:
        return None


def with_defaults(source: Any) -> Source:
    """A source that has only `name`, `generate(requests)` and `speculation_ran`, made whole."""
    if hasattr(source, "capabilities"):
        return source
    return _WithDefaults(source, source.name, Capabilities())
