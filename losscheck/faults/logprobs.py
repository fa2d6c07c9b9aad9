"""Correct reporting of logprobs, ranks and bytes, and the faults planted in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from losscheck.faults.transcripts import record
from losscheck.judges.logprobs.ranking import Convention
from losscheck.settings import Settings, contexts_along, process_logits
from losscheck.transcript import Generation

RankFunction = Callable[[Tensor, Tensor], Tensor]


def rank_greater(logprobs: Tensor, token_ids: Tensor) -> Tensor:
    return (logprobs > logprobs.gather(-1, token_ids[:, None])).sum(-1) + 1


def rank_at_least(logprobs: Tensor, token_ids: Tensor) -> Tensor:
    return (logprobs >= logprobs.gather(-1, token_ids[:, None])).sum(-1)


def rank_by_sorting(logprobs: Tensor, token_ids: Tensor) -> Tensor:
    order = logprobs.argsort(dim=-1, descending=True, stable=True)
    return (order == token_ids[:, None]).int().argmax(-1) + 1


CORRECT_RANKS: dict[Convention, RankFunction] = {
    Convention(">", 1): rank_greater,
    Convention(">=", 1): rank_at_least,
    Convention("sort position", 1): rank_by_sorting,
}


def rank_depends_on_batch_size(logprobs: Tensor, token_ids: Tensor) -> Tensor:
    return (rank_greater if len(logprobs) == 1 else rank_at_least)(logprobs, token_ids)


def rank_depends_on_row(logprobs: Tensor, token_ids: Tensor) -> Tensor:
    odd = torch.arange(len(logprobs), device=logprobs.device) % 2 == 1
    return torch.where(odd, rank_greater(logprobs, token_ids), rank_at_least(logprobs, token_ids))


def rank_in_bfloat16(logprobs: Tensor, token_ids: Tensor) -> Tensor:
    return rank_greater(logprobs.bfloat16(), token_ids)


def rank_of_probabilities(logprobs: Tensor, token_ids: Tensor) -> Tensor:
    return rank_greater(logprobs.exp(), token_ids)


def rank_overflows(logprobs: Tensor, token_ids: Tensor) -> Tensor:
    return rank_greater(logprobs, token_ids).to(torch.int16)


def rank_skips_the_last_block(logprobs: Tensor, token_ids: Tensor) -> Tensor:
    whole = logprobs.shape[-1] // 1024 * 1024 or None
    return (logprobs > logprobs.gather(-1, token_ids[:, None]))[:, :whole].sum(-1) + 1


def rank_counts_distinct_values(logprobs: Tensor, token_ids: Tensor) -> Tensor:
    rows = zip(logprobs, token_ids, strict=True)
    return torch.stack([(row.unique() >= row[token]).sum() for row, token in rows])


RANK_FAULTS: dict[str, RankFunction] = {
    "> for one row, >= for a batch": rank_depends_on_batch_size,
    "> and >= on alternate rows": rank_depends_on_row,
    "compares in bfloat16": rank_in_bfloat16,
    "compares probabilities, which underflow": rank_of_probabilities,
    "counts in 16 bits": rank_overflows,
    "skips the vocabulary's last block": rank_skips_the_last_block,
    "counts distinct values": rank_counts_distinct_values,
}


@dataclass(frozen=True)
class Reporter:
    """Adds logprobs, alternatives and ranks to a generation, from a model's logits."""

    model: Any
    convention: str = "raw"
    alternatives: int = 5
    rank: RankFunction = rank_at_least

    @torch.no_grad()
    def __call__(self, generation: Generation) -> Generation:
        prompt, tokens = generation.prompt_token_ids or [], generation.token_ids or []
        ids = torch.tensor([*prompt, *tokens], device=self.model.device)
        logits = self.model(ids[None, :-1]).logits[0].float()
        echoed = logits.log_softmax(-1).gather(-1, ids[1:, None])[: len(prompt) - 1, 0]
        rows = process_logits(
            logits[len(prompt) - 1 :], self._steps(generation), contexts_along(prompt, tokens)
        ).log_softmax(-1)
        chosen = ids[len(prompt) :]
        values, best = rows.sort(descending=True, stable=True)
        listed = zip(
            *(part[:, : self.alternatives].tolist() for part in (best, values)), strict=True
        )
        reported = {
            "logprobs": rows.gather(-1, chosen[:, None])[:, 0].tolist(),
            "top_logprobs": [dict(zip(*entry, strict=True)) for entry in listed],
            "ranks": self.rank(rows, chosen).tolist(),
            "prompt_logprobs": [None, *echoed.tolist()],
        }
        return generation.model_copy(update=reported)

    def _steps(self, generation: Generation) -> Settings:
        stated = Settings.from_mapping(generation.settings)
        unfiltered = replace(stated, top_k=0, top_p=1.0, min_p=0.0)
        return {"raw": Settings(), "tempered": unfiltered, "processed": stated}[self.convention]


Lines = Sequence[Generation]
Fault = Callable[[Reporter, Lines], list[Generation]]


def mixed_batch(model: Any) -> list[Generation]:
    """Sampled and greedy lines in turn, from a toy model with at least 8 tokens."""
    prompts = [[first, 3, 5] for first in range(8)]
    sampled = record(model, Settings(temperature=0.7, top_p=0.9), prompts=prompts[:4], length=20)
    greedy = record(model, Settings(temperature=0.0), prompts=prompts[4:], length=20)
    return [line for pair in zip(sampled, greedy, strict=True) for line in pair]


def correct(report: Reporter, lines: Lines) -> list[Generation]:
    return [report(line) for line in lines]


def ranks_differ_between_paths(report: Reporter, lines: Lines) -> list[Generation]:
    """Needs a model with ties."""
    paths = report, replace(report, rank=rank_greater)
    return [paths[number // 2 % 2](line) for number, line in enumerate(lines)]


def placeholder_zeros(report: Reporter, lines: Lines) -> list[Generation]:
    """Three tokens in four were speculated."""
    return [
        _edited(
            line,
            logprobs=lambda values: [0.0 if i % 4 else x for i, x in enumerate(values)],
            top_logprobs=lambda lists: [{} if i % 4 else x for i, x in enumerate(lists)],
        )
        for line in correct(report, lines)
    ]


def shifted(report: Reporter, lines: Lines) -> list[Generation]:
    def late(entries: list[Any]) -> list[Any]:
        return [entries[0], *entries[:-1]]

    return [_edited(line, logprobs=late, top_logprobs=late) for line in correct(report, lines)]


def swapped_rows(report: Reporter, lines: Lines) -> list[Generation]:
    """Neighbours in the batch get each other's values. Needs an even number of equal lines."""
    done = correct(report, lines)
    names = ("logprobs", "top_logprobs")
    return [
        line.model_copy(update={name: getattr(done[number ^ 1], name) for name in names})
        for number, line in enumerate(done)
    ]


def best_token_unlisted(report: Reporter, lines: Lines) -> list[Generation]:
    """The lists start at the second-best token."""
    return [
        _edited(line, top_logprobs=lambda lists: [dict(list(x.items())[1:]) for x in lists])
        for line in correct(report, lines)
    ]


def tempered_on_some_rows(report: Reporter, lines: Lines) -> list[Generation]:
    paths = report, replace(report, convention="tempered")
    return [paths[number % 3 == 0](line) for number, line in enumerate(lines)]


def tempered_on_all_rows(report: Reporter, lines: Lines) -> list[Generation]:
    """A fault only where raw logprobs are claimed."""
    return correct(replace(report, convention="tempered"), lines)


def wrong_prompt_logprobs(report: Reporter, lines: Lines) -> list[Generation]:
    return [
        _edited(line, prompt_logprobs=lambda values: [None, *values[:0:-1]])
        for line in correct(report, lines)
    ]


def spelled(generation: Generation) -> Generation:
    """With text and bytes: each token spells one byte of a text full of two-byte characters."""
    data = ("né à Nîmes. " * len(generation.token_ids or ())).encode()
    data = data[: len(generation.token_ids or ())]
    update = {"token_bytes": [[byte] for byte in data], "text": data.decode(errors="replace")}
    return generation.model_copy(update=update)


def ids_overrun_the_stop(report: Reporter, lines: Lines) -> list[Generation]:
    return [
        _edited(
            spelled(line),
            text=lambda text: text.split("mes")[0],
            settings=lambda s: s | {"stop": ["mes"]},
        )
        for line in correct(report, lines)
    ]


def partial_characters_lose_bytes(report: Reporter, lines: Lines) -> list[Generation]:
    def decoded_alone(pieces: list[list[int]]) -> list[list[int]]:
        return [list(bytes(piece).decode(errors="replace").encode()) for piece in pieces]

    return [_edited(spelled(line), token_bytes=decoded_alone) for line in correct(report, lines)]


def _edited(line: Generation, **edits: Callable[[Any], Any]) -> Generation:
    return line.model_copy(update={name: edit(getattr(line, name)) for name, edit in edits.items()})


LOGPROB_FAULTS: dict[str, Fault] = {
    "rank counts > on one path and >= on the other": ranks_differ_between_paths,
    "speculated tokens report logprob 0.0": placeholder_zeros,
    "logprobs shifted by a position": shifted,
    "logprobs swapped between greedy and sampled rows": swapped_rows,
    "top logprobs leave out the best token": best_token_unlisted,
    "raw logprobs taken after temperature on some rows": tempered_on_some_rows,
    "raw logprobs taken after temperature on all rows": tempered_on_all_rows,
    "prompt logprobs wrong while the text is right": wrong_prompt_logprobs,
    "text cut at a stop string, ids and logprobs not": ids_overrun_the_stop,
    "partial UTF-8 tokens get wrong bytes": partial_characters_lose_bytes,
}
