"""What `diagnose` and `audit` need from anything that generates."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from losscheck.settings import Settings
from losscheck.transcript import Generation


@dataclass(frozen=True)
class Request:
    prompt_token_ids: list[int] | None  # None where no tokenizer is at hand
    settings: Settings
    max_new_tokens: int
    prompt: str | None = None
    seed: int | None = None
    top_logprobs: int | None = None  # None asks for no logprobs, 0 for the chosen token's only
    prompt_logprobs: bool = False
    stop: tuple[str, ...] = ()  # stop strings, which only a server takes


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def generate(self, requests: Iterable[Request]) -> Iterator[Generation]:
        """One generation for each request, in order."""

    def speculation_ran(self) -> bool | None:
        """Whether it has drafted any token so far; None if it cannot tell or does not claim to."""
