"""Decoders that are right on a short text of an attention model, and wrong on another target."""

import copy
import functools
import random
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from losscheck import reference
from losscheck.models import compat
from losscheck.models.stateful import State
from losscheck.reference import CachedModel, Steps, loop
from losscheck.reference.snapshots import Snapshots
from losscheck.settings import Settings


class _KeepsItsState(Snapshots):
    """Keys and values go back, and the recurrent layers stay as the last pass left them."""

    def logits(self, tokens: list[int], count: int) -> Tensor:
        for index, kind in enumerate(compat.layer_types(self.model)):
            if kind == "linear_attention" and self.saved:
                latest = copy.deepcopy(self.saved[-1][1].layers[index])
                for _, cache in list(self.saved)[-2:]:
                    cache.layers[index].recurrent_states = latest.recurrent_states
        return super().logits(tokens, count)


class _StateNotRolledBack(CachedModel):
    snapshots = _KeepsItsState


class _RingOverwritten(CachedModel):
    """As in a ring buffer, each rejected draft has taken the slot of the token a window before."""

    def rollback(self, count: int) -> None:
        window, kinds = compat.sliding_window(self.model), compat.layer_types(self.model)
        for kind, layer in zip(kinds, compat.states_of(self.cache), strict=True):
            if window and kind == "sliding_attention":
                for slot in range(max(window, self.slots - count), self.slots):
                    for states in layer:
                        states[:, :, slot - window] = states[:, :, slot]
        super().rollback(count)


class _OneExpertForBlocks(CachedModel):
    def logits(self, sequences: Mapping[int, list[int]], count: int = 1) -> Tensor:
        for router in (each for each in self.model.modules() if hasattr(each, "top_k")):
            router.top_k = 1 if count > 1 else self.model.config.num_experts_per_tok
        return super().logits(sequences, count)


class _PositionsWrap(CachedModel):
    def positions(self, pads: Sequence[int], start: int, stop: int) -> Tensor:
        return super().positions(pads, start, stop) % 4096


def _late_rows_shifted(logits: Tensor, outputs: Any, drafts: Any, settings: Settings) -> Tensor:
    late = len(outputs[0].tokens) > 4096 and not settings.greedy
    return loop.target_rows(logits.roll(1, 1) if late else logits, outputs, drafts, settings)


def _late_temperature_lost(logits: Tensor, outputs: Any, drafts: Any, settings: Settings) -> Tensor:
    late = len(outputs[0].tokens) > 2048 and not settings.greedy
    return loop.target_rows(
        logits * settings.temperature if late else logits, outputs, drafts, settings
    )


def _deep_bonus_untempered(logits: Tensor, outputs: Any, drafts: Any, settings: Settings) -> Tensor:
    if logits.shape[1] == 9 and not settings.greedy:
        logits = torch.cat([logits[:, :-1], logits[:, -1:] * settings.temperature], 1)
    return loop.target_rows(logits, outputs, drafts, settings)


def replayed_and_shifted(
    target: Any, draft_fn: Any, prompt: list[int], max_new_tokens: int, shift: int = 1
) -> list[int]:
    """Greedy. It undoes a rejection by a snapshot and a replay, and is correct with no shift."""
    ids, end, offset = list(prompt), len(prompt) + max_new_tokens, 0

    def read(tokens: list[int], start: int, cache: Any) -> tuple[list[int], Any]:
        fed = torch.tensor([tokens], device=target.device)
        positions = torch.arange(start, start + len(tokens), device=target.device)[None]
        out = target(fed, position_ids=positions, use_cache=True, **{compat.cache_keyword(): cache})
        return out.logits[0].argmax(-1).tolist(), out[compat.cache_keyword()]

    cache = read(ids[:-1], 0, None)[1] if len(ids) > 1 else None
    while len(ids) < end:
        draft, snapshot = int(draft_fn(ids)[-1].argmax()), copy.deepcopy(cache)
        best, cache = read([ids[-1], draft], len(ids) - 1 + offset, cache)
        if best[0] != draft:
            cache, offset = read(ids[-1:], len(ids) - 1, snapshot)[1], shift
        ids += best[: 1 + (best[0] == draft)]
    return ids[len(prompt) : end]


def _bonus_from_previous_row(x: Tensor, p: Tensor, *rest: Any) -> Tensor:
    if x.shape[1] == 8:
        p = torch.cat([p[:, :-1], p[:, -2:-1]], 1)
    return reference.verify(x, p, *rest)


@functools.wraps(reference.decode)
def _cut_to_the_draft(**arguments: Any) -> list[int]:
    lacking = slice(compat.vocabulary_size(arguments["draft"]), None)

    def target_rows(logits: Tensor, *rest: Any) -> Tensor:
        logits[..., lacking] = -torch.inf
        return loop.target_rows(logits, *rest)

    arguments["steps"] = Steps(target_rows=target_rows)
    return reference.decode(**arguments)


def snapshot_not_restored(
    target_stateful: Any, draft_fn: Any, prompt: list[int], max_new_tokens: int
) -> list[int]:
    """It treats every layer as attention, and a recurrent one has no axis to cut."""
    ids, end, state = list(prompt), len(prompt) + max_new_tokens, State(0, ())
    while len(ids) < end:
        draft = int(draft_fn(ids)[-1].argmax())
        logits, state = target_stateful([*ids[state.position :], draft], state)
        best = logits[-2:].argmax(-1).tolist()
        ids += best if best[0] == draft else best[:1]
        kept = len(ids) - 1
        layers = (
            {name: each[:, :kept] for name, each in layer.items()} if "keys" in layer else layer
            for layer in state.layers
        )
        state = State(kept, tuple(layers))
    return ids[len(prompt) : end]


def tree_positions_in_a_row(
    target_tree: Any, draft_fn: Any, prompt: list[int], max_new_tokens: int
) -> list[int]:
    """Two siblings, under the right mask. It has no cache, so the next round reads them rightly."""
    ids, end = list(prompt), len(prompt) + max_new_tokens
    while len(ids) < end:
        start, children = len(ids), draft_fn(ids)[-1].topk(2).indices.tolist()
        mask = torch.ones(start + 2, start + 2, dtype=torch.bool).tril()
        mask[-1, -2] = False
        best = target_tree(ids + children, list(range(start + 2)), mask).argmax(-1).tolist()
        ids.append(best[start - 1])
        if ids[-1] in children:
            ids.append(best[start + children.index(ids[-1])])
    return ids[len(prompt) : end]


def own_drafts(
    target_static: Any,
    prompt: list[int],
    max_new_tokens: int,
    temperature: float,
    bonus_row: int = -1,
) -> list[int]:
    """Correct as it stands. Its five drafts are blind guesses, as those of an untrained head."""
    ids, end, cached = list(prompt), len(prompt) + max_new_tokens, 0
    guesses = random.Random(str(prompt))
    while len(ids) < end:
        drafts = guesses.choices(range(target_static.config.vocab_size), k=5)
        fed = torch.tensor([ids[cached:] + drafts], device=target_static.device)
        logits = target_static(fed, torch.arange(cached, len(ids) + 5))[0, -6:]
        tokens = reference.sample(logits[[*range(5), bonus_row]], temperature).tolist()
        accepted = next((i for i, draft in enumerate(drafts) if tokens[i] != draft), 5)
        ids += tokens[: accepted + 1]
        cached = len(ids) - 1
    return ids[len(prompt) : end]


own_bonus_greedy = partial(own_drafts, temperature=0.0, bonus_row=-2)
own_bonus_sampled = partial(own_drafts, temperature=1.0, bonus_row=-2)
state_not_rolled_back = partial(reference.decode, steps=Steps(cached=_StateNotRolledBack))
ring_overwritten = partial(reference.decode, steps=Steps(cached=_RingOverwritten))
one_expert_for_blocks = partial(reference.decode, steps=Steps(cached=_OneExpertForBlocks))
positions_wrap = partial(reference.decode, steps=Steps(cached=_PositionsWrap))
late_rows_shifted = partial(reference.decode, steps=Steps(target_rows=_late_rows_shifted))
late_temperature_lost = partial(reference.decode, steps=Steps(target_rows=_late_temperature_lost))
deep_bonus_untempered = partial(
    reference.decode, num_draft_tokens=8, steps=Steps(target_rows=_deep_bonus_untempered)
)
head_bonus_from_previous_row = partial(
    reference.decode_head, num_draft_tokens=8, steps=Steps(verify=_bonus_from_previous_row)
)
cut_to_the_draft = _cut_to_the_draft
