"""What wrong tokens and wrong endings have in common, when the logits were right."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from losscheck.checks.decoder.target import probabilities_along
from losscheck.checks.decoder.watch.attempts import Attempt
from losscheck.checks.decoder.watch.blocks import Block, corrected, without_own_token
from losscheck.judges import mechanisms

_BY_CHANCE = 1e-3  # how seldom a pattern may arise from wrong tokens that fall anywhere
_FEWEST = 8  # wrong tokens, each of which fits a given row by chance at most half the time
_UNSEEN_MASS = 25.0  # tokens expected beyond a rank. That none comes has a chance of e ** -25

_ROLES = {
    "accepted": "drafts that the target rules out are accepted",
    "replacement": "only the token that replaces a rejected draft is wrong",
    "bonus": "only the bonus token, after a full acceptance, is wrong",
    "plain": "only tokens of rounds without drafts are wrong",
}


def wrong_choice(attempts: Sequence[Attempt]) -> str | None:
    """The part of a round that every impossible token came from."""
    every: Counter[str] = Counter()
    wrong: list[tuple[str, bool]] = []
    for attempt, blocks in _with_blocks(attempts):
        roles = _roles(blocks, len(attempt.prompt))
        every.update(roles.get(index, "") for index in range(len(attempt.output.tokens)))
        for index in attempt.impossible:
            token = attempt.output.tokens[index]
            if index:  # the first token has no row before it
                wrong.append((roles.get(index, ""), attempt.rows.possible[index - 1, token]))
    kinds = {role for role, _ in wrong}
    if len(kinds) != 1 or not (role := kinds.pop()):
        return None
    if (every[role] / every.total()) ** len(wrong) > _BY_CHANCE:
        return None
    if len(wrong) >= _FEWEST and all(fits for _, fits in wrong) and _one_choice(attempts):
        return f"{_ROLES[role]}: it comes from the previous position's row."
    return f"{_ROLES[role]}."


def lost_ids(attempts: Sequence[Attempt]) -> str | None:
    """Whether the tokens that a smaller draft lacks never came, though many should have."""
    cut = [each for each in attempts if each.case.draft.cut_from and each.output.tokens]
    if any(max(each.output.tokens) >= each.case.draft.vocabulary for each in cut):
        return None
    if sum(each.rows.p[:, each.case.draft.vocabulary :].sum() for each in cut) < _UNSEEN_MASS:
        return None
    return "the tokens that the draft lacks are never emitted."


def lost_tail(attempts: Sequence[Attempt]) -> str | None:
    """A rank that no sampled token went beyond, though many should have."""
    sampled = [each for each in attempts if each.output.tokens]
    if not sampled:
        return None
    p = np.concatenate([each.rows.p for each in sampled])
    tokens = np.concatenate([each.output.tokens for each in sampled])
    rank = int((p > p[np.arange(len(p)), tokens][:, None]).sum(-1).max()) + 1
    if np.sort(p)[:, :-rank].sum() < _UNSEEN_MASS:
        return None
    return f"no token beyond the best {rank:,} was drawn: a filter that was not asked for."


def leans_on_drafts(attempts: Sequence[Attempt]) -> bool:
    """Whether drafts that are favoured explain a thin tail better than any lower temperature."""
    own = [each for each in attempts if each.output.tokens and not each.case.draft.cut_from]
    if not own:
        return False
    p = np.concatenate([each.rows.p for each in own])
    q = np.concatenate(
        [
            probabilities_along(e.case.draft, e.case.settings, [(e.prompt, e.output.tokens)])
            for e in own
        ]
    )
    tokens = np.concatenate([each.output.tokens for each in own])

    def likelihood(rows: np.ndarray) -> float:
        chances = rows[np.arange(len(rows)), tokens] / rows.sum(-1)
        return float(np.log(chances.clip(min=1e-300)).sum())

    favoured = mechanisms.argmax_drafts(torch.from_numpy(p), torch.from_numpy(q)).numpy()
    colder = max(likelihood(p**power) for power in np.geomspace(1, 16, 17))
    return likelihood(favoured + p) > colder  # not every position is drafted


def wrong_ending(attempts: Sequence[Attempt]) -> str | None:
    """Where in their rounds the stops and the budgets fell that outputs ran past."""
    faulty = [each for each in attempts if each.output.violations]
    if all(each.emitted[: len(each.prompt)] == each.prompt for each in faulty):
        return "the prompt is returned too."
    over = {len(each.emitted) - each.case.max_new_tokens for each in attempts}
    if len(faulty) == len(attempts) >= _FEWEST and len(over) == 1 and (by := over.pop()):
        return f"every output is {abs(by)} {'over' if by > 0 else 'short of'} its budget."
    places = {_place_of_end(*each) for each in _with_blocks(attempts) if each[0].output.violations}
    if len(faulty) < _FEWEST:
        return None
    if places == {"budget"}:
        return "a block is not capped by the budget."
    if places <= {"across", "across and inside"} and "across" in places:
        return "a stop sequence that spans two blocks is missed."
    if places <= {"inside", "across and inside"} and "inside" in places:
        return "stops are tested only at the end of a block of accepted tokens."
    return None


def _place_of_end(attempt: Attempt, blocks: Sequence[Block]) -> str:
    kept, settings = attempt.output.tokens, attempt.case.settings
    last = len(attempt.prompt) + len(kept) - 1
    block = next((each for each in blocks if each.start <= last <= each.end), None)
    if block is None or len(attempt.emitted) <= len(kept):
        return ""
    inside = last < block.end
    if not settings.ends(kept):
        ends_with_it = len(attempt.prompt) + len(attempt.emitted) <= block.end + 1
        return "budget" if inside and ends_with_it else ""
    if settings.ends(kept[block.start - len(attempt.prompt) :]):
        return "inside" if inside else ""
    return "across and inside" if inside else "across"


def _with_blocks(attempts: Sequence[Attempt]) -> Iterator[tuple[Attempt, list[Block]]]:
    endings = without_own_token([each.blocks for each in attempts])
    return ((each, corrected(each.blocks, endings)) for each in attempts)


def _roles(blocks: Sequence[Block], prompt: int) -> dict[int, str]:
    """By the index in the output. A later round overrules the one before."""
    own = {"rejection": "replacement", "full acceptance": "bonus", "plain": "plain"}
    roles: dict[int, str] = {}
    for block in blocks:
        roles |= dict.fromkeys(range(block.start - prompt, block.end - prompt), "accepted")
        roles[block.end - prompt] = own[block.ending]
    return roles


def _one_choice(attempts: Sequence[Attempt]) -> bool:
    """Whether most rows allow a single token, so that to fit one says something."""
    rows = [each.rows.possible.sum(-1) for each in attempts if each.output.tokens]
    return bool(np.median(np.concatenate(rows)) == 1)
