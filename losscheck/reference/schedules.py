"""How many tokens to draft next. Any rule that looks only at the past is lossless."""

import math
from collections.abc import Callable

from losscheck.reference.outputs import Output

Schedule = Callable[[Output, int], int]
"""From the output so far and `num_draft_tokens`, the length of the next draft."""


def fixed(output: Output, num_draft_tokens: int) -> int:
    return num_draft_tokens


def adaptive(output: Output, num_draft_tokens: int) -> int:
    """Two more after a draft that was accepted whole, one fewer after a rejection."""
    for last in reversed(output.rounds):
        if last.drafted:
            return last.drafted + 2 if last.accepted == last.drafted else max(last.drafted - 1, 1)
    return num_draft_tokens


def skip_when_unsure(threshold: float, otherwise: Schedule = fixed) -> Schedule:
    """No draft after a token to which the target gave less probability than `threshold`."""

    def schedule(output: Output, num_draft_tokens: int) -> int:
        unsure = output.logprobs and math.exp(output.logprobs[-1]) < threshold
        return 0 if unsure else otherwise(output, num_draft_tokens)

    return schedule
