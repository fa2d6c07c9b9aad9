"""Counting the outcomes of very many rows on the subject's device, in calls of bounded size."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.checks.harness.arrays import CHEAP_SAMPLES, most_rows_per_call, rows_per_call
from losscheck.checks.harness.calls import Declined
from losscheck.checks.harness.run import Run
from losscheck.errors import SubjectError
from losscheck.judges.options import FLOAT32_TOLERANCE

_SHRINK = 4  # from the largest batch, five refusals lead back to the usual one


@dataclass
class Counting:
    run: Run
    call: Callable[[int], Tensor]  # calls the subject on so many new rows, and gives their cells
    cells: int
    elements_per_row: int
    _usual_rows: int = field(init=False)  # in a call; every subject must take so many
    _most_rows: int = field(init=False)  # in a call that it may refuse
    _answered: int = 0  # rows
    _crashes: int = 0  # calls of the usual size

    def __post_init__(self) -> None:
        self._usual_rows = rows_per_call(self.run, self.elements_per_row)
        self._most_rows = most_rows_per_call(self.run, self.elements_per_row)

    def __call__(self, rows: int) -> NDArray:
        """How many of so many new `rows` fell in each cell."""
        counts = torch.zeros(self.cells, dtype=torch.long, device=self.run.device)
        one, bulk = counts.new_ones(1), rows > CHEAP_SAMPLES
        while rows:
            size = min(rows, self._most_rows if bulk else self._usual_rows)
            try:
                cells = self.call(size)
            except (SubjectError, Declined, torch.OutOfMemoryError) as error:
                if not self._excused(size, error):
                    raise
                continue
            counts.index_add_(0, cells, one.expand(size))
            rows, self._answered = rows - size, self._answered + size
        return np.asarray(counts.cpu())

    def _excused(self, size: int, error: Exception) -> bool:
        notes = self.run.calls.notes
        if size > self._usual_rows:
            self._most_rows = max(self._usual_rows, size // _SHRINK)
            kind = type(error.__cause__ or error).__name__
            what = f"A batch of over {self._usual_rows:,} rows failed ({kind})"
            notes[f"{what}, so the same number of rows went in smaller ones."] = None
            return True
        # Among millions of rows, some meet the ends of a float32 uniform. Enumeration does not
        # hold so rare a crash against a subject either.
        self._crashes += 1
        allowed = min(self.run.tolerance(), FLOAT32_TOLERANCE)
        if not isinstance(error, SubjectError) or self._crashes > allowed * self._answered:
            return False
        notes[f"At a rate within the tolerance of {allowed:.2g} a row, {error}."] = None
        return True
