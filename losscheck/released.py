"""Released signatures that today's code spells differently. `moved` puts each under its path."""

from typing import Any

from losscheck.judges.judge import SampledJudge


class Judge(SampledJudge):
    def __init__(self, *, twin: Any = None, **keywords: Any) -> None:
        super().__init__(low_precision=twin, **keywords)
