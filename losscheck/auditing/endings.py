"""An audit's call of the judge of endings."""

from collections.abc import Iterable

from losscheck.judges.endings import Limits, judge_endings
from losscheck.models.loading import ModelCopies
from losscheck.report import Finding
from losscheck.transcript import Generation


def check_endings(generations: Iterable[Generation], model: ModelCopies | None) -> list[Finding]:
    return judge_endings(generations, Limits.of(model))
