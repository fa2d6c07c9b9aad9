"""Faults in where an engine ends an output, and in what it reports of one."""

from losscheck.probes.circuits import Array
from losscheck.probes.tokens import EOS_ID
from losscheck.reference.engine.api import Api, Json
from losscheck.reference.engine.requests import Listed, Sequence, Update
from losscheck.reference.engine.sampler import Round, Sampler
from losscheck.reference.engine.scheduler import DRAFTS, Scheduler


class BlockChargedFirst(Scheduler):
    """A block that would reach the budget ends the output, and is not emitted."""

    def extend(self, round: Round, tokens: list[int]) -> None:
        sequence = round.sequence
        if len(tokens) > 1 and len(sequence.output) + len(tokens) >= sequence.params.max_tokens:
            sequence.finish_reason = "length"
        else:
            super().extend(round, tokens)


class StopOnlyAtBlockEnd(Scheduler):
    def extend(self, round: Round, tokens: list[int]) -> None:
        self.block_end = len(round.sequence.output) + len(tokens)
        super().extend(round, tokens)

    def test_end(self, sequence: Sequence) -> None:
        if len(sequence.output) == self.block_end:
            super().test_end(sequence)


class IdsRunPastTheStop(Scheduler):
    def extend(self, round: Round, tokens: list[int]) -> None:
        sequence, before = round.sequence, len(round.sequence.output)
        super().extend(round, tokens)
        if isinstance(sequence.stop_reason, str):
            sequence.output[before:] = tokens
            if sequence.params.logprobs is not None:
                sequence.logprobs[before:] = [self.logprobs(round, *e) for e in enumerate(tokens)]


class EosLeavesAMark(Scheduler):
    def test_end(self, sequence: Sequence) -> None:
        sequence.text += "\ufffd" * (sequence.output[-1] == EOS_ID)
        super().test_end(sequence)


class LastCharacterHeldBack(Api):
    """What a detokeniser holds back is never flushed."""

    def shown(self, update: Update) -> str:
        return super().shown(update)[:-1]


class SpeculatedLogprobsZero(Scheduler):
    def logprobs(self, round: Round, depth: int, token: int) -> Listed:
        listed = super().logprobs(round, depth, token)
        return {token: (0.0, 1)} if round.drafts[depth : depth + 1] == [token] else listed


class AlternativesCapped(Sampler):
    def listed(self, logits: Array, token: int, count: int) -> Listed:
        return super().listed(logits, token, min(count, 2))


class ZeroAlternativesTakenForUnset(Sampler):
    def listed(self, logits: Array, token: int, count: int) -> Listed:
        return super().listed(logits, token, count or 1)


class StreamDropsAToken(Api):
    """A chunk of several tokens loses its first."""

    def choice(self, update: Update, tokens_sent: int, text_sent: int) -> Json:
        lost = update.sequence.params.stream and update.tokens - tokens_sent > DRAFTS
        return super().choice(update, tokens_sent + lost, text_sent + lost)
