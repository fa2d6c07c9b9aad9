"""Scoring lines with the target, its low-precision copy and the draft, in blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.contexts import RowContexts, Span, by_turn
from losscheck.errors import UsageError
from losscheck.judges.sampled.lines import Line
from losscheck.models.loading import require_fit, vocabulary_size
from losscheck.models.padding import fitted, readable
from losscheck.models.scoring import score
from losscheck.settings import Settings

# Logits in a chunk from the model's head, which is fastest on many rows at once, and in a block,
# whose dozen working copies should stay in a CPU's cache.
_CHUNK_LOGITS = 2**24
_CPU_CHUNK_ROWS = 192  # more are hardly faster there, and each model holds two chunks at a time
_CPU_BLOCK_LOGITS = 2**21
_MOST_ROWS = 1024

Place = tuple[Line, int]


@dataclass(frozen=True)
class JudgeModels:
    target: Any
    low_precision: Any = None  # the target in the subject's precision
    draft: Any = None


@dataclass(frozen=True)
class ScoredBlock:
    """Rows of logits `[T, V]`, and the token of a line that each one led to."""

    places: Sequence[Place]
    target: Tensor
    low_precision: Tensor | None = None
    draft: Tensor | None = None

    @property
    def settings(self) -> Settings:
        return self.places[0][0].settings

    @cached_property
    def tokens(self) -> Tensor:
        """`[T, 1]`, ready for `gather`."""
        ids = np.array([line.tokens[index] for line, index in self.places])
        return torch.from_numpy(ids[:, None]).to(self.target.device)

    @cached_property
    def fresh(self) -> NDArray[np.bool_]:
        return np.array([line.fresh[index] for line, index in self.places])

    @cached_property
    def contexts(self) -> RowContexts:
        spans: list[Span] = []
        # A run's rows are of one line, with no masked token between them.
        for _, run in groupby(
            enumerate(self.places), lambda row: (id(row[1][0]), row[1][1] - row[0])
        ):
            rows = [place for _, place in run]
            line, at = rows[0]
            spans += by_turn(Span(line.prompt, line.tokens, at, at + len(rows)), line.turns)
        return RowContexts(spans)


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    array = tensor.cpu().numpy()
    return array.astype(np.float64) if tensor.is_floating_point() else array


def scored_blocks(models: JudgeModels, lines: Sequence[Line]) -> Iterator[ScoredBlock]:
    """Each line's sampled tokens, in order. A block's lines are all judged alike."""
    try:
        yield from _blocks(models, lines)
    except UsageError:  # say it again with the line's own number
        for line in lines:
            name = f"generation {line.number + 1}"
            require_fit(models.target.config, line.prompt, line.tokens, name)
            if models.draft is not None:
                require_fit(models.draft.config, *_for_draft(models, [line])[0], name)
        raise


def _blocks(models: JudgeModels, lines: Sequence[Line]) -> Iterator[ScoredBlock]:
    present = {name: model for name, model in vars(models).items() if model is not None}
    kinds = {id(line): (line.trust, line.skip_reason or "", _shaping(line)) for line in lines}
    lines = sorted(lines, key=lambda line: kinds[id(line)])
    width = vocabulary_size(models.target.config)
    budget = _CPU_BLOCK_LOGITS if models.target.device.type == "cpu" else _CHUNK_LOGITS
    size = min(_MOST_ROWS, max(1, budget // width))
    sequences = [(line.prompt, line.tokens) for line in lines]
    chunk_rows = max(1, _CHUNK_LOGITS // width)
    if models.target.device.type == "cpu":
        chunk_rows = min(chunk_rows, max(_CPU_CHUNK_ROWS, _CHUNK_LOGITS // 2 // width))
    inputs = dict.fromkeys(present, sequences)
    if models.draft is not None:
        inputs["draft"] = _for_draft(models, lines)
    streams = [score(present[name], inputs[name], chunk_rows=chunk_rows) for name in present]
    places: list[Place] = []
    pieces: list[tuple[Tensor, ...]] = []

    def flush() -> ScoredBlock:
        rows = [fitted(torch.cat(column), width) for column in zip(*pieces, strict=True)]
        block = ScoredBlock(list(places), **dict(zip(present, rows, strict=True)))
        places.clear()
        pieces.clear()
        return block

    for chunks in zip(*streams, strict=True):
        line, start = lines[chunks[0].sequence], chunks[0].start
        for piece in zip(*(chunk.logits.split(size) for chunk in chunks), strict=True):
            indices: Sequence[int] = range(start, start + len(piece[0]))
            start += len(indices)
            if line.generation.mask:
                rows = [row for row, at in enumerate(indices) if line.generation.is_sampled(at)]
                indices, piece = [indices[row] for row in rows], tuple(each[rows] for each in piece)
            if not (count := len(indices)):
                continue
            if places and (
                len(places) + count > size or kinds[id(places[0][0])] != kinds[id(line)]
            ):
                yield flush()
            places.extend((line, index) for index in indices)
            pieces.append(piece)
    if places:
        yield flush()


def _for_draft(models: JudgeModels, lines: Sequence[Line]) -> list[tuple[list[int], list[int]]]:
    size = vocabulary_size(models.draft)
    if size >= vocabulary_size(models.target):
        return [(line.prompt, line.tokens) for line in lines]
    return [(readable(line.prompt, size), readable(line.tokens, size)) for line in lines]


def _shaping(line: Line) -> str:
    """The settings that shape the line's distributions."""
    unused = ("stop_sequences", *(() if line.settings.min_new_tokens else ("eos_token_ids",)))
    shaping = [item for item in vars(line.settings).items() if item[0] not in unused]
    return repr([line.states_order, *shaping])
