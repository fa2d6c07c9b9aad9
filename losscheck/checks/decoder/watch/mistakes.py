"""How what the model was given in one call differs from the text that it should have read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from losscheck.checks.decoder.watch import states
from losscheck.checks.decoder.watch.attempts import Attempt
from losscheck.checks.decoder.watch.blocks import shared_length
from losscheck.checks.decoder.watch.passes import UNKNOWN, Entry, Pass

# As shares of a state's size. Float32 passes of different lengths give states 1e-6 apart, and a
# copy of one differs only by the rounding of its sketch.
_WRONG_STATE, _SAME_STATE = 1e-3, 1e-5


class Spot(NamedTuple):
    call: int
    row: int
    column: int


class Mistake(NamedTuple):
    kind: str  # the same for the same mistake at another size
    words: str


def mistake_at(attempt: Attempt, spot: Spot, right: list[int], rejected: Sequence[int]) -> Mistake:
    """`right` is what the token at `spot` should have seen, and `rejected` the last lost drafts."""
    each = attempt.passes[spot.call]
    seen = each.seen(spot.row, spot.column, each.held(spot.row))
    position = int(each.positions[spot.row, spot.column])
    if not each.opaque and tokens_of(seen) != right:
        return _wrong_tokens(each, spot, seen, right, rejected, len(attempt.prompt))
    if offset := position - (len(right) - 1):
        return _shifted("positions are", offset)
    wrong = [entry.position - place for place, entry in enumerate(seen) if entry.position != place]
    if wrong and not each.opaque:
        return _shifted("the cache holds tokens whose positions are", wrong[0])
    if lost := each.missing_from_window(spot.row):
        return Mistake("window", f"the sliding window had lost {_count(lost, 'token')}")
    return _wrong_state(attempt, spot, right) or Mistake(
        "", "the target gave wrong logits for the right token at the right position"
    )


def _wrong_state(attempt: Attempt, spot: Spot, right: list[int]) -> Mistake | None:
    """A state that is not the text's is traced to the call that left it."""
    before, wanted = attempt.passes[spot.call].state_before, right[: -spot.column - 1]
    if before is None or not wanted:
        return None
    given, share = before[spot.row], max(_WRONG_STATE, 18 * torch.finfo(attempt.dtype).eps)
    wrong = states.differ(given, states.sketch_after(attempt.case.target, wanted), share)
    if not wrong.any():
        return None
    part = int(wrong.argmax())
    name = states.PARTS[part]
    if not given[part].any():
        return Mistake("no state", f"{name} was empty")
    for earlier in reversed(attempt.passes[: spot.call]):
        if earlier.state_after is None or earlier.opaque:
            continue
        same = ~states.differ(earlier.state_after[:, part], given[part], _SAME_STATE)
        for row in np.flatnonzero(same).tolist():
            read = tokens_of(earlier.seen(row, earlier.columns[-1], earlier.held(row)))
            shared = shared_length(read, wanted)
            if shared == len(read) < len(wanted):
                lost = _count(len(wanted) - shared, "token")
                return Mistake("old state", f"{name} lacked the last {lost} of the text")
            if len(attempt.prompt) <= shared < len(read):
                return Mistake("stale state", f"{name} was not rolled back")
    return Mistake("state", f"{name} was not that of the text")


def _shifted(what: str, offset: int) -> Mistake:
    return Mistake("positions", f"{what} {abs(offset):,} too {'high' if offset > 0 else 'low'}")


def _wrong_tokens(
    each: Pass,
    spot: Spot,
    seen: Sequence[Entry],
    right: list[int],
    rejected: Sequence[int],
    prompt: int,
) -> Mistake:
    tokens, extra = tokens_of(seen), len(seen) - len(right)
    if extra > 0:
        return _too_many(each, spot, seen, right, rejected)
    place = shared_length(tokens, right)
    if extra < 0 and _is_within(tokens, right):
        lost = _count(-extra, "token")
        if len(right) == prompt:
            return Mistake("prompt", f"the target did not see {lost} of the prompt")
        if each.visible is not None and _is_within(right, tokens_of(each.held(spot.row))):
            return Mistake("hidden", f"the mask hid {lost} of the context")
        return Mistake("lost", f"the context lacked {lost} of the text")
    if UNKNOWN in tokens:
        return Mistake("unknown", "the cache held entries that no call of the target had made")
    if not extra and rejected and place == len(right) - 1 and tokens[-1] == rejected[0]:
        return Mistake("fed", "the target saw the rejected draft, not the token that replaced it")
    if not extra and place == len(right) - 1:
        return Mistake("fed", f"the target was fed token {tokens[-1]} in place of {right[-1]}")
    return Mistake("other", f"the context differs from the text, from position {place:,} on")


def _too_many(
    each: Pass, spot: Spot, seen: Sequence[Entry], right: list[int], rejected: Sequence[int]
) -> Mistake:
    tokens, extra = tokens_of(seen), len(seen) - len(right)
    count = _count(extra, "token")
    # The surplus is one run of tokens. Where tokens repeat, it can be read at several places.
    last, first = (
        shared_length(tokens, right),
        len(right) - shared_length(tokens[::-1], right[::-1]),
    )
    runs = {place: tokens[place : place + extra] for place in range(first, last + 1)}
    cached = len(each.held(spot.row)) - each.ids.shape[1] if each.keys is not None else 0
    stale = list(rejected[:extra])
    if cached and runs.get(len(right) - 1) == stale and len(right) - 1 + extra <= cached:
        return Mistake("stale", f"the cache still held {_count(extra, 'rejected draft')}")
    if runs.get(len(right) - 1) == stale and each.visible is None:
        return Mistake("stale", f"the input still held {_count(extra, 'rejected draft')}")
    if 0 in runs and len(each.ids) > 1:
        return Mistake("padding", f"{count} of padding before the prompt went unmasked")
    if any(run == tokens[place + extra : place + 2 * extra] for place, run in runs.items()):
        return Mistake("twice", f"the target saw {count} twice")
    if each.visible is not None and _is_within(right, tokens):
        return Mistake("mask", f"the mask let a token see {count} that it does not follow")
    return Mistake("surplus", f"the context held {count} more than the text")


def _is_within(part: Sequence[int], whole: Sequence[int]) -> bool:
    """Whether `whole` holds the tokens of `part` in their order."""
    rest = iter(whole)
    return all(token in rest for token in part)


def tokens_of(entries: Sequence[Entry]) -> list[int]:
    return [entry.token for entry in entries]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
