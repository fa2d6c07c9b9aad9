"""A correct engine that takes `requests`, and engines with one wrong step between their rows."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Generator, Tensor

from losscheck.settings import Settings, probabilities
from losscheck.subjects.source import Request
from losscheck.transcript import Generation

Logits = Callable[[list[int]], Tensor]
_SLOTS = 6


@dataclass(eq=False)
class Row:
    request: Request
    generator: Generator | None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def prompt(self) -> list[int]:
        return self.request.prompt_token_ids or []

    @property
    def finished(self) -> bool:
        full = len(self.tokens) >= self.request.max_new_tokens
        return full or self.request.settings.ends(self.tokens)


class Engine:
    """Continuous batching over a few slots. Each step is a method that a fault can replace."""

    def __init__(self, target: Logits, draft: Logits, drafts: int) -> None:
        self.target, self.draft, self.drafts = target, draft, drafts
        self.running: list[Row] = []

    @classmethod
    def subject(cls) -> Callable[..., list[Generation]]:
        def decode(
            target_fn: Logits, draft_fn: Logits, requests: Sequence[Request], num_draft_tokens: int
        ) -> list[Generation]:
            return cls(target_fn, draft_fn, num_draft_tokens).run(requests)

        decode.__module__ = cls.__module__
        return decode

    def run(self, requests: Sequence[Request]) -> list[Generation]:
        rows = [Row(each, self.generator_for(each)) for each in requests]
        waiting = deque(sorted(rows, key=lambda row: row.request.arrival))
        for step in itertools.count():
            while waiting and waiting[0].request.arrival <= step and len(self.running) < _SLOTS:
                self.admit(waiting.popleft())
            if not (waiting or self.running):
                break
            for row in self.running:
                self.advance(row)
            self.release([row for row in self.running if row.finished])
        return [Generation(token_ids=row.tokens, logprobs=list(row.logprobs)) for row in rows]

    def generator_for(self, request: Request) -> Generator | None:
        return None if request.seed is None else Generator().manual_seed(request.seed)

    def admit(self, row: Row) -> None:
        self.running.append(row)

    def release(self, finished: Sequence[Row]) -> None:
        self.running = [row for row in self.running if row not in finished]

    def settings_of(self, row: Row) -> Settings:
        return row.request.settings

    def history(self, row: Row) -> list[int]:
        """The output that the penalties count."""
        return row.tokens

    def distribution(self, row: Row, logits: Tensor, drafts: list[int]) -> Tensor:
        context = (row.prompt, self.history(row) + drafts)
        return probabilities(logits, self.settings_of(row), [context])

    def draw(self, row: Row, weights: Tensor) -> int:
        return int(torch.multinomial(weights, 1, generator=row.generator))

    def logprob(self, target: Tensor, accepted: Tensor | None, token: int) -> float:
        """`accepted` holds the draft's logits, if the token was a draft."""
        return float(target.log_softmax(-1)[token])

    def advance(self, row: Row) -> None:
        ids, drafts = row.prompt + row.tokens, list[int]()
        raw, q = [], []
        for _ in range(min(self.drafts, row.request.max_new_tokens - len(row.tokens) - 1)):
            raw.append(self.draft(ids + drafts)[-1])
            q.append(self.distribution(row, raw[-1], drafts))
            drafts.append(self.draw(row, q[-1]))
        for index, logits in enumerate(self.target(ids + drafts)[len(ids) - 1 :]):
            p, accepted = self.distribution(row, logits, []), False
            if index < len(drafts):
                token = drafts[index]
                accepted = bool(
                    torch.rand((), generator=row.generator) * q[index][token] < p[token]
                )
                if not accepted and (residual := (p - q[index]).clamp(min=0)).any():
                    p = residual
            token = drafts[index] if accepted else self.draw(row, p)
            row.tokens.append(token)
            row.logprobs.append(self.logprob(logits, raw[index] if accepted else None, token))
            if row.finished or not accepted:
                return


class _FirstRowsTemperature(Engine):
    def settings_of(self, row: Row) -> Settings:
        temperature = self.running[0].request.settings.temperature
        return replace(row.request.settings, temperature=temperature)


class _TopKNotMoved(Engine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.top_ks: dict[int, int] = {}  # by slot; rows move down when one leaves, and these stay

    def admit(self, row: Row) -> None:
        self.top_ks[len(self.running)] = row.request.settings.top_k
        super().admit(row)

    def settings_of(self, row: Row) -> Settings:
        return replace(row.request.settings, top_k=self.top_ks[self.running.index(row)])


class _FirstSamplerKept(Engine):
    def admit(self, row: Row) -> None:
        if not self.running:
            self.top_p = row.request.settings.top_p
        super().admit(row)

    def settings_of(self, row: Row) -> Settings:
        return replace(row.request.settings, top_p=self.top_p)


class _DividedByZero(Engine):
    def distribution(self, row: Row, logits: Tensor, drafts: list[int]) -> Tensor:
        greedy = [each.request.settings.greedy for each in self.running]
        if row.request.settings.greedy and not all(greedy):
            return torch.eye(len(logits))[(logits / 0).argmax()]
        return super().distribution(row, logits, drafts)


class _NoiseUnwritten(Engine):
    def draw(self, row: Row, weights: Tensor) -> int:
        if row.generator is None and any(each.generator for each in self.running):
            return int(weights.argmax())  # divided by a buffer of ones
        return super().draw(row, weights)


class _GeneratorsNotMoved(Engine):
    def release(self, finished: Sequence[Row]) -> None:
        generators = [row.generator for row in self.running]
        super().release(finished)
        for row, generator in zip(self.running, generators, strict=False):
            row.generator = generator


class _GlobalSeed(Engine):
    def generator_for(self, request: Request) -> None:
        if request.seed is not None:
            torch.manual_seed(request.seed)


class _SlotNotCleared(Engine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.freed: list[Row] = []
        self.stale: dict[Row, list[int]] = {}

    def admit(self, row: Row) -> None:
        self.stale[row] = self.freed.pop().tokens if self.freed else []
        super().admit(row)

    def release(self, finished: Sequence[Row]) -> None:
        self.freed += finished
        super().release(finished)

    def history(self, row: Row) -> list[int]:
        return self.stale[row] + row.tokens


class _DraftsLogprob(Engine):
    def logprob(self, target: Tensor, accepted: Tensor | None, token: int) -> float:
        return super().logprob(target if accepted is None else accepted, None, token)


class _AcceptedLogprobZero(Engine):
    def logprob(self, target: Tensor, accepted: Tensor | None, token: int) -> float:
        return super().logprob(target, None, token) if accepted is None else 0.0


correct = Engine.subject()
first_rows_temperature = _FirstRowsTemperature.subject()
top_k_of_another_row = _TopKNotMoved.subject()
first_sampler_kept = _FirstSamplerKept.subject()
greedy_row_divided_by_zero = _DividedByZero.subject()
unseeded_noise_unwritten = _NoiseUnwritten.subject()
generators_not_moved = _GeneratorsNotMoved.subject()
one_global_seed = _GlobalSeed.subject()
slot_not_cleared = _SlotNotCleared.subject()
drafts_logprob = _DraftsLogprob.subject()
accepted_logprob_zero = _AcceptedLogprobZero.subject()
