"""Two columns of logprobs, summed up as they stream by, in memory that does not grow."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import logsumexp

from losscheck.judges.logprobs.structure import NOT_REPORTED
from losscheck.judges.rounding import FAULT_FACTOR, JUMP_RATE, LOWEST, Array, Precision
from losscheck.judges.trainer import gaps
from losscheck.settings import FILTERS
from losscheck.stats.betting import excess_log_e_value
from losscheck.transcript import Generation

SHIFTS = (-2, -1, 1, 2)
SAMPLE_TOKENS = 2**17  # enough to see a rate of 1 in 10,000
_BATCH_TOKENS = 2**16
_WORST_LINES = 8
_ABOVE_ZERO = 0.01  # a logprob that was held in bfloat16 can pass 0 by about this much
_ODD = np.uint64(0x9E3779B97F4A7C15)

TOKEN = np.dtype(
    [
        ("key", "u8"),  # a hash of the token and all that came before it
        ("line", "i8"),
        ("position", "i4"),
        ("sampler", "f8"),
        ("trainer", "f8"),
        ("allowance", "f4"),
        ("excess", "f4"),  # see `gaps.excess`
        ("shifted", "f4", len(SHIFTS)),  # the trainer's values at the places around it
    ]
)


@dataclass(frozen=True)
class Rollout:
    number: int
    sampler: Array
    trainer: Array
    sampled: Array  # whether each token is evidence
    reported: Array | None = None  # whether it has both values; None if all do
    tokens: Array | None = None
    prompt: int = 0  # a hash
    temperature: Array | float = 1.0

    @classmethod
    def of(cls, number: int, line: Generation) -> "Rollout":
        columns = line.logprobs or [], line.trainer_logprobs or []
        sampler, trainer = (np.array(column, float) for column in columns)
        reported = None
        if np.isnan(sampler + trainer).any():  # a null is no claim, but NaN is a wrong one
            reported = np.array([None not in pair for pair in zip(*columns, strict=True)])
        return cls(
            number,
            sampler,
            trainer,
            np.array(line.mask, bool) if line.mask else np.ones(len(sampler), bool),
            reported,
            np.array(line.token_ids) if line.token_ids else None,
            hash(tuple(line.prompt_token_ids or ())),
            line.settings.get("temperature") or 1.0,
        )


@dataclass
class Columns:
    """Exact sums over every token, and an even sample of the distinct ones for the tests."""

    precision: Precision
    stated: set[str] = field(default_factory=set)  # the settings that are on in any rollout
    lines: int = 0
    last: int = 0  # the number of the last line
    longest: int = 0
    tokens: int = 0
    unreported: int = 0
    invalid: int = 0
    first_invalid: str = ""
    sums: dict[str, float] = field(default_factory=dict)
    least: float = math.inf  # of trainer - sampler, as is the next
    most: float = -math.inf
    most_deviation: float = 0.0
    # The log of the sum of whole rollouts' ratios, and of their squares; then as rounding predicts.
    by_sequence: Array = field(default_factory=lambda: np.full(4, -np.inf))
    worst: Any = None  # the TOKEN with the largest excess
    worst_lines: list[tuple[float, int]] = field(default_factory=list)  # log e-value and number
    _sample: Array = field(default_factory=lambda: np.zeros(0, TOKEN))
    _waiting: list[dict[str, Array]] = field(default_factory=list)
    _size: int = 0

    def add(self, rollout: Rollout) -> None:
        if not rollout.sampled.any():
            return
        self.lines, self.last = self.lines + 1, rollout.number
        self.longest = max(self.longest, len(rollout.sampler))
        for piece in _pieces(rollout):
            self._waiting.append(piece)
            self._size += len(piece["sampler"])
            if self._size >= _BATCH_TOKENS:
                self._flush()

    def sample(self) -> Array:
        """The TOKENs with the lowest keys. The sums are complete once this has been called."""
        self._flush()
        return self._sample

    def _flush(self) -> None:
        if not self._waiting:
            return
        batch = {
            name: np.concatenate([p[name] for p in self._waiting]) for name in self._waiting[0]
        }
        self._waiting, self._size = [], 0
        usable = self._usable(batch)
        if not usable.any():
            return
        rows = np.zeros(len(usable), TOKEN)
        for name in ("line", "position"):
            rows[name] = batch[name]
        for name in ("sampler", "trainer"):
            rows[name] = batch[name].clip(LOWEST, 0)
        by_values = _mixed(batch["sampler"].view("u8")) + batch["trainer"].view("u8")
        rows["key"] = _mixed(np.where(batch["token"] < 0, by_values, batch["key"]))
        # Logprobs that are taken after a low temperature have their logits' errors divided by it.
        cooling = np.where(batch["temperature"] > 0, batch["temperature"], 1).clip(max=1)
        rows["allowance"] = self.precision.unmeasured / cooling
        for place, shift in enumerate(SHIFTS):
            alike = np.roll(usable, -shift) & (np.roll(rows["line"], -shift) == rows["line"])
            rows["shifted"][:, place] = np.where(alike, np.roll(rows["trainer"], -shift), np.nan)
        rows = rows[usable]
        rows["excess"] = gaps.excess(rows["sampler"], rows["trainer"], rows["allowance"])
        self._sum(rows)
        if len(self._sample) == SAMPLE_TOKENS:
            rows = rows[rows["key"] < self._sample["key"][-1]]
        # Rounding repeats its error after a repeated prefix, so that counts once.
        rows = np.concatenate([self._sample, rows])
        self._sample = rows[np.unique(rows["key"], return_index=True)[1][:SAMPLE_TOKENS]]

    def _usable(self, batch: dict[str, Array]) -> Array:
        sampler, trainer, sampled = batch["sampler"], batch["trainer"], batch["sampled"]
        reported = batch["reported"] & (sampler != NOT_REPORTED) & (trainer != NOT_REPORTED)
        if not self.stated.isdisjoint(FILTERS):
            reported &= trainer != -np.inf  # rounding can move a token across a filter's edge
        valid = (sampler <= _ABOVE_ZERO) & (trainer <= _ABOVE_ZERO)
        wrong = np.flatnonzero(sampled & reported & ~valid)
        if len(wrong) and not self.invalid:
            at = wrong[0]
            self.first_invalid = (
                f"generation {batch['line'][at] + 1}, token {batch['position'][at]}, the sampler "
                f"has {sampler[at]:.4g} and the trainer {trainer[at]:.4g}"
            )
        self.invalid += len(wrong)
        self.unreported += int((sampled & ~reported).sum())
        return sampled & reported & valid

    def _sum(self, rows: Array) -> None:
        gap = rows["trainer"] - rows["sampler"]
        variance = gaps.deviation(rows["sampler"], rows["trainer"], rows["allowance"]) ** 2
        terms = {
            "gap": gap,
            "size": np.abs(gap),
            "ratio less 1": np.expm1(gap),
            "squared ratio": np.exp(2 * gap),
            "deviation": np.sqrt(variance),
            "variance": variance,
        }
        self.tokens += len(rows)
        self.sums = {name: self.sums.get(name, 0.0) + float(v.sum()) for name, v in terms.items()}
        self.least, self.most = min(self.least, gap.min()), max(self.most, gap.max())
        self.most_deviation = max(self.most_deviation, terms["deviation"].max())
        worst = rows[rows["excess"].argmax()].copy()
        if self.worst is None or worst["excess"] > self.worst["excess"]:
            self.worst = worst
        numbers, line = np.unique(rows["line"], return_inverse=True)
        whole, spread = np.bincount(line, gap), np.bincount(line, variance)
        logs = logsumexp([whole, 2 * whole, np.zeros_like(spread), spread], axis=1)
        self.by_sequence = np.logaddexp(self.by_sequence, logs)
        strays, sizes = np.bincount(line, rows["excess"] > FAULT_FACTOR), np.bincount(line)
        suspects = [
            (excess_log_e_value(strays[at], JUMP_RATE * sizes[at]), int(numbers[at]))
            for at in np.flatnonzero(strays > JUMP_RATE * sizes)
        ]
        self.worst_lines = heapq.nlargest(_WORST_LINES, self.worst_lines + suspects)


def _pieces(rollout: Rollout) -> Iterator[dict[str, Array]]:
    """Its columns, in parts of a bounded length."""
    key = np.array([rollout.prompt]).astype("u8")
    for start in range(0, len(rollout.sampler), _BATCH_TOKENS):
        part = slice(start, start + _BATCH_TOKENS)
        sampler = rollout.sampler[part].astype(float)
        size, given = len(sampler), rollout.temperature
        position = np.arange(start, start + size)
        tokens = np.full(size, -1) if rollout.tokens is None else rollout.tokens[part]
        key = key[-1] + _mixed(tokens.astype("u8") * _ODD + position.astype("u8")).cumsum()
        yield {
            "key": key,
            "line": np.full(size, rollout.number),
            "position": position,
            "token": tokens,
            "sampler": sampler,
            "trainer": rollout.trainer[part].astype(float),
            "sampled": rollout.sampled[part],
            "reported": np.ones(size, bool) if rollout.reported is None else rollout.reported[part],
            "temperature": given[part] if isinstance(given, np.ndarray) else np.full(size, given),
        }


def _mixed(values: Array) -> Array:
    """A hash of each 64-bit value."""
    for shift in (32, 29):
        values = (values ^ (values >> np.uint64(shift))) * _ODD
    return values ^ (values >> np.uint64(32))
