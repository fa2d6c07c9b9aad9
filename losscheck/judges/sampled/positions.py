"""Positions that an engine handles with other code. Each kind has bets of its own, so that a fault
there is not averaged away. A token's kind is known before it is drawn."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from losscheck.judges.sampled.blocks import Place

_FEW = 4  # about one round of speculation
_CACHE_BLOCK = 16  # the usual size; larger blocks are multiples of it

# By the token's index in its output, its position in the context, and the budget that is left.
KINDS: dict[str, Callable[..., NDArray[np.bool_]]] = {
    "the first token of an output": lambda index, position, left: index == 0,
    f"the {_FEW} tokens after the first": lambda index, position, left: (
        (index > 0) & (index <= _FEW)
    ),
    "the last token of the budget": lambda index, position, left: left == 1,
    f"the last {_FEW} tokens of the budget": lambda index, position, left: (
        (left > 0) & (left <= _FEW)
    ),
    f"the tokens at the edge of a block of {_CACHE_BLOCK}": lambda index, position, left: (
        position % _CACHE_BLOCK < 2
    ),
}


def kinds_of(places: Sequence[Place]) -> dict[str, NDArray[np.bool_]]:
    """For each kind of position, which of `places` are of it."""
    table = [(index, len(line.prompt), line.budget or 0) for line, index in places]
    index, prompt, budget = np.array(table).T
    return {kind: holds(index, prompt + index, budget - index) for kind, holds in KINDS.items()}
