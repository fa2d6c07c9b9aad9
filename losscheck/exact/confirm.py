"""An enumerated distribution, confirmed by a sample from the untouched function."""

from collections import Counter
from collections.abc import Callable, Hashable

import numpy as np

from losscheck.errors import UsageError
from losscheck.exact.path import NotEnumerable
from losscheck.exact.search import MAX_PATHS, enumerate_distribution
from losscheck.generators import preserved_generators, seed_generators
from losscheck.stats.counts import fit_p_value

# A false alarm costs only a refusal, but it should not make a test flake.
_ALPHA = 1e-7


def exact_distribution(
    f: Callable[[], Hashable], *, max_paths: int = MAX_PATHS, samples: int = 300, seed: int = 0
) -> dict[Hashable, float]:
    """The probability of each outcome of `f()`, found by enumerating its random choices.

    Raises `NotEnumerable`, with the reason, if `f` uses randomness that is not modelled, has more
    than `max_paths` paths, or disagrees with the distribution in `samples` ordinary calls. The
    global generators are seeded from `seed` and restored afterwards.
    """
    if samples < 1:
        raise UsageError(f"samples must be at least 1, got {samples}")
    with preserved_generators():
        seed_generators([seed % 2**64, 0])
        distribution = enumerate_distribution(f, max_paths=max_paths).distribution
        seed_generators([seed % 2**64, 1])
        counts = Counter(f() for _ in range(samples))
    for outcome in counts:
        if outcome not in distribution:
            raise NotEnumerable(
                f"the untouched function returned {outcome!r}, which no enumerated path gives"
            )
    observed = np.array([counts[outcome] for outcome in distribution])
    p_value = (
        fit_p_value(observed, np.array(list(distribution.values())))
        if len(distribution) > 1
        else 1.0
    )
    if p_value < _ALPHA:
        raise NotEnumerable(
            f"{samples} calls of the untouched function disagree with the enumerated distribution "
            f"(p = {p_value:.1e})"
        )
    return distribution
