"""Decoders with one wrong step in the loop around a correct verifier."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from losscheck import reference
from losscheck.faults import verifiers
from losscheck.reference import CachedModel, ModelDrafter, Output, Steps, loop
from losscheck.reference.sampling import best, draw
from losscheck.reference.verifiers import assemble, chance, leading, residual, row_at
from losscheck.settings import Settings, process_logits


def _with(decode: Callable[..., Any] = reference.decode, **steps: Any) -> Callable[..., Any]:
    return partial(decode, steps=Steps(**steps))


def _changing(change: Callable[[dict[str, Any]], dict[str, Any]]) -> Callable[..., list[int]]:
    """The reference, given other arguments than it was called with."""

    @functools.wraps(reference.decode)
    def decode(**arguments: Any) -> list[int]:
        return reference.decode(**arguments | change(arguments))

    return decode


class _ArgmaxDrafts(ModelDrafter):
    def choose(self, logits: Tensor, settings: Settings, generator: Any) -> tuple[Tensor, Tensor]:
        return best(logits), logits.softmax(-1)


class _UnfilteredQ(ModelDrafter):
    def __call__(self, outputs: Any, lengths: Any, settings: Settings, generator: Any) -> Any:
        self.filter = Settings(top_k=settings.top_k)
        return super().__call__(outputs, lengths, dataclasses.replace(settings, top_k=0), generator)

    def choose(self, logits: Tensor, settings: Settings, generator: Any) -> tuple[Tensor, Tensor]:
        tokens, _ = super().choose(process_logits(logits, self.filter), settings, generator)
        return tokens, logits.softmax(-1)


def _shared_gumbel(arguments: dict[str, Any]) -> dict[str, Any]:
    """The draw after a rejection reuses the noise that chose the rejected draft."""
    noises: list[Tensor] = []

    class Drafter(ModelDrafter):
        def choose(self, logits: Tensor, settings: Settings, generator: Any) -> Any:
            noises.append(torch.empty_like(logits).exponential_(generator=generator))
            q = logits.softmax(-1)
            return best(logits if settings.greedy else q / noises[-1]), q

    def verify(x: Tensor, p: Tensor, q: Any, lengths: Any, generator: Any, greedy: bool) -> Tensor:
        block = reference.verify(x, p, q, lengths, generator, greedy)
        n = (block >= 0).sum(-1) - 1
        if not greedy and int(n) < x.shape[1]:
            noise = noises[len(noises) - x.shape[1] + int(n)]
            block = assemble(x, n, best(residual(row_at(p, n), row_at(q, n)) / noise))
        return block

    return {"steps": Steps(drafter=Drafter, verify=verify)}


def _argmax_verifier(
    x: Tensor, p: Tensor, q: Any, lengths: Any, generator: Any, greedy: bool
) -> Tensor:
    return reference.verify(x, p, q, lengths, generator, greedy or x.shape[1] > 0)


def _ratio_test_when_greedy(
    x: Tensor, p: Tensor, q: Any, lengths: Any, generator: Generator | None, greedy: bool
) -> Tensor:
    if not greedy:
        return reference.verify(x, p, q, lengths, generator)
    u = torch.rand(x.shape, generator=generator, device=x.device)
    n = leading(u < chance(p.softmax(-1), x), lengths)
    return assemble(x, n, best(row_at(p, n)))


def _first_draft_unverified(x: Tensor, p: Tensor, q: Any, lengths: Any, *rest: Any) -> Tensor:
    if x.shape[1] == 0:
        return reference.verify(x, p, q, lengths, *rest)
    later = reference.verify(x[:, 1:], p[:, 1:], None if q is None else q[:, 1:], lengths, *rest)
    return torch.cat([x[:, :1], later], 1)


def _verifying_without(**off: Any) -> Callable[..., Any]:
    def target_rows(logits: Tensor, outputs: Any, drafts: Any, settings: Settings) -> Tensor:
        changed = settings if settings.greedy else dataclasses.replace(settings, **off)
        return loop.target_rows(logits, outputs, drafts, changed)

    return _with(target_rows=target_rows)


def _counts_rejected_drafts(arguments: dict[str, Any]) -> dict[str, Any]:
    rejected: list[int] = []
    last: list[tuple[int, list[int]]] = []

    def target_rows(logits: Tensor, outputs: Any, drafts: Any, settings: Settings) -> Tensor:
        (output,) = outputs
        for start, draft in last:
            rejected.extend(draft[len(output.tokens) - start - 1 :])
        last[:] = [(len(output.tokens), drafts[0])]
        seen = dataclasses.replace(output, tokens=[*rejected, *output.tokens])
        return loop.target_rows(logits, [seen], drafts, settings)

    return {"steps": Steps(target_rows=target_rows)}


class _NoRollback(CachedModel):
    def rollback(self, count: int) -> None:
        """Rejected drafts stay in the cache."""


class _OnePositionAStep(CachedModel):
    """After the prompt, positions advance by one for each pass, however many tokens it added."""

    next_position = 0

    def positions(self, pads: Sequence[int], start: int, stop: int) -> Tensor:
        first = min(start, self.next_position + 1) if start else 0
        self.next_position = first if start else stop
        return super().positions(pads, first, first + stop - start)


class _PaddingCounted(CachedModel):
    """After the prompt, every row takes its position from the length of the padded cache."""

    def positions(self, pads: Sequence[int], start: int, stop: int) -> Tensor:
        return super().positions([0] * len(pads) if start else pads, start, stop)


def _stop_at_end_of_block(output: Output, block: list[int], settings: Settings) -> None:
    output.tokens.extend(block)
    output.stopped = settings.ends(output.tokens)


def _resample_from_p(
    x: Tensor, p: Tensor, q: Any, lengths: Any, generator: Any, greedy: bool
) -> Tensor:
    if greedy or q is None:
        return reference.verify(x, p, q, lengths, generator, greedy)
    u = torch.rand(x.shape, generator=generator, device=x.device)
    n = leading(u * chance(q, x) < chance(p, x), lengths)
    return assemble(x, n, draw(row_at(p, n), generator))


def _last_row_from_p(x: Tensor, *rest: Any) -> Tensor:
    blocks = reference.verify(x, *rest)
    return blocks if len(x) < 3 else torch.cat([blocks[:-1], _resample_from_p(x, *rest)[-1:]])


def _four_coins(x: Tensor, p: Tensor, q: Any, lengths: Any, generator: Any, greedy: bool) -> Tensor:
    if greedy or q is None:
        return reference.verify(x, p, q, lengths, generator, greedy)
    return verifiers.ring_of_coins(x, q, p, generator)


def _short_memory(logits: Tensor, outputs: Any, drafts: Any, settings: Settings) -> Tensor:
    recent = [dataclasses.replace(each, tokens=each.tokens[-64:]) for each in outputs]
    return loop.target_rows(logits, recent, drafts, settings)


def _without_backtracking(output: Output, block: list[int], settings: Settings) -> None:
    """After a mismatch, a stop sequence is matched again from its first token only."""

    def matched(stop: Sequence[int]) -> bool:
        held = 0
        for token in output.tokens:
            held = held + 1 if stop[held] == token else int(stop[0] == token)
        return held == len(stop)

    for token in block:
        output.tokens.append(token)
        if token in settings.eos_token_ids or any(map(matched, settings.stop_sequences)):
            output.stopped = True
            return


def _seams_lost(prompt: list[int]) -> list[int]:
    return [token for index, token in enumerate(prompt[:-1]) if index % 64 != 63] + prompt[-1:]


resample_from_p = _with(verify=_resample_from_p)
last_row_resamples_from_p = _with(reference.decode_batch, verify=_last_row_from_p)
ring_of_coins = _with(verify=_four_coins)
penalty_window = _with(target_rows=_short_memory)
stop_without_backtracking = _with(extend=_without_backtracking)
chunked_prefill = _changing(lambda given: {"prompt": _seams_lost(given["prompt"])})
lone_token_doubled = _changing(
    lambda given: {"prompt": given["prompt"] * (2 if len(given["prompt"]) == 1 else 1)}
)
top_k_capped = _changing(lambda given: {"top_k": min(given["top_k"], 1024)})
argmax_drafts = _with(drafter=_ArgmaxDrafts)
unfiltered_q = _with(drafter=_UnfilteredQ)
shared_gumbel = _changing(_shared_gumbel)
argmax_verifier = _with(verify=_argmax_verifier)
ratio_test_when_greedy = _with(verify=_ratio_test_when_greedy)
temperature_ignored = _verifying_without(temperature=1.0)
penalty_ignored = _verifying_without(repetition_penalty=1.0)
counts_rejected_drafts = _changing(_counts_rejected_drafts)
first_draft_unverified = _with(verify=_first_draft_unverified)
no_rollback = _with(cached=_NoRollback)
one_position_a_step = _with(cached=_OnePositionAStep)
padding_counted = _with(reference.decode_batch, cached=_PaddingCounted)
stop_at_end_of_block = _with(extend=_stop_at_end_of_block)
draft_not_capped = _with(room=lambda output, max_new_tokens: max_new_tokens)
hidden_top_k = _changing(lambda given: {"top_k": given["top_k"] or 50})
seed_ignored = _changing(lambda given: {"seed": None})
one_unseeded_stream = _changing(
    lambda given: {"seed": 42 if given["seed"] is None else given["seed"]}
)
tiny_temperature = _changing(lambda given: {"temperature": given["temperature"] or 1e-6})
