"""The first logits that were wrong for an output, and what the model had been given instead."""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from losscheck.checks.decoder.target import logit_error
from losscheck.checks.decoder.watch.attempts import Attempt
from losscheck.checks.decoder.watch.blocks import Block, blocks_of, shared_length
from losscheck.checks.decoder.watch.mistakes import Mistake, Spot, mistake_at, tokens_of
from losscheck.checks.decoder.watch.passes import Pass
from losscheck.checks.harness.outputs import brief

_LIKE = 0.5  # of a request's tokens, the share that a row of a batch must hold to be taken for it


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


_FOUND: weakref.WeakKeyDictionary[Attempt, WrongLogits | None] = weakref.WeakKeyDictionary()


def first_wrong_logits(attempt: Attempt) -> WrongLogits | None:
    """None if each token had its right logits, or if no call that was seen gave the wrong ones."""
    if attempt not in _FOUND:
        _FOUND[attempt] = _first_wrong_logits(attempt)
    return _FOUND[attempt]


def _first_wrong_logits(attempt: Attempt) -> WrongLogits | None:
    start = len(attempt.prompt)
    text = [*attempt.prompt, *attempt.output.tokens]
    length, last = _right_so_far(attempt, text)
    if length == len(text):
        return None
    right = text[:length]
    spot = _within_the_call(attempt, last, right) if last else None
    spot = spot or _in_a_later_call(attempt.passes, _next_round(attempt.passes, last, right), right)
    if spot is None:
        return None
    each, same_call = attempt.passes[spot.call], last is not None and last.call == spot.call
    earlier = blocks_of(attempt.passes[: spot.call + same_call], attempt.prompt, attempt.emitted)
    before = earlier[-1] if earlier and earlier[-1].depth else None
    drafts = each.ids[spot.row, spot.column + 1 :].tolist()
    rounds = sum(block.depth > 0 for block in earlier) + (not same_call)
    mistake = mistake_at(attempt, spot, right, () if before is None else before.rejected)
    number = rounds if last or drafts else 0
    return WrongLogits(length - start, spot.call, number, mistake, before, drafts)


def went_unwatched(attempt: Attempt) -> bool:
    """Whether some token had no logits, right or wrong, from a call that was seen."""
    text = [*attempt.prompt, *attempt.output.tokens]
    return _right_so_far(attempt, text)[0] < len(text) and not first_wrong_logits(attempt)


def logits_are_to_blame(attempts: Sequence[Attempt]) -> bool:
    """Whether most outputs with an impossible token had wrong logits by then."""
    if not (failed := [each for each in attempts if each.impossible]):
        return True
    found = ((each, first_wrong_logits(each)) for each in failed)
    blamed = sum(wrong is not None and wrong.index <= each.impossible[0] for each, wrong in found)
    return 2 * blamed > len(failed)


def _right_so_far(attempt: Attempt, text: Sequence[int]) -> tuple[int, Spot | None]:
    """The place of the first token whose logits no call gave, and the last right ones' spot."""
    length, last = len(attempt.prompt), None
    if length == len(text):
        return length, None
    error = logit_error(attempt.case.target, attempt.dtype)
    for call, each in enumerate(attempt.passes):
        fed = each.ids[:, each.columns.start :]
        while length < len(text):
            # Some logits are fixed far below the rest, and are rounded by their own size.
            right = attempt.logits[length - len(attempt.prompt)]
            close = np.isclose(each.logits, right, rtol=error / 100, atol=error)
            rows, columns = np.nonzero(close.all(-1) & (fed == text[length - 1]))
            if not len(rows):
                break
            spot = Spot(call, int(rows[0]), each.columns[columns[0]])
            if last and _come_too_late(attempt, last, spot, text[: length + 1]):
                return length, last
            last, length = spot, length + 1
    return length, last


def _come_too_late(attempt: Attempt, last: Spot, spot: Spot, text: Sequence[int]) -> bool:
    """Whether the text's last token was chosen from wrong logits, before the right ones came.

    A subject with no cache reads the whole text again in each round, and so gets those too. So
    may one that replays the accepted tokens.
    """
    if spot.call > last.call + 1 and _ruled_out(attempt, len(text) - 1):
        each, right = attempt.passes[spot.call - 1], list(text[:-1])
        held = each.held(0)
        if any(tokens_of(each.seen(0, column, held)) == right for column in each.columns):
            return True
    ids = attempt.passes[spot.call].ids
    if spot.call == last.call or text[-1] not in ids[spot.row, spot.column + 1 : spot.column + 2]:
        return False
    # In a batch, the padding of a short draft may look like the token, and its logits go unused.
    if len(attempt.passes[last.call].ids) > 1 and not _ruled_out(attempt, len(text) - 1):
        return False
    return _within_the_call(attempt, last, list(text[:-1])) is not None


def _ruled_out(attempt: Attempt, place: int) -> bool:
    return place - len(attempt.prompt) in attempt.impossible


def _within_the_call(attempt: Attempt, last: Spot, right: list[int]) -> Spot | None:
    """The text's last token as an accepted draft, fed after the token at `last`."""
    each, row = attempt.passes[last.call], last.row
    width = each.ids.shape[1]
    columns = [c for c in range(last.column + 1, width) if each.ids[row, c] == right[-1]]
    held = each.held(row) if columns else []
    for column in columns:
        deeper = each.positions[row, column] - each.positions[row, last.column] == 1
        sees = each.visible is None or each.visible[row, column - width, last.column - width]
        child = deeper and (sees or column == last.column + 1)
        if child or tokens_of(each.seen(row, column, held)) == right:
            return Spot(last.call, row, column)
    # With neither its position nor its mask right, a node of a tree is known by what came of it.
    following = attempt.output.tokens[len(right) - len(attempt.prompt)]
    for column in columns:
        if each.logits[row, column - width].argmax() == following:
            return Spot(last.call, row, column) if _ruled_out(attempt, len(right)) else None
    return None


def _next_round(passes: Sequence[Pass], last: Spot | None, right: list[int]) -> int:
    """The call that should hold the text's last token. Drafts may have one to themselves."""
    if last is None:
        return 0
    call = last.call + 1
    while call + 1 < len(passes) and _is_replay(passes[call], last.row, right):
        call += 1
    if call + 1 < len(passes) and last.column == passes[last.call].columns[-1]:
        each = passes[call]
        row = min(last.row, len(each.ids) - 1)
        seen = tokens_of(each.seen(row, each.columns[0], each.held(row)))
        return call + (seen[:-1] == right[:-1] and seen != right)
    return call


def _is_replay(each: Pass, row: int, right: list[int]) -> bool:
    """Whether it only reads accepted tokens again, as after a snapshot has been restored."""
    row = min(row, len(each.ids) - 1)
    seen = tokens_of(each.seen(row, each.columns[-1], each.held(row)))
    return not each.opaque and len(seen) < len(right) and seen == right[: len(seen)]


def _in_a_later_call(passes: Sequence[Pass], first: int, right: list[int]) -> Spot | None:
    """In the next call on this request, the token whose context is most like the right one."""
    for call, each in enumerate(passes[first:], first):
        found = []
        for row in range(len(each.ids)):
            held = each.held(row)
            for column, fit in _columns(each, row, right):
                tokens = tokens_of(each.seen(row, column, held))
                if len(tokens) < len(right) and tokens == right[: len(tokens)] and not first:
                    continue  # a part of the prompt, with more to come
                found.append((_distance(tokens, right) + fit, Spot(call, row, column)))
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
