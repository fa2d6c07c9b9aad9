"""How far rounding can move the margin between two tokens, measured on a low-precision copy.

It has two parts. Storing two logits can close a gap of at most one step of the dtype. Before
that, the layers add noise, which is measured by scoring the same tokens at the subject's dtype.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from losscheck.errors import UsageError
from losscheck.judges.greedy.ranking import Array
from losscheck.models.devices import dtype_name
from losscheck.report.divergence import Cause

# Noise passes 4 deviations at 1 position in 30,000 if it is normal, and the margin must be about
# that wide for it to show. Where the tails are heavier, the low-precision copy's own 99.9th
# percentile rules.
_DEVIATIONS = 4
_PERCENTILE = 99.9
_CONTENDERS = 4  # the leaders whose margins make up that percentile

# Another engine rounds in other places, and may round the logits twice. So a gap is a fault only
# at twice the allowance; between the two it is unknown.
FAULT_FACTOR = 2

# float32 is as precise as the reference, so a bfloat16 low-precision copy stands in for it. Its 16
# more bits shrink each error 2**16 times, but its sums round too, which over n terms costs sqrt(n):
# 128 for the widest layers.
_FLOAT32_SHARE = 128 / 2**16

# Two float32 runs of GPT-2 or SmolLM2, decode against prefill, differ by up to about 15 steps.
# Gaps of up to four times that need no low-precision copy.
_FLOAT32_STEPS = 64


@dataclass(frozen=True)
class Precision:
    """What the user says of the subject's arithmetic."""

    dtype: torch.dtype | None = None
    logit_tolerance: float | None = None

    def __post_init__(self) -> None:
        tolerance = self.logit_tolerance
        if tolerance is not None and not (math.isfinite(tolerance) and tolerance >= 0):
            raise UsageError(f"the logit tolerance must be finite and 0 or more, not {tolerance}")

    @property
    def assumed(self) -> torch.dtype:
        """The dtype to judge by. With nothing said, it is the coarsest."""
        return self.dtype or (torch.bfloat16 if self.logit_tolerance is None else torch.float32)

    @property
    def needs_low_precision(self) -> bool:
        return self.dtype is not None or self.logit_tolerance is None

    @property
    def low_precision_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.assumed == torch.float32 else self.assumed

    def __str__(self) -> str:
        tolerance = f"a logit tolerance of {self.logit_tolerance or 0:g}"
        if self.logit_tolerance is None:
            return f"{dtype_name(self.assumed)} rounding"
        return f"{dtype_name(self.dtype)} rounding or {tolerance}" if self.dtype else tolerance


@dataclass(frozen=True)
class Noise:
    """The error that the layers add to a margin, in nats, over a whole run."""

    positions: int = 0
    deviation: float = 0.0
    extreme: float = 0.0

    def reach(self, local: Array) -> Array:
        """The most that it adds at positions whose own deviations are `local`."""
        return np.maximum(_DEVIATIONS * np.maximum(local, self.deviation), self.extreme)


def errors_of(low_precision: Array, precise: Array, precision: Precision) -> np.ma.MaskedArray:
    """The low-precision error at each leader. Masked tokens and overflows measure nothing."""
    share = _FLOAT32_SHARE if precision.assumed == torch.float32 else 1
    with np.errstate(invalid="ignore"):
        return np.ma.masked_invalid((low_precision - precise)[:, :-1].astype(float) * share)


def local_deviations(errors: np.ma.MaskedArray) -> Array:
    """At each position, the deviation of the error in a margin. A shared shift cancels."""
    count = errors.count(1)
    return np.sqrt(2 * np.ma.filled(errors.var(1), 0) * count / np.maximum(count - 1, 1))


def pooled(errors: Sequence[np.ma.MaskedArray]) -> Noise:
    if not errors:
        return Noise()
    rows = np.ma.concatenate(errors)
    margins = np.abs(rows[:, 1:_CONTENDERS] - rows[:, :1]).compressed()
    return Noise(
        positions=len(rows),
        deviation=float(np.sqrt(np.mean(local_deviations(rows) ** 2))),
        extreme=float(np.percentile(margins, _PERCENTILE)) if len(margins) else 0.0,
    )


def least_allowance(float32_steps: Array, precision: Precision) -> Array:
    """What is allowed before anything is measured."""
    return np.maximum(_FLOAT32_STEPS * float32_steps, precision.logit_tolerance or 0)


def cause_of(gap: float, allowance: float) -> Cause:
    if gap <= allowance:
        return "rounding"
    return "fault" if gap > FAULT_FACTOR * allowance else "unknown"
