"""Who holds each block of the cache, and which full blocks a later prompt may reuse."""

from collections import Counter, OrderedDict

from losscheck.reference.engine.model import BLOCK
from losscheck.reference.engine.requests import Sequence


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self.free = OrderedDict.fromkeys(range(blocks))  # the least recently used first
        self.holders: Counter[int] = Counter()
        self.by_key: dict[int, int] = {}
        self.key_of: dict[int, int] = {}

    def key(self, sequence: Sequence, tokens: list[int]) -> int:
        """Of the sequence's next full block. Its entries depend on every token before it."""
        parent = sequence.keys[-1] if sequence.keys else sequence.params.cache_salt
        return hash((parent, *tokens))

    def reuse(self, sequence: Sequence) -> None:
        """Give it the cached blocks that it starts with. Its last token must still be computed."""
        tokens = sequence.tokens
        for start in range(0, len(tokens) - BLOCK, BLOCK):
            key = self.key(sequence, tokens[start : start + BLOCK])
            if key not in self.by_key:
                break
            sequence.keys.append(key)
            self.hold(sequence, self.by_key[key])
        sequence.computed = len(sequence.blocks) * BLOCK

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Give it blocks for so many positions, if enough are free."""
        needed = -(-length // BLOCK) - len(sequence.blocks)
        if needed > len(self.free):
            return False
        for _ in range(needed):
            block = next(iter(self.free))
            self.evict(block)
            self.hold(sequence, block)
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offer its newly filled blocks to later prompts."""
        filled = range(len(sequence.keys), sequence.computed // BLOCK)
        tokens = sequence.tokens if filled else []
        for index in filled:
            key = self.key(sequence, tokens[index * BLOCK : (index + 1) * BLOCK])
            sequence.keys.append(key)
            if self.by_key.setdefault(key, sequence.blocks[index]) == sequence.blocks[index]:
                self.key_of[sequence.blocks[index]] = key

    def release(self, sequence: Sequence) -> None:
        """The last blocks go first, since a prefix is of use only from its start."""
        for block in reversed(sequence.blocks):
            self.holders[block] -= 1
            if not self.holders[block]:
                self.free[block] = None
        sequence.blocks, sequence.keys, sequence.computed = [], [], 0

    def hold(self, sequence: Sequence, block: int) -> None:
        self.free.pop(block, None)
        self.holders[block] += 1
        sequence.blocks.append(block)

    def evict(self, block: int) -> None:
        if block in self.key_of:
            del self.by_key[self.key_of.pop(block)]
