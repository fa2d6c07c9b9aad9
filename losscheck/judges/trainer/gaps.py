"""The gap between two logprobs of one token, and what rounding does to it.

Rounding moves logits. If it moves the chosen token's lead over the rest by e, the token's log-odds
move by e, and its logprob by about (1 - p) e. So a gap is measured in log-odds, where one allowance
holds for likely and unlikely tokens alike.
"""

import numpy as np

from losscheck.judges.rounding import Array

# The allowance is the most that a gap between two logits was seen to move, which is about 4
# deviations. In bfloat16 that gives 0.125; SmolLM2-135M, decode against prefill, has 0.08 to 0.12.
DEVIATIONS = 4

# A trainer may round the log of the softmax's sum, which moves every logprob of the row alike, by
# up to half a step: an eighth of the allowance.
_SHARED = 1 / 8
_STORED = 1 / 64  # bfloat16 holds a logprob to 1/128 of itself, which is this much of its allowance
_LEAST = 1e-6


def excess(sampler: Array, trainer: Array, allowance: Array) -> Array:
    """The gap in log-odds, in allowances, less what storing the two values can do."""
    low, high = np.minimum(sampler, trainer), np.maximum(sampler, trainer)
    slack = allowance * (_SHARED - _STORED * high) / 2
    return (_log_odds(high - slack) - _log_odds(low + slack)).clip(min=0) / allowance


def scaled(sampler: Array, trainer: Array, allowance: Array) -> Array:
    """The size of the gap, in deviations of rounding. It needs a token that is not certain."""
    return np.abs(trainer - sampler) / deviation(sampler, trainer, allowance).clip(min=_LEAST)


def deviation(sampler: Array, trainer: Array, allowance: Array) -> Array:
    """The deviation of the gap in logprobs that rounding alone predicts."""
    return allowance / DEVIATIONS * -np.expm1((sampler + trainer) / 2)


def _log_odds(logprob: Array) -> Array:
    logprob = logprob.clip(max=-_LEAST)
    return logprob - np.log(-np.expm1(logprob))
