"""What came before each row of logits, held so that counting it is linear in a line's length."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from losscheck.errors import UsageError

Context = tuple[Sequence[int], Sequence[int]]
"""What came before one row of logits: the prompt, and the output so far."""


class Span(NamedTuple):
    """Consecutive rows of one line: those that follow `tokens[:start]` to `tokens[: stop - 1]`."""

    prompt: Sequence[int]
    tokens: Sequence[int]
    start: int
    stop: int


def by_turn(span: Span, turns: Sequence[range]) -> Iterator[Span]:
    """`span`, with each turn as a request of its own, whose prompt is all that came before it."""
    prompt, tokens, start, stop = span
    while start < stop:
        later = bisect_right(turns, start, key=lambda turn: turn.start)
        first = turns[later - 1].start if later else 0
        end = min(stop, turns[later].start) if later < len(turns) else stop
        before, own = ([*prompt, *tokens[:first]], tokens[first:]) if first else (prompt, tokens)
        yield Span(before, own, start - first, end - first)
        start = end


class RowContexts:
    """The context of each row. Iterating copies each output, so long lines should use `spans`."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = [span for span in spans if span.start < span.stop]

    @classmethod
    def of(cls, contexts: Iterable[Context]) -> "RowContexts":
        if isinstance(contexts, RowContexts):
            return contexts
        return cls(Span(prompt, said, len(said), len(said) + 1) for prompt, said in contexts)

    def __len__(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    def __iter__(self) -> Iterator[Context]:
        for prompt, tokens, start, stop in self.spans:
            yield from ((prompt, tokens[:index]) for index in range(start, stop))

    def output_lengths(self) -> list[int]:
        return [length for span in self.spans for length in range(span.start, span.stop)]

    def counts(self, vocabulary: int, *, with_prompt: bool, window: int = 0) -> NDArray[np.float32]:
        """`[rows, V]`: how often each token occurs, within the last `window` unless that is 0."""
        counts, row = np.zeros((len(self), vocabulary), np.float32), 0
        for prompt, tokens, start, stop in self.spans:
            ids = np.array([*(prompt if with_prompt else ()), *tokens[: stop - 1]], np.int64)
            if len(ids):
                require_in_vocabulary((ids.min(), ids.max()), vocabulary)
            rows, row = counts[row : row + stop - start], row + stop - start
            known = len(ids) - len(rows) + 1  # at the first row
            rows[0] = np.bincount(ids[:known][-window:], minlength=vocabulary)
            if len(rows) > 1:  # each later row gains a token, and may lose one from the window
                later = np.arange(1, len(rows))
                rows[later, ids[known:]] = 1
                if window:
                    full = later[known + later > window]
                    rows[full, ids[known + full - window - 1]] -= 1
                for before, after in pairwise(rows):  # far faster than cumsum
                    after += before
        return counts


def require_in_vocabulary(tokens: Iterable[int], vocabulary: int) -> None:
    for token in tokens:
        if not 0 <= token < vocabulary:
            raise UsageError(f"token id {token} is outside the vocabulary of {vocabulary}")
