"""vLLM's pages and replies, apart from HTTP."""

import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

from losscheck.engines import VLLM
from losscheck.reference.engine.requests import Listed, Params, Sequence, Update
from losscheck.reference.engine.scheduler import Scheduler

Json = dict[str, Any]

_GATHER_SECONDS = 0.004  # an idle engine waits so long for more requests, to batch them


class Api:
    """Request threads call it, and one thread runs `work`."""

    def __init__(self, scheduler: Scheduler, name: str) -> None:
        self.scheduler, self.name = scheduler, name
        self._arrived, self._closed = threading.Event(), False

    def work(self) -> None:
        while not self._closed:
            if not (self.scheduler.waiting or self.scheduler.running):
                self._arrived.wait()
                while self._arrived.wait(_GATHER_SECONDS):
                    self._arrived.clear()
            self.scheduler.step()

    def close(self) -> None:
        self._closed = True
        self._arrived.set()

    def page(self, path: str) -> Json | str | None:
        card = {"id": self.name, "owned_by": "vllm", "max_model_len": self.scheduler.model.context}
        kinds = ["cached", "preempted", *("drafted", "accepted") * self.scheduler.speculates]
        counts = (f"{getattr(VLLM.counters, k)[0]} {self.scheduler.counts[k]}\n" for k in kinds)
        pages: dict[str, Json | str] = {
            "/health": "",
            "/version": {"version": "reference"},
            "/v1/models": {"object": "list", "data": [card]},
            "/metrics": "".join(counts),
        }
        return pages.get(path)

    def parse(self, body: Json) -> Params:
        """Raises ValueError for a request that is refused."""
        params, context = Params.model_validate(body), self.scheduler.model.context
        if len(params.prompt_ids) + params.max_tokens > context:
            raise ValueError(f"this model's maximum context length is {context} tokens")
        return params

    def submit(self, params: Params) -> list[Sequence]:
        updates, sampler = SimpleQueue[Update](), self.scheduler.sampler
        sequences = [
            Sequence(params, index, sampler.stream(params, index), updates, params.prompt_ids)
            for index in range(params.n)
        ]
        self.scheduler.waiting.extend(sequences)
        self._arrived.set()
        return sequences

    def whole(self, sequences: list[Sequence]) -> Json:
        last = sorted((each.updates.get() for each in sequences), key=lambda u: u.sequence.index)
        return self.reply([self.choice(update, 0, 0) for update in last], sequences)

    def chunks(self, sequences: list[Sequence]) -> Iterator[Json]:
        sent, unfinished = dict.fromkeys(sequences, (0, 0)), len(sequences)
        while unfinished:
            update = sequences[0].updates.get()
            choice = self.choice(update, *sent[update.sequence])
            sent[update.sequence] = update.tokens, len(self.shown(update))
            unfinished -= update.finish_reason is not None
            yield {"model": self.name, "choices": [choice]}
        yield self.reply([], sequences)

    def shown(self, update: Update) -> str:
        """Text that may turn out to begin a stop string is held back."""
        longest = max(map(len, update.sequence.params.stop), default=1)
        return update.text if update.finish_reason or longest == 1 else update.text[: 1 - longest]

    def choice(self, update: Update, tokens_sent: int, text_sent: int) -> Json:
        sequence, params = update.sequence, update.sequence.params
        tokens = sequence.output[tokens_sent : update.tokens]
        choice: Json = {
            "index": sequence.index,
            "text": self.shown(update)[text_sent:],
            "token_ids": tokens,
            "finish_reason": update.finish_reason,
            "stop_reason": sequence.stop_reason if update.finish_reason else None,
        }
        if params.logprobs is not None:
            choice["logprobs"] = _logprobs(tokens, sequence.logprobs[tokens_sent : update.tokens])
        if params.prompt_logprobs is not None and not tokens_sent:
            choice["prompt_logprobs"] = [None, *map(_ranked, sequence.prompt_logprobs)]
        return choice

    def reply(self, choices: list[Json], sequences: list[Sequence]) -> Json:
        usage = {
            "prompt_tokens": len(sequences[0].prompt),
            "completion_tokens": sum(len(each.output) for each in sequences),
            "prompt_tokens_details": {"cached_tokens": sequences[0].cached},
        }
        return {"model": self.name, "choices": choices, "usage": usage, "kv_transfer_params": None}


def _logprobs(tokens: list[int], lists: list[Listed]) -> Json:
    return {
        "tokens": [f"token_id:{token}" for token in tokens],
        "token_logprobs": [listed[token][0] for token, listed in zip(tokens, lists, strict=True)],
        "top_logprobs": [{f"token_id:{t}": v for t, (v, _) in each.items()} for each in lists],
    }


def _ranked(listed: Listed) -> Json:
    return {str(token): {"logprob": value, "rank": rank} for token, (value, rank) in listed.items()}
