"""The engine's step: admit, prefill a chunk, preempt if the cache is full, draft and verify."""

from collections import Counter, deque

import numpy as np

from losscheck.probes.circuits import Array
from losscheck.reference.engine.blocks import BlockPool
from losscheck.reference.engine.model import Model
from losscheck.reference.engine.requests import Listed, Params, Sequence, Update, spelling
from losscheck.reference.engine.sampler import Round, Sampler

CHUNK = 2048  # prompt tokens that a sequence reads in one step
DRAFTS = 3


class Scheduler:
    def __init__(self, model: Model, pool: BlockPool, sampler: Sampler) -> None:
        self.model, self.pool, self.sampler = model, pool, sampler
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.speculates = "draft_head" in model.weights
        self.counts: Counter[str] = Counter()

    def step(self) -> None:
        for sequence in [each for each in self.running if each.cancelled]:
            self.remove(sequence)
        for sequence in self.running:
            self.prefill(sequence)
        while self.waiting and self.admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())
            self.prefill(self.running[-1])
        if batch := self.make_room():
            self.decode(batch)

    def admit(self, sequence: Sequence) -> bool:
        if self.may_reuse(sequence):
            self.pool.reuse(sequence)
        if not self.pool.grow(sequence, sequence.length + self.drafts_for(sequence)):
            self.pool.release(sequence)
            return False
        if not sequence.output:
            sequence.cached = sequence.computed
            self.counts["cached"] += sequence.cached
        return True

    def may_reuse(self, sequence: Sequence) -> bool:
        """The cache holds no logprobs, so a prompt that needs them is read in full."""
        return sequence.params.prompt_logprobs is None

    def prefill(self, sequence: Sequence) -> None:
        """Read one chunk. The last token is left for `decode`."""
        start, stop = sequence.computed, min(sequence.computed + CHUNK, sequence.length - 1)
        if start == stop:
            return
        tokens, count = sequence.tokens, sequence.params.prompt_logprobs
        read = count is not None and not sequence.output
        tables = np.broadcast_to(sequence.blocks, (stop - start, len(sequence.blocks)))
        states = self.model.forward(
            np.array(tokens[start:stop]), np.arange(start, stop), tables, read
        )
        sequence.prompt_logprobs[start : start + len(states)] = [
            self.sampler.listed(logits, tokens[position], count or 0)
            for position, logits in enumerate(self.model.linear("lm_head", states), start + 1)
        ]
        sequence.computed = stop
        self.pool.publish(sequence)

    def make_room(self) -> list[Sequence]:
        """Those that decode in this step. The newest are preempted until the others fit."""
        for sequence in self.running:
            needed = sequence.length + self.drafts_for(sequence)
            while sequence.blocks and not self.pool.grow(sequence, needed):
                self.preempt(self.running[-1])
        return [each for each in self.running if each.computed == each.length - 1]

    def preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.counts["preempted"] += 1

    def remove(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence)

    def drafts_for(self, sequence: Sequence) -> int:
        left = sequence.params.max_tokens - len(sequence.output)
        return min(DRAFTS, left - 1) if self.speculates else 0

    def params_of(self, batch: list[Sequence]) -> list[Params]:
        return [sequence.params for sequence in batch]

    def tables_of(self, batch: list[Sequence]) -> Array:
        width = max(len(each.blocks) for each in batch)
        return np.array([each.blocks + [0] * (width - len(each.blocks)) for each in batch])

    def decode(self, batch: list[Sequence]) -> None:
        pairs = zip(batch, self.params_of(batch), strict=True)
        rounds = [Round(sequence, params, self.drafts_for(sequence)) for sequence, params in pairs]
        tables, positions = self.tables_of(batch), np.array([each.computed for each in batch])
        for depth in range(max(round.size for round in rounds) + 1):
            rows = [row for row, round in enumerate(rounds) if round.size >= depth]
            active = [rounds[row] for row in rows]
            last = [(r.drafts or r.sequence.output or r.sequence.prompt)[-1] for r in active]
            states = self.model.forward(np.array(last), positions[rows] + depth, tables[rows])
            for round, logits in zip(active, self.model.linear("lm_head", states), strict=True):
                round.logits.append(logits)
            guesses = self.model.linear("draft_head", states) if self.speculates else ()
            for round, logits in zip(active, guesses, strict=False):
                if depth < round.size:
                    self.sampler.propose(round, logits)
        for round in rounds:
            self.commit(round, self.sampler.verify(round))

    def commit(self, round: Round, tokens: list[int]) -> None:
        """The entries of rejected drafts lie beyond `computed`, and are written over."""
        sequence = round.sequence
        self.counts["drafted"] += len(round.drafts)
        self.counts["accepted"] += len(tokens) - 1
        self.extend(round, tokens)
        sequence.computed = sequence.length - 1
        self.pool.publish(sequence)
        if sequence.finish_reason:
            self.remove(sequence)
        if sequence.finish_reason or sequence.params.stream:
            update = Update(sequence, len(sequence.output), sequence.text, sequence.finish_reason)
            sequence.updates.put(update)

    def extend(self, round: Round, tokens: list[int]) -> None:
        sequence = round.sequence
        for depth, token in enumerate(tokens):
            sequence.output.append(token)
            if sequence.params.logprobs is not None:
                sequence.logprobs.append(self.logprobs(round, depth, token))
            sequence.text += spelling(token)
            self.test_end(sequence)
            if sequence.finish_reason:
                break

    def logprobs(self, round: Round, depth: int, token: int) -> Listed:
        return self.sampler.listed(round.logits[depth], token, round.sequence.params.logprobs or 0)

    def test_end(self, sequence: Sequence) -> None:
        params, last = sequence.params, sequence.output[-1]
        stops = [stop for stop in params.stop if sequence.text.endswith(stop)]
        if last in params.end_ids:
            sequence.finish_reason = "stop"
            sequence.stop_reason = last if last in params.stop_token_ids else None
        elif stops and len(sequence.output) > params.min_tokens:
            sequence.finish_reason, sequence.stop_reason = "stop", stops[0]
            sequence.text = sequence.text.removesuffix(stops[0])
        elif len(sequence.output) >= params.max_tokens:
            sequence.finish_reason = "length"
