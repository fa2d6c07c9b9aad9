"""The first logits that were wrong for an output, and what the model had been given instead."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from losscheck.checks.decoder.target import logit_error
from losscheck.checks.decoder.watch.attempts import Attempt
from losscheck.checks.decoder.watch.blocks import Block, blocks_of, shared_length
from losscheck.checks.decoder.watch.passes import UNKNOWN, Entry, Pass
from losscheck.checks.harness.outputs import brief
from losscheck.models.toy import exact_logits

_LIKE = 0.5  # of a request's tokens, the share that a row of a batch must hold to be taken for it


class _Spot(NamedTuple):
    call: int
    row: int
    column: int


class Mistake(NamedTuple):
    kind: str  # the same for the same mistake at another size
    words: str


@dataclass(frozen=True)
class WrongLogits:
    index: int  # of the output's token that they were for
    call: int
    round: int  # 0 for the pass over the prompt
    mistake: Mistake
    before: Block | None  # the last round with drafts, up to that call
    drafts: Sequence[int]  # those fed after the token whose logits were wrong

    @property
    def cause(self) -> str:
        return f"{f'round {self.round}' if self.round else 'the first call'}: {self.mistake.words}."

    def describe(self, attempt: Attempt) -> str:
        text = (*attempt.prompt, *attempt.emitted)
        told = [
            f"Watched on prompt {brief(attempt.prompt)}: call {self.call + 1} of the target gave "
            f"wrong logits after output {brief(attempt.emitted[: self.index])}."
        ]
        if (block := self.before) is not None:
            drafts = [*text[block.start : block.end], *block.rejected]
            which = "That round" if block.call == self.call else "The round before"
            told.append(f"{which} drafted {drafts} and accepted {drafts[: block.accepted]}.")
        if self.drafts and not (block and block.call == self.call):
            kept = self.drafts[: shared_length(self.drafts, attempt.emitted[self.index :])]
            told.append(f"That round drafted {list(self.drafts)} and accepted {list(kept)}.")
        return " ".join(told)


def first_wrong_logits(attempt: Attempt) -> WrongLogits | None:
    """None if each token had its right logits, or if no call that was seen gave the wrong ones."""
    start = len(attempt.prompt)
    text = [*attempt.prompt, *attempt.output.tokens]
    length, last = _right_so_far(attempt, text)
    if length == len(text):
        return None
    right = text[:length]
    spot = _within_the_call(attempt.passes, last, right) if last else None
    spot = spot or _in_a_later_call(attempt.passes, last.call + 1 if last else 0, right)
    if spot is None:
        return None
    each, same_call = attempt.passes[spot.call], last is not None and last.call == spot.call
    earlier = blocks_of(attempt.passes[: spot.call + same_call], attempt.prompt, attempt.emitted)
    before = earlier[-1] if earlier and earlier[-1].depth else None
    drafts = each.ids[spot.row, spot.column + 1 :].tolist()
    rounds = sum(block.depth > 0 for block in earlier) + (not same_call)
    mistake = _mistake(attempt, spot, right, () if before is None else before.rejected)
    number = rounds if last or drafts else 0
    return WrongLogits(length - start, spot.call, number, mistake, before, drafts)


def had_right_logits(attempt: Attempt) -> bool:
    text = [*attempt.prompt, *attempt.output.tokens]
    return _right_so_far(attempt, text)[0] == len(text)


def _right_so_far(attempt: Attempt, text: Sequence[int]) -> tuple[int, _Spot | None]:
    """The place of the first token whose logits no call gave, and the last right ones' spot."""
    length, last = len(attempt.prompt), None
    if length == len(text):
        return length, None
    right = exact_logits(attempt.case.target, [text[:-1]])[0]
    error = logit_error(attempt.case.target, attempt.dtype)
    for call, each in enumerate(attempt.passes):
        fed = each.ids[:, each.columns.start :]
        while length < len(text):
            # Some logits are fixed far below the rest, and are rounded by their own size.
            close = np.isclose(each.logits, right[length - 1], rtol=error / 100, atol=error)
            rows, columns = np.nonzero(close.all(-1) & (fed == text[length - 1]))
            if not len(rows):
                break
            last = _Spot(call, int(rows[0]), each.columns[columns[0]])
            length += 1
    return length, last


def _within_the_call(passes: Sequence[Pass], last: _Spot, right: list[int]) -> _Spot | None:
    """The text's last token as an accepted draft, fed after the token at `last`."""
    each, row = passes[last.call], last.row
    held = each.held(row)
    for column in range(last.column + 1, each.ids.shape[1]):
        if each.ids[row, column] != right[-1]:
            continue
        seen = each.seen(row, column, held)
        deeper = each.positions[row, column] - each.positions[row, last.column] == 1
        parent = last.column - each.ids.shape[1]
        sees = each.visible is None or each.visible[row, column - each.ids.shape[1], parent]
        if (deeper and (sees or column == last.column + 1)) or _tokens(seen) == right:
            return _Spot(last.call, row, column)
    return None


def _in_a_later_call(passes: Sequence[Pass], first: int, right: list[int]) -> _Spot | None:
    """In the next call on this request, the token whose context is most like the right one."""
    for call, each in enumerate(passes[first:], first):
        found = []
        for row in range(len(each.ids)):
            held = each.held(row)
            for column, fit in _columns(each, row, right):
                tokens = _tokens(each.seen(row, column, held))
                if len(tokens) < len(right) and tokens == right[: len(tokens)] and not first:
                    continue  # a part of the prompt, with more to come
                found.append((_distance(tokens, right) + fit, _Spot(call, row, column)))
        if not found:
            continue
        distance, spot = min(found)
        if len(each.ids) == 1 or each.opaque or distance <= _LIKE * len(right) + 8:
            return spot
    return None


def _columns(each: Pass, row: int, right: list[int]) -> Iterator[tuple[int, int]]:
    """Each column, with a cost that is 0 if the tokens fed up to it are the end of the text."""
    ids = each.ids[row].tolist()
    for column in each.columns:
        ends_alike = ids[: column + 1] == right[-column - 1 :]
        yield column, 0 if ends_alike else 2 if ids[column] == right[-1] else 4


def _distance(tokens: Sequence[int], right: Sequence[int]) -> int:
    """No more than the number of edits between them, in linear time."""
    ours, theirs = (Counter(itertools.pairwise(each)) for each in (tokens, right))
    pairs = max((ours - theirs).total(), (theirs - ours).total())
    return max(abs(len(tokens) - len(right)), (pairs + 1) // 2)


def _mistake(attempt: Attempt, spot: _Spot, right: list[int], rejected: Sequence[int]) -> Mistake:
    each = attempt.passes[spot.call]
    if rejected and each.state_before & attempt.passes[spot.call - 1].state_after:
        return Mistake("state", "the recurrent state was not rolled back")
    seen = each.seen(spot.row, spot.column, each.held(spot.row))
    position = int(each.positions[spot.row, spot.column])
    if not each.opaque and _tokens(seen) != right:
        return _wrong_tokens(each, spot, seen, right, rejected, len(attempt.prompt))
    if offset := position - (len(right) - 1):
        return _shifted("positions are", offset)
    wrong = [entry.position - place for place, entry in enumerate(seen) if entry.position != place]
    if wrong and not each.opaque:
        return _shifted("the cache holds tokens whose positions are", wrong[0])
    if lost := each.missing_from_window(spot.row):
        return Mistake("window", f"the sliding window had lost {_count(lost, 'token')}")
    return Mistake("", "the target gave wrong logits for the right token at the right position")


def _shifted(what: str, offset: int) -> Mistake:
    return Mistake("positions", f"{what} {abs(offset):,} too {'high' if offset > 0 else 'low'}")


def _wrong_tokens(
    each: Pass,
    spot: _Spot,
    seen: Sequence[Entry],
    right: list[int],
    rejected: Sequence[int],
    prompt: int,
) -> Mistake:
    tokens, extra = _tokens(seen), len(seen) - len(right)
    if extra > 0:
        return _too_many(each, spot, seen, right, rejected)
    place = shared_length(tokens, right)
    if extra < 0 and _is_within(tokens, right):
        lost = _count(-extra, "token")
        if len(right) == prompt:
            return Mistake("prompt", f"the target did not see {lost} of the prompt")
        if each.visible is not None and _is_within(right, _tokens(each.held(spot.row))):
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
    each: Pass, spot: _Spot, seen: Sequence[Entry], right: list[int], rejected: Sequence[int]
) -> Mistake:
    tokens, extra = _tokens(seen), len(seen) - len(right)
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


def _tokens(entries: Sequence[Entry]) -> list[int]:
    return [entry.token for entry in entries]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
