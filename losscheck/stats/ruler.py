"""Turning draws from many different laws into draws from one uniform law."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Ruler:
    """Each row's tokens laid along [0, 1) in some order, each as wide as its probability."""

    starts: NDArray  # [R, V]
    widths: NDArray  # [R, V]

    @classmethod
    def ordered_by(cls, key: NDArray, probabilities: NDArray) -> "Ruler":
        order = np.argsort(key, axis=-1)
        widths = np.take_along_axis(probabilities, order, -1)
        starts = np.empty_like(probabilities)
        np.put_along_axis(starts, order, widths.cumsum(-1) - widths, -1)
        return cls(starts, probabilities)

    def place(self, rows: NDArray, tokens: NDArray, jitter: NDArray) -> NDArray:
        """A point within each token's stretch: exactly uniform if tokens follow their rows."""
        return self.starts[rows, tokens] + jitter * self.widths[rows, tokens]
