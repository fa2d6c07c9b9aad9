"""Identical outputs. Text alone can prove that a fault, since the model bounds their chance."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from losscheck.judges.rounding import Allowance
from losscheck.judges.sampled.blocks import JudgeModels, scored_blocks, to_numpy
from losscheck.judges.sampled.distributions import TargetDistributions, distributions_of
from losscheck.judges.sampled.lines import Line
from losscheck.models.compat import has_router, vocabulary_size

_PRICED_TOKENS = {"ids": 64, "text": 16}  # any prefix gives a bound, and these are ample
# Rounding that swaps an expert can make any one token certain. It is rare, so two are given away.
_JUMPS = 2
_LEAST = 1e-30


@dataclass(frozen=True)
class Chances:
    """Upper bounds on the chance that an honest subject gives a line's output."""

    models: JudgeModels
    allowance: Allowance
    orders: Sequence[str]
    tokenizer: Any = None  # without it, a line whose ids were made from text has no bound

    def log_at_most(self, line: Line) -> float:
        generation = line.generation
        other_prompt = generation.prompt_retokenised and generation.prompt_token_count is not None
        by_text = not generation.output_is_exact
        unspelt = by_text and (generation.reasoning or not self.tokenizer or not generation.text)
        if not (line.counted and line.tokens) or other_prompt or unspelt:
            return 0.0
        line = replace(line, tokens=line.tokens[: _PRICED_TOKENS["text" if by_text else "ids"]])
        masses: dict[str, list[tuple[float, float]]] = {o: [] for o in line.orders(self.orders)}
        for block in scored_blocks(replace(self.models, draft=None), [line]):
            rows = (index for _, index in block.places)
            others = np.array([self._other_ways(line, row) for row in rows]) if by_text else None
            for order, found in masses.items():
                found += _masses(distributions_of(block, order, self.allowance), others)
        jumps = _JUMPS if has_router(self.models.target) else 0
        return max(_log_chance(np.array(each), jumps) if each else 0.0 for each in masses.values())

    def _other_ways(self, line: Line, index: int) -> NDArray[np.bool_]:
        """`[V]`: the tokens that could go on with the same text, other than the line's own."""
        said = _squeezed(self.tokenizer.decode(line.tokens[:index]))
        text = _squeezed(line.generation.text or "")
        rest = text[len(said) :] if text.startswith(said) else ""
        fits = np.array([rest.startswith(s) or s.startswith(rest) for s in self._spellings])
        fits[line.tokens[index]] = False
        return fits

    @cached_property
    def _spellings(self) -> list[str]:
        """Empty, so that it fits anywhere, for a token that a server may hide or join to others."""
        size = vocabulary_size(self.models.target)
        ids = [[token] for token in range(min(size, len(self.tokenizer)))]
        texts = map(_squeezed, self.tokenizer.batch_decode(ids, skip_special_tokens=True))
        spelt = ["" if re.search(r"\ufffd|^<.+>$", text) else text for text in texts]
        return spelt + [""] * (size - len(spelt))


def _squeezed(text: str) -> str:
    """Servers and tokenizers strip and add white space."""
    return "".join(text.split())


def _masses(
    distributions: TargetDistributions, others: NDArray[np.bool_] | None
) -> Iterator[tuple[float, float]]:
    """For each row, the most that rounding can give to the line's token, and to `others`."""
    p = distributions.p
    own = p.gather(-1, distributions.block.tokens)[:, 0]
    rest = own * 0 if others is None else (p * torch.from_numpy(others).to(p)).sum(-1)
    least, kept, most = distributions.mass_range
    bounds = (torch.stack([own, rest]) * kept + (most - kept).clamp(min=0)) / least.clamp(_LEAST)
    bounds = (bounds * distributions.odds[:, 0]).clamp(_LEAST, 1)
    # A token that the settings forbid is for `support` to judge, by its own rules.
    return zip(*to_numpy(torch.where((own > 0) & (least > 0), bounds, 1)), strict=True)


def _log_chance(masses: NDArray[np.float64], jumps: int) -> float:
    """An output either follows the line's ids, or leaves them somewhere for the same text."""
    own, others = np.log(masses).T
    own[own.argsort()[:jumps]] = 0
    reached = np.concatenate([[0], own.cumsum()])
    left = np.logaddexp.accumulate(np.concatenate([[-np.inf], reached[:-1] + others]))
    return min(0.0, float(np.logaddexp(reached, left).min()))


def log_odds(line: Line, log_chance: float) -> float:
    """Minus the log of a p-value for `line.repeats`, which holds over every line and time.

    Some m of k draws repeat an output with a chance of at most C(k, m) times its chance to the
    power m. The three counts n, k and m each cost a factor whose inverses add up to under 1.
    """
    assert line.repeats
    first, draws, same = line.repeats
    ways = math.log(math.comb(draws, same))
    return -same * log_chance - ways - 2 * math.log((first + 2) * (draws + 1) * (same + 1))
