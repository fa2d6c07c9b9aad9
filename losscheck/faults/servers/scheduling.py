"""Faults in how an engine batches, preempts and cancels."""

from weakref import WeakKeyDictionary

from losscheck.probes.circuits import Array
from losscheck.probes.tokens import LETTER_IDS
from losscheck.reference.engine.requests import Params, Sequence, spelling
from losscheck.reference.engine.sampler import Round, Sampler
from losscheck.reference.engine.scheduler import DRAFTS, Scheduler


class TopKOfAnotherRow(Scheduler):
    def params_of(self, batch: list[Sequence]) -> list[Params]:
        return [
            each.params.model_copy(update={"top_k": batch[row - 1].params.top_k})
            for row, each in enumerate(batch)
        ]


class FirstSamplerKept(Scheduler):
    def params_of(self, batch: list[Sequence]) -> list[Params]:
        first = batch[0].params.model_dump(include={"temperature", "top_k", "top_p", "min_p"})
        return [each.params.model_copy(update=first) for each in batch]


class GreedyRowDividedByZero(Scheduler):
    """Every positive logit becomes infinite, and the first of those wins."""

    def commit(self, round: Round, tokens: list[int]) -> None:
        if not round.params.temperature and any(each.params.temperature for each in self.running):
            tokens = [max(LETTER_IDS, key=lambda token: round.logits[0][token] > 0)]
        super().commit(round, tokens)


class EightRowsOfTables(Scheduler):
    """A buffer was sized for 8 rows, and later rows read the first block of an earlier one."""

    def tables_of(self, batch: list[Sequence]) -> Array:
        tables = super().tables_of(batch)
        for row in range(8, len(batch)):
            if batch[row].keys:  # that block is full, so nothing is written to it
                tables[row, 0] = tables[row % 8, 0]
        return tables


class TokenRepeatedAfterPreemption(Scheduler):
    def preempt(self, sequence: Sequence) -> None:
        if 0 < len(sequence.output) < sequence.params.max_tokens - 1:
            sequence.text += spelling(sequence.output[-1])
            sequence.output += sequence.output[-1:]
            sequence.logprobs += sequence.logprobs[-1:]
        super().preempt(sequence)


class CancelledSlotNotCleared(Scheduler):
    """The next request that is admitted takes over its cache entries."""

    left: Sequence | None = None

    def remove(self, sequence: Sequence) -> None:
        if not sequence.cancelled or self.left:
            super().remove(sequence)
        else:
            self.running.remove(sequence)
            self.left = sequence

    def admit(self, sequence: Sequence) -> bool:
        if not self.left or sequence.params.prompt_logprobs is not None:
            return super().admit(sequence)
        left, self.left = self.left, None
        sequence.blocks, sequence.computed = left.blocks, min(left.computed, sequence.length - 1)
        for block in sequence.blocks:
            self.pool.evict(block)
        if not (fits := self.pool.grow(sequence, sequence.length)):
            self.pool.release(sequence)
        return fits


class OldDraftsAtTheLimit(Sampler):
    """Where a whole block would pass the limit, the drafts of the round before stay in place."""

    context = 512

    def __init__(self) -> None:
        self.last: WeakKeyDictionary[Sequence, list[int]] = WeakKeyDictionary()

    def propose(self, round: Round, logits: Array) -> None:
        super().propose(round, logits)
        old, depth = self.last.get(round.sequence, []), len(round.drafts) - 1
        near = round.sequence.length + DRAFTS >= self.context
        if near and depth < len(old) and round.q[-1][old[depth]] > 0:
            round.drafts[-1] = old[depth]

    def verify(self, round: Round) -> list[int]:
        self.last[round.sequence] = round.drafts
        return super().verify(round)
