"""Hypothesis strategies for distributions and settings. They shrink toward the simplest case."""

from collections.abc import Collection

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

from losscheck.settings import Settings

__all__ = ["distribution_pairs", "distributions", "settings"]

# Few, repeated weights make ties and zeros common, and the large ones make rows peaked.
_WEIGHTS = (1, 2, 0, 3, 5, 10, 100, 10_000)


def distributions(vocabulary: int) -> st.SearchStrategy[NDArray]:
    """A row of `vocabulary` probabilities in float64."""
    weights = st.lists(st.sampled_from(_WEIGHTS), min_size=vocabulary, max_size=vocabulary)
    return weights.filter(any).map(lambda row: np.array(row) / sum(row))


@st.composite
def distribution_pairs(
    draw: st.DrawFn, *, max_vocabulary: int = 4, max_drafts: int = 2
) -> tuple[NDArray, NDArray]:
    """A target's rows `[K+1, V]` and a draft's rows `[K, V]`."""
    rows = distributions(draw(st.integers(2, max_vocabulary)))
    drafts = draw(st.integers(1, max_drafts))
    p, q = ([draw(rows) for _ in range(count)] for count in (drafts + 1, drafts))
    return np.stack(p), np.stack(q)


def settings(
    vocabulary: int, *, names: Collection[str] | None = None
) -> st.SearchStrategy[Settings]:
    """Settings for sampling, with any of `names` (by default, any at all) switched on."""
    token = st.integers(0, vocabulary - 1)
    values = {
        "logit_bias": st.dictionaries(token, st.sampled_from((1.0, -1.0, 4.0, -100.0)), max_size=1),
        "repetition_penalty": st.sampled_from((1.0, 2.0, 0.5, 1.05)),
        "presence_penalty": st.sampled_from((0.0, 1.0, -1.0, 0.05)),
        "frequency_penalty": st.sampled_from((0.0, 1.0, -1.0, 0.05)),
        "temperature": st.sampled_from((1.0, 2.0, 0.5, 0.2, 1.02)),
        "top_k": st.integers(0, vocabulary),
        "top_p": st.sampled_from((1.0, 0.9, 0.55, 0.05)),
        "min_p": st.sampled_from((0.0, 0.15, 0.45, 0.9)),
    }
    chosen = {name: each for name, each in values.items() if names is None or name in names}
    return st.builds(Settings, **chosen)
