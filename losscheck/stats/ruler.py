"""Turning draws from many different distributions into draws from one uniform distribution."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Ruler:
    """Each row's tokens laid along [0, 1) in the order of `key`, each as wide as its probability.

    Equal keys go by id.
    """

    key: NDArray  # [R, V]
    widths: NDArray  # [R, V]

    def place(self, rows: NDArray, tokens: NDArray, jitter: NDArray) -> NDArray:
        """A point within each token's stretch: exactly uniform if tokens follow their rows."""
        repeated = len(rows) > len(self.key)  # sorting pays only for rows that are used again
        starts = self._starts[rows, tokens] if repeated else self._mass_before(rows, tokens)
        return starts + jitter * self.widths[rows, tokens]

    @functools.cached_property
    def _starts(self) -> NDArray:
        order = np.argsort(self.key, axis=-1, kind="stable")
        widths = np.take_along_axis(self.widths, order, -1)
        starts = np.empty_like(self.widths)
        np.put_along_axis(starts, order, widths.cumsum(-1) - widths, -1)
        return starts

    def _mass_before(self, rows: NDArray, tokens: NDArray) -> NDArray:
        keys, own = self.key[rows], self.key[rows, tokens][:, None]
        before = (keys < own) | ((keys == own) & (np.arange(keys.shape[-1]) < tokens[:, None]))
        return np.einsum("nv,nv->n", self.widths[rows], before)
