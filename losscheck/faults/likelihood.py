"""The log-likelihood of a continuation, summed rightly and wrongly."""

import re
import zlib
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class WordTokenizer:
    """A word after a space is one token, and any other falls into pieces, much as in BPE."""

    vocabulary: int

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        words = re.findall(r" \w+|\w{1,3}|.", text)
        return [zlib.crc32(word.encode()) % self.vocabulary for word in words]


def loglikelihood(model: Any, tokenizer: Any, context: str, continuation: str) -> float:
    """Correct: the ids that are summed are the ones that were counted."""
    tail = tokenizer.encode(continuation, add_special_tokens=False)
    return _sum_of_last(model, tokenizer.encode(context) + tail, len(tail))


def loglikelihood_miscounted(model: Any, tokenizer: Any, context: str, continuation: str) -> float:
    """Tokenises the text whole, but counts the continuation's tokens apart."""
    tail = tokenizer.encode(continuation, add_special_tokens=False)
    return _sum_of_last(model, tokenizer.encode(context + continuation), len(tail))


@torch.no_grad()
def _sum_of_last(model: Any, sequence: list[int], count: int) -> float:
    ids = torch.tensor(sequence, device=model.device)
    rows = model(ids[None, :-1]).logits[0].float().log_softmax(-1)
    return float(rows.gather(-1, ids[1:, None])[-count:].sum())
