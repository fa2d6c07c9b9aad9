"""The fast ways to read a line's contexts, against one context at a time."""

import numpy as np
import pytest

from losscheck.contexts import RowContexts, Span
from losscheck.judges.sampled import repeats

VOCABULARY = 40


def contexts():
    ids = np.random.default_rng(0).geometric(0.2, 1400).clip(max=VOCABULARY - 1).tolist()
    return RowContexts(
        [
            Span(ids[:1], ids[1:30], 0, 29),
            Span(ids[:700], ids[700:750], 3, 40),
            Span(ids[:5], ids[5:], 500, 560),
            Span(ids[:2], [], 0, 1),
        ]
    )


@pytest.mark.parametrize("window", [0, 1, 20])
@pytest.mark.parametrize("with_prompt", [True, False])
def test_counts(with_prompt, window):
    seen = [[*prompt[: with_prompt * len(prompt)], *said][-window:] for prompt, said in contexts()]
    expected = [[tokens.count(token) for token in range(VOCABULARY)] for tokens in seen]
    assert (
        contexts().counts(VOCABULARY, with_prompt=with_prompt, window=window).tolist() == expected
    )


def test_repeats():
    ids, kinds = repeats.repeats(contexts())
    for (prompt, said), found in zip(contexts(), kinds, strict=True):
        recent = [*prompt, *said][-512:]
        expected = dict.fromkeys(recent, repeats.IN_PROMPT)
        expected |= dict.fromkeys(said[-512:], repeats.IN_OUTPUT)
        for size, kind in ((1, repeats.REPEATS_PAIR), (2, repeats.REPEATS_TRIPLE)):
            ends = range(size, len(recent))
            expected |= {recent[i]: kind for i in ends if recent[i - size : i] == recent[-size:]}
        expected[recent[-1]] = repeats.REPEATS_LAST
        assert {token: kind for token, kind in zip(ids, found, strict=True) if kind} == expected
