"""What the wrong logprobs of a decoder are the values of."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax

from losscheck.checks.decoder.calling import DecoderCase
from losscheck.checks.decoder.target import logit_error
from losscheck.checks.decoder.watch.attempts import Attempt
from losscheck.models.toy import Array, exact_logits

_FEWEST = 8  # wrong values
# The share of them that a reading must give, and the most that it may give of other tokens' values.
_FITS, _BY_CHANCE = 0.9, 0.3


def without_settings(cases: Sequence[DecoderCase]) -> list[DecoderCase]:
    """Those in which every convention gives the same logprobs, or else the greedy ones."""
    plain = [case for case in cases if not case.settings.active()]
    return plain or [case for case in cases if case.settings.active() == {"temperature": 0}]


def wrong_logprobs(attempts: Sequence[Attempt]) -> str | None:
    """The first reading that gives nearly all of the values that the target's row does not."""
    whole = [each for each in attempts if each.output.tokens and each.logprobs is not None]
    if not whole:
        return None
    error = 4 * logit_error(whole[0].case.target, whole[0].dtype)  # two logits, and their sum
    rights, readings = zip(*map(_readings, whole), strict=True)
    reported = np.concatenate([np.array(each.logprobs, float) for each in whole])
    wrong = np.abs(reported - np.concatenate(rights)) > error
    if wrong.sum() < _FEWEST:
        return None
    said = reported[wrong, None]
    for cause in readings[0]:
        values = np.concatenate([each[cause] for each in readings])[wrong]
        fits, by_chance = (
            (np.abs(values - each) <= error).any(-1).mean() for each in (said, np.roll(said, 1))
        )
        if fits >= _FITS and by_chance <= _BY_CHANCE:
            return cause
    return None


def _readings(attempt: Attempt) -> tuple[Array, dict[str, Array]]:
    """The right values `[T]`, and those `[T, N]` that each mistake may give."""
    case, tokens = attempt.case, np.array(attempt.output.tokens)[:, None]
    text, start = [*attempt.prompt, *attempt.output.tokens], len(attempt.prompt)
    logits, drafts = (exact_logits(toy, [text])[0] for toy in (case.target, case.draft))
    every = log_softmax(logits, -1)
    p, q = every[start - 1 : -1], log_softmax(drafts[start - 1 : -1], -1)
    excess = (np.exp(p) - np.exp(q)).clip(min=1e-300)

    def chosen(rows: Array) -> Array:
        return np.take_along_axis(rows, tokens, -1)

    return chosen(p)[:, 0], {
        "tokens report the draft's logprob, not the target's.": chosen(q),
        "after a rejection the logprob is that of max(p - q, 0), not of p.": chosen(
            log_softmax(np.log(excess), -1)
        ),
        "the logprobs are probabilities.": np.exp(chosen(p)),
        "the logprobs are logits.": chosen(logits[start - 1 : -1]),
        "the logprobs are not to base e.": chosen(p) / np.log([2, 10]),
        "a logprob is read from the previous position's row.": chosen(
            np.roll(every, 1, 0)[start - 1 : -1]
        ),
        "a logprob is read from the next position's row.": chosen(every[start:]),
        "the logprob is that of the row's best token.": p.max(-1, keepdims=True),
        "the logprob is that of another token of the row, such as the rejected draft.": p,
    }
