"""The rounds of one output, read from the target's passes and from the output itself."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from losscheck.checks.decoder.watch.passes import Pass

Ending = Literal["plain", "rejection", "full acceptance"]


class _Node(NamedTuple):
    """A context that was scored: so many tokens of the text, then some that are not in it."""

    shared: int
    tail: tuple[int, ...]

    @property
    def length(self) -> int:
        return self.shared + len(self.tail)


@dataclass(frozen=True)
class Block:
    """One round. Places count the tokens of the prompt and the output together."""

    call: int  # the index of its pass
    start: int  # the place of its first token
    end: int  # the place after its last accepted draft, where the target's own token goes
    depth: int  # the length of the longest draft, or of the longest path of a tree
    rejected: tuple[int, ...]  # the drafts that followed the accepted ones
    led_by_draft: bool  # whether the target's own token of the round before was not fed
    turns: bool  # whether the token at `end` differs from the one before

    @property
    def accepted(self) -> int:
        return self.end - self.start

    @property
    def ending(self) -> Ending:
        return "rejection" if self.rejected else "full acceptance" if self.depth else "plain"


def blocks_of(passes: Sequence[Pass], prompt: Sequence[int], tokens: Sequence[int]) -> list[Block]:
    """Empty if the target was never given a token together with a draft to follow it."""
    text, reach = [*prompt, *tokens], len(prompt) - 1
    blocks: list[Block] = []
    scored: set[_Node] = set()
    at_once = False
    for call, each in enumerate(passes):
        nodes = set(_nodes(each, text, max(reach, len(prompt)))) - scored
        if not nodes:
            continue
        scored |= nodes
        at_once |= len(nodes) > 1
        end = max(reach, *(node.shared for node in nodes))
        led_by_draft = any(node.shared == reach for node in nodes)
        start = reach if led_by_draft else reach + 1
        rejected = max((node.tail for node in nodes if node.shared == end), key=len)
        depth = max(node.length for node in nodes) - start
        turns = text[end : end + 1] != text[end - 1 : end]
        blocks.append(Block(call, start, end, depth, rejected, led_by_draft, turns))
        reach = end
    return blocks if at_once else []


def without_own_token(outputs: Sequence[Sequence[Block]]) -> set[Ending]:
    """The endings after which the subject goes straight on to a draft, as with no bonus token."""
    return {
        before.ending
        for blocks in outputs
        for before, block in itertools.pairwise(blocks)
        if block.led_by_draft
    }


def corrected(blocks: Sequence[Block], endings: set[Ending]) -> list[Block]:
    """After such `endings`, an accepted first draft looks like the target's own token."""
    return [
        replace(block, start=block.start - 1, depth=block.depth + 1, led_by_draft=True)
        if index and blocks[index - 1].ending in endings and not block.led_by_draft
        else block
        for index, block in enumerate(blocks)
    ]


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def _nodes(each: Pass, text: Sequence[int], least: int) -> Iterator[_Node]:
    """The contexts with logits that begin with `least` tokens of the text."""
    for row in range(0 if each.opaque else len(each.ids)):
        held = each.held(row)
        if each.visible is None:
            tokens = [entry.token for entry in held]
            shared = shared_length(tokens, text)
            first = max(least, len(tokens) - len(each.columns) + 1)
            for length in range(first, len(tokens) + 1) if shared >= least else ():
                yield _Node(min(length, shared), tuple(tokens[shared:length]))
            continue
        for column in each.columns:
            if each.visible[row, column - each.ids.shape[1]].sum() >= least:
                tokens = [entry.token for entry in each.seen(row, column, held)]
                if (shared := shared_length(tokens, text)) >= least:
                    yield _Node(shared, tuple(tokens[shared:]))
