"""For each row, which tokens would repeat something from its context."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from losscheck.contexts import RowContexts

# A token is of the last kind that fits it.
UNSEEN, IN_PROMPT, IN_OUTPUT, REPEATS_PAIR, REPEATS_TRIPLE, REPEATS_LAST = range(6)
_WINDOW = 512  # tokens of context to look back over


def repeats(contexts: RowContexts) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ids `[U]` that occur in any of the contexts, and the kind `[T, U]` of each in each."""
    pieces = []
    for prompt, tokens, start, stop in contexts.spans:
        before = [*prompt[-_WINDOW:], *tokens[max(0, start - _WINDOW) : start]][-_WINDOW:]
        pieces.append(np.array([*before, *tokens[start : stop - 1]], np.int32))
    occurs = np.bincount(np.concatenate(pieces)) > 0
    ids, column = np.flatnonzero(occurs), occurs.cumsum(dtype=np.int32) - 1
    kinds = [
        _along(column[piece], span.stop - span.start, span.stop - 1, len(ids))
        for piece, span in zip(pieces, contexts.spans, strict=True)
    ]
    return ids, np.concatenate(kinds)


def _along(piece: NDArray[Any], count: int, output: int, width: int) -> NDArray[Any]:
    """The rows after each of the last `count` tokens of `piece`, whose last `output` are new."""
    rows, places = np.arange(count), np.arange(len(piece), dtype=np.int32)
    ends = places[-count:]
    latest = np.full((count, width), -_WINDOW, np.int32)  # where each id came last
    np.maximum.at(latest, ((places - ends[0]).clip(min=0), piece), places)
    np.maximum.accumulate(latest, out=latest)
    seen = latest > ends[:, None] - _WINDOW
    kinds = seen * np.where(latest >= len(piece) - output, IN_OUTPUT, IN_PROMPT)

    # Earlier copies of each row's last token, within its window.
    row, match = np.divmod(np.flatnonzero(piece == piece[-count:, None]), len(piece))
    back = ends[row] - match
    within = (back > 0) & (back < _WINDOW)
    row, match, back = row[within], match[within], back[within]
    kinds[row, piece[match + 1]] = REPEATS_PAIR
    triple = (match > 0) & (back < _WINDOW - 1) & (piece[match - 1] == piece[ends[row] - 1])
    kinds[row[triple], piece[match[triple] + 1]] = REPEATS_TRIPLE
    kinds[rows, piece[-count:]] = REPEATS_LAST
    return kinds
