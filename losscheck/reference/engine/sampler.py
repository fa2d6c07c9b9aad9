"""From logits to tokens, in vLLM's order of steps, and rejection sampling of drafts."""

import random
import re
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from losscheck.probes.circuits import Array
from losscheck.probes.tokens import EOS_ID
from losscheck.reference.engine.requests import Listed, Params, Sequence


@dataclass
class Round:
    """One sequence's part in one step."""

    sequence: Sequence
    params: Params
    size: int  # how many tokens are to be drafted
    drafts: list[int] = field(default_factory=list)
    q: list[Array] = field(default_factory=list)  # what each draft was drawn from
    logits: list[Array] = field(default_factory=list)  # the target's: one row more than drafts


class Sampler:
    def stream(self, params: Params, index: int) -> random.Random:
        return random.Random(None if params.seed is None else f"{params.seed} {index}")

    def propose(self, round: Round, logits: Array) -> None:
        round.q.append(self.probabilities(logits, round.params, round.sequence, round.drafts))
        round.drafts.append(draw(round.q[-1], round.sequence.rng))

    def verify(self, round: Round) -> list[int]:
        """The drafts that are accepted, and one token more."""
        rng = round.sequence.rng
        for depth, (token, q) in enumerate(zip(round.drafts, round.q, strict=True)):
            p = self.target(round, depth)
            if not self.accepts(round, depth, p[token] / q[token]):
                return [*round.drafts[:depth], draw(np.maximum(p - q, 0), rng)]
        return [*round.drafts, draw(self.target(round, len(round.drafts)), rng)]

    def accepts(self, round: Round, depth: int, ratio: float) -> bool:
        return round.sequence.rng.random() < ratio

    def target(self, round: Round, depth: int) -> Array:
        drafts = round.drafts[:depth]
        return self.probabilities(round.logits[depth], round.params, round.sequence, drafts)

    def probabilities(
        self, logits: Array, params: Params, sequence: Sequence, drafts: list[int]
    ) -> Array:
        """Of the token that follows the sequence and these drafts."""
        logits = logits.astype(np.float64)
        if params.structured_outputs:
            allowed = self.allowed(params.structured_outputs.regex, sequence.output, drafts)
            logits[~np.isin(np.arange(len(logits)), allowed)] = -np.inf
        if len(sequence.output) + len(drafts) < params.min_tokens:
            logits[params.end_ids] = -np.inf
        for token, bias in params.logit_bias.items():
            logits[token] += bias
        if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
            logits = self.penalised(logits, params, sequence, drafts)
        if params.temperature == 0:
            return 1.0 * (np.arange(len(logits)) == logits.argmax())
        weights = self.filtered(np.exp((logits - logits.max()) / params.temperature), params)
        return weights / weights.sum()

    def allowed(self, regex: str, output: list[int], drafts: list[int]) -> list[int]:
        """The tokens that may come next. After a whole match, only the EOS."""
        said = output + drafts
        return [
            token
            for steps in _alternatives(regex)
            if len(said) < len(steps)
            and all(map(bytes.__contains__, steps, (t % 256 for t in said)))
            for token in steps[len(said)]
        ] or [EOS_ID]

    def penalised(
        self, logits: Array, params: Params, sequence: Sequence, drafts: list[int]
    ) -> Array:
        counts = np.bincount(np.array(sequence.output + drafts, int), minlength=len(logits))
        seen = counts > 0
        seen[sequence.prompt] = True
        scale = np.where(seen, params.repetition_penalty, 1.0)
        logits = np.where(logits > 0, logits / scale, logits * scale)
        return logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)

    def filtered(self, weights: Array, params: Params) -> Array:
        """The best token has weight 1."""
        if params.min_p:
            weights = weights * (weights >= params.min_p)
        if 0 < params.top_k < len(weights):
            weights = weights * (weights >= np.sort(weights)[-params.top_k])
        if params.top_p < 1:
            falling = np.sort(weights)[::-1]
            mass = falling.cumsum()
            weights = weights * (weights >= falling[mass.searchsorted(params.top_p * mass[-1])])
        return weights

    def listed(self, logits: Array, token: int, count: int) -> Listed:
        """The token and the best `count`, with their logprobs before any setting."""
        shifted = logits.astype(np.float64) - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        best = np.argsort(-logprobs)[:count].tolist()
        rank = int((logprobs >= logprobs[token]).sum())
        return {token: (float(logprobs[token]), rank)} | {
            each: (float(logprobs[each]), place) for place, each in enumerate(best, 1)
        }


def draw(weights: Array, rng: random.Random) -> int:
    mass = weights.cumsum()
    return int(mass.searchsorted(rng.random() * mass[-1], side="right"))


@lru_cache
def _alternatives(regex: str) -> list[list[bytes]]:
    """For each way to match, the letters that each step allows."""
    return [
        [step.strip("[]").encode() for step in re.findall(r"\[\w+\]|\w", option)]
        for option in regex.strip("()").split("|")
    ]
