"""Faults in what an engine's cache holds, and in long contexts."""

import numpy as np

from losscheck.probes.circuits import Array
from losscheck.reference.engine.blocks import BlockPool
from losscheck.reference.engine.model import BLOCK, Model, slots
from losscheck.reference.engine.requests import Sequence
from losscheck.reference.engine.sampler import Round
from losscheck.reference.engine.scheduler import CHUNK, Scheduler


class KeyIgnoresParent(BlockPool):
    def key(self, sequence: Sequence, tokens: list[int]) -> int:
        return hash((sequence.params.cache_salt, len(sequence.keys), *tokens))


class PartialMatchReused(BlockPool):
    """A block counts as the same if all but its last three tokens are."""

    def key(self, sequence: Sequence, tokens: list[int]) -> int:
        return super().key(sequence, tokens[:-3])


class EvictedBlockStaysListed(BlockPool):
    def evict(self, block: int) -> None:
        pass


class RejectedDraftsPublished(Scheduler):
    """The blocks that a finished output leaves behind hold its rejected drafts."""

    def commit(self, round: Round, tokens: list[int]) -> None:
        sequence, accepted = round.sequence, len(tokens) - 1
        wrong = vars(sequence).setdefault("rejected", {})
        if accepted < len(round.drafts):
            wrong[sequence.length + accepted] = round.drafts[accepted]
        super().commit(round, tokens)

    def remove(self, sequence: Sequence) -> None:
        rejected = vars(sequence).get("rejected", {})
        if wrong := {at: token for at, token in rejected.items() if at < sequence.computed}:
            tables = self.tables_of([sequence] * len(wrong))
            self.model.forward(np.array([*wrong.values()]), np.array([*wrong]), tables, False)
        super().remove(sequence)


class ChoicesShareATail(Scheduler):
    """The prompt's last block is not copied, so each choice writes over the others' entries."""

    def admit(self, sequence: Sequence) -> bool:
        siblings = [each for each in self.running if each.params is sequence.params]
        if not siblings:
            return super().admit(sequence)
        for block in siblings[0].blocks[: len(sequence.prompt) // BLOCK + 1]:
            self.pool.hold(sequence, block)
        sequence.computed = len(sequence.prompt) - 1
        return True


class CachedPromptLogprobsLeftOut(Scheduler):
    def may_reuse(self, sequence: Sequence) -> bool:
        return True


class CachedPromptLogprobsUnwritten(CachedPromptLogprobsLeftOut):
    def prefill(self, sequence: Sequence) -> None:
        if not sequence.prompt_logprobs:
            skipped = sequence.prompt[1 : sequence.computed + 1]
            sequence.prompt_logprobs = [{token: (0.0, 1)} for token in skipped]
        super().prefill(sequence)


class FirstChunkLost(Scheduler):
    def prefill(self, sequence: Sequence) -> None:
        first = sequence.computed == 0
        super().prefill(sequence)
        if first and len(sequence.prompt) > CHUNK:
            for cache in self.model.cache.values():
                cache[sequence.blocks[: CHUNK // BLOCK]] = 0


class StateNotRolledBack(Scheduler):
    def commit(self, round: Round, tokens: list[int]) -> None:
        at = round.sequence.computed + np.array([len(tokens) - 1, len(round.drafts)])
        kept, last = zip(*slots(self.tables_of([round.sequence] * 2), at), strict=True)
        self.model.states[kept] = self.model.states[last]
        super().commit(round, tokens)


class PositionsWrap(Model):
    """The table of rotations was built for 1,024 positions."""

    def rotated(self, x: Array, positions: Array) -> Array:
        return super().rotated(x, positions % 1024)


class WindowOneShort(Model):
    def reach(self, layer: int) -> int:
        reach = super().reach(layer)
        return reach - (reach == self.config.get("sliding_window"))
