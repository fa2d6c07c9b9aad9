"""Faults that the causes were not developed on, each with all that may truly be said of it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from losscheck import reference
from losscheck.reference import CachedModel, Output, Steps, loop
from losscheck.reference.verifiers import assemble, leading, row_at
from losscheck.settings import Settings


class Unseen(NamedTuple):
    mechanism: str
    subject: Callable[..., Any]
    caught_by: str
    true: Sequence[str]  # patterns
    options: Mapping[str, Any] = {}


def _with(decode: Callable[..., Any] = reference.decode, **steps: Any) -> Callable[..., Any]:
    return partial(decode, steps=Steps(**steps))


def _given(name: str, change: Callable[[Any], Any]) -> Callable[..., Any]:
    @functools.wraps(reference.decode)
    def decode(**arguments: Any) -> list[int]:
        return reference.decode(**arguments | {name: change(arguments[name])})

    return decode


def _cropping(change: Callable[[int], int]) -> Callable[..., Any]:
    class Cache(CachedModel):
        def rollback(self, count: int) -> None:
            super().rollback(count and change(count))

    return _with(cached=Cache)


def _placing(change: Callable[[Tensor, int], Tensor]) -> Callable[..., Any]:
    class Cache(CachedModel):
        def positions(self, pads: Sequence[int], start: int, stop: int) -> Tensor:
            return change(super().positions(pads, start, stop), start)

    return _with(cached=Cache)


class _Unmasked(CachedModel):
    def _mask(self, pads: list[int], slots: int) -> Tensor:
        return torch.ones(len(pads), slots, dtype=torch.long)


def _greedily(choose: Callable[[Tensor, Tensor], tuple[Tensor, int]]) -> Callable[..., Any]:
    """`choose` gives the drafts to accept, and how far the last token's row is off."""

    def verify(x: Tensor, p: Tensor, q: Any, lengths: Any, generator: Any, greedy: bool) -> Tensor:
        if not greedy:
            return reference.verify(x, p, q, lengths, generator)
        accepted, offset = choose(x, p[:, :-1])
        n = leading(accepted, lengths)
        return assemble(x, n, row_at(p, (n + offset).clamp(max=x.shape[1])).argmax(-1))

    return _with(verify=verify)


def _tree(causal: bool, in_a_row: bool) -> Callable[..., list[int]]:
    def decode(target_tree: Any, draft_fn: Any, prompt: list[int], max_new_tokens: int) -> Any:
        ids, end = list(prompt), len(prompt) + max_new_tokens
        while len(ids) < end:
            start, children = len(ids), draft_fn(ids)[-1].topk(2).indices.tolist()
            mask = torch.ones(start + 2, start + 2, dtype=torch.bool).tril()
            mask[-1, -2] = causal
            positions = [*range(start + 1), start + in_a_row]
            best = target_tree(ids + children, positions, mask).argmax(-1).tolist()
            ids.append(best[start - 1])
            if ids[-1] in children:
                ids.append(best[start + children.index(ids[-1])])
        return ids[len(prompt) : end]

    return decode


def _feeds_the_rejected_draft(
    target_static: Any, draft_fn: Any, prompt: list[int], max_new_tokens: int
) -> list[int]:
    ids, fed, start = list(prompt), list(prompt), 0
    while len(ids) < len(prompt) + max_new_tokens:
        draft = int(draft_fn(ids)[-1].argmax())
        x = torch.tensor([[*fed[start:], draft]])
        best = target_static(x, torch.arange(start, len(fed) + 1))[0, -2:].argmax(-1).tolist()
        ids += best if best[0] == draft else best[:1]
        fed += best if best[0] == draft else [draft]
        start = len(fed) - 1
    return ids[len(prompt) :][:max_new_tokens]


def _bonus_without_min_p(logits: Tensor, outputs: Any, drafts: Any, settings: Settings) -> Tensor:
    rows = loop.target_rows(logits, outputs, drafts, settings)
    bare = loop.target_rows(logits, outputs, drafts, dataclasses.replace(settings, min_p=0.0))
    return torch.cat([rows[:, :-1], bare[:, -1:]], 1)


def _stops_within_a_block(output: Output, block: list[int], settings: Settings) -> None:
    for count, token in enumerate(block, 1):
        output.tokens.append(token)
        if settings.ends(block[:count]):
            output.stopped = True
            return


_GREEDY, _LONG = "greedy[greedy]", "greedy[long prompts]"
_ACCEPTED, _WHEN_GREEDY = "rules out are accepted", "only with greedy requests"

UNSEEN = {
    "crops_too_much": Unseen(
        "A rollback drops one accepted token too",
        _cropping(lambda count: count + 1),
        _GREEDY,
        ["lacked 1 token"],
    ),
    "crops_too_little": Unseen(
        "A rollback leaves the first rejected draft",
        _cropping(lambda count: count - 1),
        _GREEDY,
        ["still held 1 rejected draft"],
    ),
    "crops_at_most_four": Unseen(
        "A rollback drops no more than four drafts",
        _cropping(lambda count: min(count, 4)),
        _GREEDY,
        [r"still held \d rejected", "num_draft_tokens of 5 or more"],
    ),
    "positions_from_one": Unseen(
        "After the first pass, positions count from 1",
        _placing(lambda positions, start: positions + (start > 0)),
        "distribution[plain]",
        ["positions are 1 too high"],
    ),
    "positions_restart": Unseen(
        "Each pass counts its positions from 0",
        _placing(lambda positions, start: positions - start),
        _GREEDY,
        [r"positions are \d+ too low"],
    ),
    "positions_clamped": Unseen(
        "Positions stop at 127",
        _placing(lambda positions, start: positions.clamp(max=127)),
        _LONG,
        [r"positions are \d+ too low", "past 12[0-9] tokens of prompt and output"],
    ),
    "prompt_truncated": Unseen(
        "Only the last 100 tokens of the prompt are kept",
        _given("prompt", lambda prompt: prompt[-100:]),
        _LONG,
        [r"did not see \d+ tokens? of the prompt", "past 100 prompt tokens"],
    ),
    "last_token_twice": Unseen(
        "The prompt's last token is fed twice",
        _given("prompt", lambda prompt: prompt + prompt[-1:]),
        _GREEDY,
        ["1 token twice", "1 token more than the text"],
    ),
    "padding_unmasked": Unseen(
        "Left padding is attended to",
        _with(reference.decode_batch, cached=_Unmasked),
        "batching[greedy ragged batch]",
        ["of padding", "more than the text", "2 or more requests", "differ in length"],
    ),
    "tree_with_causal_mask": Unseen(
        "A node sees its elder sibling", _tree(True, False), _GREEDY, ["mask let"], {"greedy": True}
    ),
    "tree_positions_in_a_row": Unseen(
        "Siblings get successive positions",
        _tree(False, True),
        _GREEDY,
        ["positions are 1 too high"],
        {"greedy": True},
    ),
    "feeds_the_rejected_draft": Unseen(
        "The rejected draft is fed, and not its replacement",
        _feeds_the_rejected_draft,
        _GREEDY,
        ["saw the rejected draft", "in place of"],
        {"greedy": True},
    ),
    "replacement_from_next_row": Unseen(
        "A greedy rejection takes the best token of the next row",
        _greedily(lambda x, p: (x == p.argmax(-1), 1)),
        _GREEDY,
        [r"replaces a rejected draft is wrong\.?$", _WHEN_GREEDY],
    ),
    "second_best_accepted": Unseen(
        "A greedy draft is accepted if it is among the two best",
        _greedily(lambda x, p: ((x[..., None] == p.topk(2).indices).any(-1), 0)),
        _GREEDY,
        [_ACCEPTED + r"\.?$", _WHEN_GREEDY],
    ),
    "third_draft_unverified": Unseen(
        "The third greedy draft is always accepted",
        _greedily(lambda x, p: ((x == p.argmax(-1)) | (torch.arange(x.shape[1]) == 2), 0)),
        _GREEDY,
        [_ACCEPTED + r"\.?$", _WHEN_GREEDY, "num_draft_tokens of 3 or more"],
    ),
    "bonus_without_min_p": Unseen(
        "min_p is not applied to the bonus token",
        _with(target_rows=_bonus_without_min_p),
        "distribution[min_p]",
        ["only with min_p", "min_p is ignored", "bonus"],
    ),
    "top_p_squared": Unseen(
        "top_p is applied twice over",
        _given("top_p", lambda top_p: top_p**2),
        "distribution[top_p]",
        ["only with top_p"],
    ),
    "first_eos_only": Unseen(
        "Only the first of several EOS ids stops",
        _given("eos_token_ids", lambda ids: ids[:1]),
        "stopping[stops]",
        ["only with eos_token_ids"],
    ),
    "stops_within_a_block": Unseen(
        "A stop sequence is matched within one block only",
        _with(extend=_stops_within_a_block),
        "stopping[stops]",
        ["spans two blocks", "only with stop_sequences"],
    ),
    "one_token_more": Unseen(
        "The budget is off by one",
        _given("max_new_tokens", lambda budget: budget + 1),
        "length[budgets]",
        ["1 over its budget"],
    ),
}
