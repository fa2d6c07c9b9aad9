"""The best few tokens at each position of an output, in float32 and in low precision."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from losscheck.contexts import RowContexts, Span, by_turn
from losscheck.errors import UsageError
from losscheck.judges.greedy.outputs import GreedyOutput
from losscheck.judges.rounding import Array
from losscheck.keywords import Progress
from losscheck.models.scoring import Chunk, score
from losscheck.settings import Settings, process_logits

LEADERS = 16  # enough to estimate one position's rounding error to within a fifth


@dataclass(frozen=True)
class Ranking:
    """One row for each token of an output. The columns are the leaders, then that token."""

    ids: Array
    logits: Array  # after the penalties and the bias
    binades: Array  # times a dtype's epsilon, this is the spacing of its numbers at that logit
    ranks: Array  # of the token chosen, from 1
    raw_best: Array  # the best token before the penalties and the bias

    @property
    def gaps(self) -> Array:
        """How far each token chosen lies below the best, in nats."""
        return self.logits[:, 0] - self.logits[:, -1]

    def steps(self, dtype: torch.dtype) -> Array:
        """For each column, the gap to the best that storing both in `dtype` can close."""
        return np.maximum(self.binades, self.binades[:, :1]) * torch.finfo(dtype).eps


def rank(model: Any, outputs: Sequence[GreedyOutput], track: Progress) -> list[Ranking]:
    """Score each output on its own prefix, to its end."""
    width = 0
    parts: list[list[list[Array]]] = [[] for _ in outputs]
    for chunk, output, logits in _scored(model, outputs, track, "Scoring in float32"):
        if not logits.amax(-1).isfinite().all():
            raise UsageError(f"on prompt {output.index} the model gives no finite best logit")
        tokens = output.tokens[chunk.start : chunk.start + len(logits)]
        chosen = torch.tensor(tokens, device=logits.device)[:, None]
        if not (sampled := output.sampled[chunk.start : chunk.start + len(logits)]).all():
            masked = torch.from_numpy(~sampled).to(logits.device)
            chosen[masked] = logits[masked].argmax(1, keepdim=True)  # which leaves no gap
        ids = torch.cat([logits.topk(min(LEADERS, logits.shape[1])).indices, chosen], 1)
        values, width = logits.gather(1, ids), ids.shape[1]
        columns = (
            ids,
            values,
            _binades(chunk.logits, ids, values, output.settings),
            (logits > values[:, -1:]).sum(1) + 1,
            ids[:, 0] if logits.data_ptr() == chunk.logits.data_ptr() else chunk.logits.argmax(1),
        )
        parts[chunk.sequence].append([column.cpu().numpy() for column in columns])
    table, column = np.zeros((0, width or 2)), np.zeros(0)
    empty = Ranking(table, table, table, column, column)
    return [
        Ranking(*map(np.concatenate, zip(*part, strict=True))) if part else empty for part in parts
    ]


def low_precision_logits(
    low_precision: Any,
    outputs: Sequence[GreedyOutput],
    rankings: Sequence[Ranking],
    track: Progress,
) -> list[Array]:
    """The low-precision logits for each ranking's tokens, before they are rounded."""
    found = [np.zeros_like(ranking.logits) for ranking in rankings]
    for chunk, _, logits in _scored(
        low_precision, outputs, track, "Measuring rounding", unrounded=True
    ):
        rows = slice(chunk.start, chunk.start + len(logits))
        ids = torch.from_numpy(rankings[chunk.sequence].ids[rows]).to(logits.device)
        found[chunk.sequence][rows] = logits.gather(1, ids).cpu().numpy()
    return found


def _scored(
    model: Any, outputs: Sequence[GreedyOutput], track: Progress, task: str, unrounded: bool = False
) -> Iterator[tuple[Chunk, GreedyOutput, Tensor]]:
    """Each chunk of logits, its output, and the logits after that output's settings."""
    done, total = 0, sum(len(output.tokens) for output in outputs)
    track(task, done, total)
    for chunk in score(model, ((o.prompt, o.tokens) for o in outputs), unrounded=unrounded):
        output, stop = outputs[chunk.sequence], chunk.start + len(chunk.logits)
        span = Span(output.prompt, output.tokens, chunk.start, stop)
        contexts = RowContexts(by_turn(span, output.generation.turns()))
        yield chunk, output, process_logits(chunk.logits, output.settings, contexts)
        done += len(chunk.logits)
        track(task, done, total)


def _binades(raw: Tensor, ids: Tensor, processed: Tensor, settings: Settings) -> Tensor:
    """The power of two below each logit, or its logprob, which some engines compare instead.

    A penalty scales the first rounding error and adds a second.
    """

    def binade(values: Tensor) -> Tensor:
        return values.abs().log2().floor().exp2().nan_to_num(posinf=0)

    logits = raw.gather(1, ids)
    plain = binade(logits).maximum(binade(logits - raw.logsumexp(1, keepdim=True)))
    stretch = max(settings.repetition_penalty, 1 / settings.repetition_penalty)
    return torch.where(processed == logits, plain, plain * stretch + binade(processed))
