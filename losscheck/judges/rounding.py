"""Every allowance for the rounding of real models.

One rule holds throughout. An error in the gap between two logits is rounding up to the allowance,
a fault beyond twice the allowance, and unknown between the two. The allowance is the user's logit
tolerance or the dtype's, whichever is larger. With a model, the dtype's is measured on a
low-precision copy. Without one, it comes from a table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from losscheck.errors import UsageError
from losscheck.models.devices import dtype_name, resolve_dtype
from losscheck.report import Verdict
from losscheck.report.divergence import Cause
from losscheck.stats.counts import binomial_at_least

Array = NDArray[Any]
Basis = Literal["model", "second server", "own logprobs"]

# With no model to measure on: the most that a gap moved between two shapes or two paths of GPT-2
# and SmolLM2. In bfloat16 that is four steps at a logit between 16 and 32, where most models have
# their best. Engines that compute in float32 often keep a float16 cache.
_UNMEASURED = {torch.float32: 0.02, torch.float16: 0.07, torch.bfloat16: 0.5}

LOWEST = -80.0  # a float32 probability underflows below this logprob; engines report anything

# Two float32 engines differ by about 1e-4 in a logit, and llama.cpp, whose cache is float16 even
# then, by 4e-3.
FLOAT32_MARGIN = 0.01

# A server's own logprobs come from the logits that it sampled from, and are at worst held in
# bfloat16.
_OWN_MARGIN = 0.03

# Noise passes 4 deviations at 1 position in 30,000 if it is normal, and the margin must be about
# that wide for it to show. Where the tails are heavier, the low-precision copy's own 99.9th
# percentile rules.
_DEVIATIONS = 4
_PERCENTILE = 99.9
_CONTENDERS = 4  # the leaders whose margins make up that percentile

# Another engine rounds in other places, and may round the logits twice. So a gap is a fault only
# at twice the allowance; between the two it is unknown.
FAULT_FACTOR = 2

# Rounding's errors have a long tail: this share of logprobs may pass even a generous allowance.
STRAY_RATE = 2e-3
# Where rounding can change an expert, logprobs jump. In random models with 2 of 16 experts, about
# 1 position in 20 passes its allowance. Twice that is allowed where no copy can measure the rate.
JUMP_RATE = 0.1
_DOUBT = 1 / 50  # a rate that an honest subject shows this rarely does not pass

# Storing two logits moves their gap by a step, and two runs can differ by twice that.
_GRID_STEPS = 3

# float32 is as precise as the reference, so a bfloat16 low-precision copy stands in for it. Its 16
# more bits shrink each error 2**16 times, but its sums round too, which over n terms costs sqrt(n):
# 128 for the widest layers.
_FLOAT32_SHARE = 128 / 2**16

# Two float32 runs of GPT-2 or SmolLM2, decode against prefill, differ by up to about 15 steps.
# Gaps of up to four times that need no low-precision copy.
_FLOAT32_STEPS = 64


@dataclass(frozen=True)
class Allowance:
    """What a `Precision` comes to for sampled tokens: a fixed margin, or what a copy in `dtype`
    does where that is more."""

    margin: float  # on the gap between two logits; beyond it a token is impossible
    dtype: torch.dtype | None = None
    exact: bool = False  # float32, where one impossible token is proof
    systematic: float = 1.0  # the share of the margin that may lean one way on every token

    def __str__(self) -> str:
        fixed = f"may move the gap between two logits by {self.margin * self.systematic:g}"
        fixed += f", and a fault starts at {self.margin:g}" if self.systematic < 1 else ""
        if self.dtype is None:
            return f"Rounding {fixed}."
        measured = (
            f"Rounding is allowed for by a floor of twice what it does to an honest "
            f"{dtype_name(self.dtype)} copy of the model on the same tokens."
        )
        tolerant = self.margin > FLOAT32_MARGIN
        return f"{measured} Where that is less, it {fixed}." if tolerant else measured


@dataclass(frozen=True)
class Precision:
    """What the user says of the subject's arithmetic."""

    dtype: torch.dtype | None = None
    logit_tolerance: float | None = None

    def __post_init__(self) -> None:
        tolerance = self.logit_tolerance
        if tolerance is not None and not (
            isinstance(tolerance, Real) and 0 <= tolerance < math.inf
        ):
            raise UsageError(f"the logit tolerance must be finite and 0 or more, not {tolerance}")

    @classmethod
    def of(cls, dtype: Any = None, logit_tolerance: float | None = None) -> "Precision":
        return cls(resolve_dtype(dtype) if dtype else None, logit_tolerance)

    @property
    def unmeasured(self) -> float:
        """The allowance, in nats, where there is no model to measure it on."""
        return max(_UNMEASURED[self.assumed], self.logit_tolerance or 0.0)

    def for_sampling(self, basis: Basis) -> Allowance:
        """The allowance for sampled tokens whose distribution is known from `basis`."""
        least = FLOAT32_MARGIN if basis == "model" else _OWN_MARGIN
        stated = self.unmeasured if basis == "second server" else self.logit_tolerance or 0.0
        margin = max(FAULT_FACTOR * stated, least)
        measured = basis == "model" and self.assumed != torch.float32
        return Allowance(
            margin,
            dtype=self.assumed if measured else None,
            exact=basis == "model" and self.dtype == torch.float32 and margin == least,
            systematic=(stated if basis == "second server" else max(stated, least)) / margin,
        )

    @property
    def assumed(self) -> torch.dtype:
        """The dtype to judge by. With nothing said, it is the coarsest."""
        return self.dtype or (torch.bfloat16 if self.logit_tolerance is None else torch.float32)

    @property
    def relative_error(self) -> float:
        """What one layer's arithmetic may do to a value, as a share of it."""
        share = _FLOAT32_SHARE if self.assumed == torch.float32 else 1
        return share * torch.finfo(self.low_precision_dtype).eps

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
class MarginNoise:
    """The error that the layers add to a margin, in nats, over a whole run.

    Storing the two logits can close one more step of the dtype.
    """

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


def margin_errors(errors: np.ma.MaskedArray) -> np.ma.MaskedArray:
    """At each position, how far the margins of the best few tokens moved."""
    return abs(errors[:, 1:_CONTENDERS] - errors[:, :1])


def usual_reach(errors: Sequence[np.ma.MaskedArray]) -> float:
    """The most that noise adds at an ordinary position. The median leaves out the jumps."""
    return _DEVIATIONS * float(np.median(local_deviations(np.ma.concatenate(errors))))


def by_jumps(seen: Array, honest: Array, copies: int, alpha: float) -> Verdict:
    """The verdict on a subject's counts of jumps of several sizes, beside a copy's mean counts.

    If the subject jumps at most `FAULT_FACTOR` times as often as a copy, each jump of them all is
    the subject's with at most a known chance. That makes a binomial test, which needs no estimate
    of the rate itself.
    """
    chance = FAULT_FACTOR / (FAULT_FACTOR + copies)
    least = len(seen) * min(
        float(binomial_at_least(ours, ours + theirs * copies, chance))
        for ours, theirs in zip(seen, honest, strict=True)
    )
    return "fail" if least <= alpha else "inconclusive" if least <= _DOUBT else "pass"


def pooled(errors: Sequence[np.ma.MaskedArray]) -> MarginNoise:
    if not errors:
        return MarginNoise()
    rows = np.ma.concatenate(errors)
    margins = margin_errors(rows).compressed()
    return MarginNoise(
        positions=len(rows),
        deviation=float(np.sqrt(np.mean(local_deviations(rows) ** 2))),
        extreme=float(np.percentile(margins, _PERCENTILE)) if len(margins) else 0.0,
    )


def least_allowance(float32_steps: Array, precision: Precision) -> Array:
    """What is allowed before anything is measured."""
    return np.maximum(_FLOAT32_STEPS * float32_steps, precision.logit_tolerance or 0)


def cause_of(gap: float, allowance: float, grid: float = 0.0) -> Cause:
    """`grid` is the step that the logits were seen to be stored in, where it is coarse."""
    if gap <= allowance:
        return "rounding"
    return "fault" if gap > max(FAULT_FACTOR * allowance, _GRID_STEPS * grid) else "unknown"
