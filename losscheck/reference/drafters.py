"""Where drafts come from: a smaller model, or the text so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from losscheck.errors import UsageError
from losscheck.models.padding import fitted, readable
from losscheck.reference.cache import CachedModel
from losscheck.reference.outputs import Output
from losscheck.reference.sampling import NO_TOKEN, best, draw
from losscheck.settings import Settings, process_logits
from losscheck.transfers import ids_on


class Draft(NamedTuple):
    tokens: list[list[int]]  # for each row, at most as many as were asked for
    probs: Tensor | None = None  # q, [B,K,V]; None if the tokens were chosen without chance


Drafter = Callable[[Sequence[Output], Sequence[int], Settings, Generator | None], Draft]
"""From the unfinished outputs and the length wanted for each, their drafts."""


class ModelDrafter:
    """Drafts from a model, under the target's settings. It owns a cache: make one for each run.

    A row's draft ends after a token whose probability is below `min_confidence`. That token stays
    in the draft, since dropping it would change q. With `deterministic`, the best token is taken.
    """

    def __init__(
        self, model: Any, *, min_confidence: float = 0.0, deterministic: bool = False
    ) -> None:
        self.model = model if isinstance(model, CachedModel) else CachedModel(model)
        self.vocabulary = self.model.vocabulary  # the target's, which `generate` fills in
        self.min_confidence = min_confidence
        self.deterministic = deterministic

    def __call__(
        self,
        outputs: Sequence[Output],
        lengths: Sequence[int],
        settings: Settings,
        generator: Generator | None,
    ) -> Draft:
        drafts: list[list[int]] = [[] for _ in outputs]
        # A row that has outgrown the draft's context goes on without drafts.
        room = [self.model.context + 1 - len(o.prompt) - len(o.tokens) for o in outputs]
        rows = [row for row in range(len(outputs)) if room[row] > 0]
        drafting = {row for row in rows if lengths[row] > 0}
        steps: list[Tensor] = []
        sequences = {outputs[row].index: outputs[row].prompt + outputs[row].tokens for row in rows}
        while drafting:
            contexts = ((outputs[row].prompt, outputs[row].tokens + drafts[row]) for row in rows)
            logits = process_logits(self._logits(sequences), settings, contexts)
            tokens, q = self.choose(logits, settings, generator)
            steps.append(q)
            sequences = dict(sequences)  # a row that has ended is fed as it is, to keep its cache
            for row, token, sure in zip(rows, tokens.tolist(), self._sure(tokens, q), strict=True):
                if row not in drafting:
                    continue
                if token == NO_TOKEN:
                    raise UsageError("the draft model gave NaN logits, or every token is masked")
                drafts[row].append(token)
                if sure and len(steps) < min(lengths[row], room[row]):
                    sequences[outputs[row].index] = [*sequences[outputs[row].index], token]
                else:
                    drafting.remove(row)
        if not steps or self.deterministic or settings.greedy:
            return Draft(drafts)
        return Draft(drafts, _spread(torch.stack(steps, 1), rows, len(outputs)))

    def choose(
        self, logits: Tensor, settings: Settings, generator: Generator | None
    ) -> tuple[Tensor, Tensor]:
        """A token for each row of the processed `logits [B,V]`, and q."""
        q = logits.softmax(-1)
        return best(logits) if self.deterministic or settings.greedy else draw(q, generator), q

    def _logits(self, sequences: dict[int, list[int]]) -> Tensor:
        if (own := self.model.vocabulary) < self.vocabulary:
            sequences = {key: readable(ids, own) for key, ids in sequences.items()}
        return fitted(self.model.logits(sequences)[:, 0], self.vocabulary)

    def _sure(self, tokens: Tensor, q: Tensor) -> list[bool]:
        if not self.min_confidence:
            return [True] * len(tokens)
        return (q.gather(1, tokens.clamp(min=0)[:, None])[:, 0] >= self.min_confidence).tolist()


def _spread(probs: Tensor, rows: list[int], total: int) -> Tensor:
    """`probs` at `rows` of a batch of `total`, with zeros elsewhere."""
    if len(rows) == total:
        return probs
    index = ids_on(probs.device, rows)
    return probs.new_zeros(total, *probs.shape[1:]).index_copy(0, index, probs)


@dataclass(frozen=True)
class LookupDrafter:
    """Drafts what followed the latest earlier occurrence of the last `ngram` tokens, or fewer."""

    ngram: int = 3

    def __call__(
        self,
        outputs: Sequence[Output],
        lengths: Sequence[int],
        settings: Settings,
        generator: Generator | None,
    ) -> Draft:
        pairs = zip(outputs, lengths, strict=True)
        return Draft([self._continuation(o.prompt + o.tokens, length) for o, length in pairs])

    def _continuation(self, text: list[int], length: int) -> list[int]:
        ends = [end for end in range(len(text) - 1, 0, -1) if text[end - 1] == text[-1]]
        for size in range(self.ngram, 0, -1):
            for end in ends:
                if end >= size and text[end - size : end] == text[-size:]:
                    # A match near the end means that the text repeats: go round again.
                    return [text[end + i % (len(text) - end)] for i in range(length)]
        return []


def no_drafts(
    outputs: Sequence[Output], lengths: Sequence[int], settings: Settings, generator: Any
) -> Draft:
    """Plain decoding is speculation with empty drafts."""
    return Draft([[] for _ in outputs])
