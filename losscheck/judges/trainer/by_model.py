"""Each column against the model, which says which of the two is wrong."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from losscheck.judges.logprobs.alone import judge_logprobs
from losscheck.judges.logprobs.values import CONVENTIONS
from losscheck.judges.rounding import Precision
from losscheck.judges.trainer import causes
from losscheck.judges.trainer.columns import Columns
from losscheck.models.loading import ModelCopies
from losscheck.report import Finding, worst
from losscheck.transcript import Generation
from losscheck.transcript.stated import unapplied

SCORED_TOKENS = 16_384  # eight times what the sampled judge's pass takes
_FIELDS = {"sampler": "logprobs", "trainer": "trainer_logprobs"}
_OTHER_VALUES = ("top_logprobs", "top_logprobs_by_text", "ranks", "prompt_logprobs")
_STAGES = list(CONVENTIONS)  # the tokens were drawn from the last


@dataclass(frozen=True)
class ColumnFit:
    """One column against the model."""

    verdict: str
    conventions: Sequence[str]  # those that it fits
    tokens: int
    mean_error: float


@dataclass(frozen=True)
class Fits:
    sides: dict[str, ColumnFit]

    @property
    def agree(self) -> bool:
        """Whether both are the model's, under one convention."""
        first, second = self.sides.values()
        return not set(first.conventions).isdisjoint(second.conventions)

    @property
    def wrong(self) -> str | None:
        """Which of the two, or "both"; None if the model does not tell."""
        failed = [side for side, fit in self.sides.items() if fit.verdict == "fail"]
        fitting = [side for side, fit in self.sides.items() if fit.conventions]
        if len(fitting) == 2 and not self.agree:
            return min(self.sides, key=self._stage)
        if len(failed) == 2:
            return "both"
        return failed[0] if failed and fitting else None

    @property
    def cause(self) -> str | None:
        """Where each column is the model's, at another stage."""
        if self.agree or not all(fit.conventions for fit in self.sides.values()):
            return None
        before, after = sorted(self.sides, key=self._stage)
        if "tempered" in self.sides[after].conventions:
            return causes.TEMPERATURE.format(after) if self._stage(before) == 0 else None
        both = self._stage(before) == 0
        return (causes.TEMPERATURE_AND_FILTER if both else causes.FILTER).format(after, before)

    def _stage(self, side: str) -> int:
        return max(map(_STAGES.index, self.sides[side].conventions))

    def __str__(self) -> str:
        tokens = min(fit.tokens for fit in self.sides.values())
        first, second = (self._describe(side) for side in self.sides)
        said = f"Against the model, on {tokens:,} tokens, {first}, and {second}."
        if self.wrong == "both":
            return f"{said} Both columns are wrong, or the model or the settings are others."
        return f"{said} The {self.wrong}'s column is wrong." if self.wrong else said

    def _describe(self, side: str) -> str:
        fit = self.sides[side]
        if not fit.conventions:
            how = "beyond rounding" if fit.verdict == "fail" else "in doubt"
            return f"the {side}'s logprobs are {how} (mean error {fit.mean_error:.2g})"
        told = len(fit.conventions) < len(_STAGES)
        return f"the {side}'s fit" + f" as {_STAGES[self._stage(side)]} logprobs" * told


def numbers_to_score(columns: Columns, suspects: bool) -> set[int]:
    """Evenly spread rollouts. The worst are unfair to add unless they fail."""
    step = math.ceil(columns.tokens / SCORED_TOKENS)
    worst_lines = (number for _, number in columns.worst_lines if suspects)
    return {*range(columns.last, -1, -step), *worst_lines}


def fit_to_model(
    lines: Iterable[Generation], model: ModelCopies, precision: Precision, alpha: float
) -> Fits | None:
    """None if no line has ids, both columns and settings that can be applied."""
    usable = [
        line
        for line in lines
        if line.token_ids and line.logprobs and line.trainer_logprobs and not unapplied(line)
    ]
    sides = {}
    for side, name in _FIELDS.items():
        alone = (
            line.model_copy(update=dict.fromkeys(_OTHER_VALUES) | {"logprobs": getattr(line, name)})
            for line in usable
        )
        found = judge_logprobs(alone, model, precision, alpha / len(_FIELDS))
        if not (values := [each for each in found if "conventions" in each.details]):
            return None
        sides[side] = _fit(values)
    return Fits(sides)


def _fit(findings: Sequence[Finding]) -> ColumnFit:
    details: list[dict] = [each.details for each in findings]
    return ColumnFit(
        verdict=worst(each.verdict for each in findings),
        conventions=[name for name in _STAGES if all(name in d["conventions"] for d in details)],
        tokens=sum(each["tokens"] for each in details),
        mean_error=max(each["mean_error"] for each in details),
    )
