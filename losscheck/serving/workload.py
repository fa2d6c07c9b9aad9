"""What a scenario is written with: prompts, requests, and sending them within a budget."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from losscheck.models.loading import encode_prompt
from losscheck.report import Finding
from losscheck.serving.subject import ServerUnderTest
from losscheck.settings import Settings
from losscheck.subjects.source import ALTERNATIVES, SEEDS, Request
from losscheck.subjects.waves import Wave
from losscheck.transcript import Generation

AT_ONCE = 32
LEAST_CONTEXT = 64  # below it, the scenarios' shortest requests do not fit
CHECKS = ("distribution", "support", "greedy", "length", "stopping", "logprobs", "ranks")
_PIECE = 12  # the most tokens that a prompt takes from one place in the material
_SHORTEST_OUTPUT = 4  # llama.cpp drafts only for 3 tokens or more, and never for the first


@dataclass(frozen=True)
class Budget:
    tokens: int
    prompt_tokens: int

    @classmethod
    def of(cls, requests: Iterable[Request]) -> "Budget":
        costs = [(r.n * r.max_new_tokens, len(r.prompt_token_ids or ())) for r in requests]
        return cls(sum(new for new, _ in costs), sum(read for _, read in costs))

    @classmethod
    def short(cls, tokens: int) -> "Budget":
        """For prompts that are no longer than their outputs."""
        return cls(tokens, 2 * tokens)

    def __add__(self, other: "Budget") -> "Budget":
        return Budget(self.tokens + other.tokens, self.prompt_tokens + other.prompt_tokens)

    def __sub__(self, other: "Budget") -> "Budget":
        return self + other * -1

    def __mul__(self, factor: float) -> "Budget":
        return Budget(int(self.tokens * factor), int(self.prompt_tokens * factor))

    def covers(self, other: "Budget") -> bool:
        return other.tokens <= self.tokens and other.prompt_tokens <= self.prompt_tokens


@dataclass(frozen=True)
class Exchange:
    request: Request
    generation: Generation


class Workload:
    """One round of one scenario. It keeps what was sent and what came back, for the judges."""

    def __init__(
        self, subject: ServerUnderTest, budget: Budget, purpose: str, alpha: float = 0.0
    ) -> None:
        self.subject, self.left = subject, budget
        self.alpha = alpha  # for a finding that the scenario makes itself
        self.rng = random.Random(f"{subject.seed} {purpose}")
        self.waves: list[Wave] = []
        self.exchanges: list[Exchange] = []
        self.untested: list[str] = []
        self._listed = cycle(subject.listed)

    def ask_for_logprobs(self) -> None:
        """On two requests in three. A wrong distant token moves them long before it flips one."""
        self._listed = cycle((ALTERNATIVES, ALTERNATIVES, self.subject.listed[0]))

    def tokens(self, count: int) -> list[int]:
        """Random pieces of the material, `count` tokens in all."""
        material, drawn = self.subject.material, list[int]()
        while len(drawn) < count:
            place = self.rng.randrange(len(material))
            drawn += material[place : place + self.rng.randint(1, _PIECE)]
        return drawn[:count]

    def prompt(self, length: int) -> list[int]:
        return [*self.subject.start, *self.tokens(length)][: max(length, 1)]

    def length(self, requests: int, most: int) -> int:
        """The length of output at which the budget holds so many requests."""
        longest = min(most, self.subject.context // 2)
        return max(_SHORTEST_OUTPUT, min(longest, self.left.tokens // requests))

    def request(
        self, prompt: int | Sequence[int], tokens: int, *, seeded: bool = False, **settings: Any
    ) -> Request:
        """A request, from a prompt or its length. Settings that the server lacks are left off."""
        subject, text = self.subject, None
        room = subject.context - tokens
        ids = self.prompt(min(prompt, room)) if isinstance(prompt, int) else list(prompt[:room])
        if subject.as_text:
            text = subject.model.tokenizer.decode(ids, skip_special_tokens=True)
            ids = encode_prompt(subject.model.tokenizer, text, subject.chat)
        return Request(
            ids,
            Settings(**{name: settings[name] for name in settings.keys() & subject.settings}),
            tokens,
            prompt=text,
            seed=self.rng.randrange(SEEDS) if seeded else None,
            top_logprobs=next(self._listed),
        )

    def send(
        self, requests: Iterable[Request], at_once: int = AT_ONCE, share: float = 1.0
    ) -> list[Exchange]:
        """Send the first of `requests`, which may be endless: all that `share` of the budget buys.

        Gives back those that were answered.
        """
        left, chosen = self.left * share, []
        for request in requests:
            if not left.covers(cost := Budget.of([request])):
                break
            left -= cost
            chosen.append(request)
        return self.send_wave(Wave(chosen, at_once))

    def send_wave(self, wave: Wave) -> list[Exchange]:
        if not wave.requests:
            return []
        at_once = min(wave.concurrency or AT_ONCE, self.subject.room_for(wave.requests))
        self.left -= Budget.of(wave.requests)
        self.waves.append(Wave(wave.requests, at_once))
        first = len(self.exchanges)
        asked = (request for request in wave.requests for _ in range(request.n))
        generations = self.subject.source.generate(wave.requests, concurrency=at_once)
        for request, generation in zip(asked, generations, strict=True):
            self.exchanges.append(Exchange(request, generation))
        return [each for each in self.exchanges[first:] if not each.generation.failure]


@dataclass(frozen=True)
class ServerScenario:
    """Traffic of one kind. Every reply is judged against the model; `send` may find more."""

    name: str
    send: Callable[[Workload], Iterable[Finding] | None]
    budget: Budget
    checks: tuple[str, ...] = CHECKS  # an error is reported under the first
    needs: tuple[str, ...] = ()  # the settings without which it is untested
    provokes: str | None = None  # what a server should be seen to do: a field of `Counts`

    def scaled(self, tokens: float, prompt_tokens: float | None = None) -> "ServerScenario":
        """With its budget times these factors."""
        prompts = self.budget * (prompt_tokens or tokens)
        return replace(self, budget=Budget((self.budget * tokens).tokens, prompts.prompt_tokens))
