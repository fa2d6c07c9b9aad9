"""An input for the oracle, and the two comparisons of its outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from benchmarks.mutation.mutants import Copy

# The chance that one comparison calls an equivalent mutant wrong. The benchmark makes thousands.
_LEVEL = 1e-5
_ROUNDING = 1e-3  # in a logprob; float32 itself moves a probe's by about 1e-5


@dataclass(frozen=True)
class Case:
    """`run` gives a table, with a row for each output. Each call has the same random stream."""

    name: str
    run: Callable[[Copy, int], np.ndarray]
    sizes: Sequence[int] = (1,)  # of a random case, the rows to draw: few at first, then more

    @property
    def random(self) -> bool:
        return len(self.sizes) > 1


def as_table(rows: Sequence[Sequence[float]], width: int = 0) -> np.ndarray:
    width = max(width, *map(len, rows))
    return np.array([[*row, *[-1] * (width - len(row))] for row in rows])


def differ(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=0, atol=_ROUNDING)


def frequencies_differ(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """McNemar's test of each value in each column, with Bonferroni's correction.

    If both sides have one distribution, a value is as likely to be lost as gained. That holds
    whether or not they use the stream alike, and the test is far sharper when they do.
    """
    if ours.shape != theirs.shape:
        return True
    chances = []
    for one, other in zip(ours.T, theirs.T, strict=True):
        moved = one != other
        values, codes = np.unique(np.append(one[moved], other[moved]), return_inverse=True)
        lost, gained = (np.bincount(half, minlength=len(values)) for half in np.split(codes, 2))
        chances += [*2 * stats.binom.cdf(np.minimum(lost, gained), lost + gained, 0.5)]
    return bool(chances and min(chances) * len(chances) < _LEVEL)
