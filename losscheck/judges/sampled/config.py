"""What a verdict rests on, beside the totals. It is the same in every shard of a transcript."""

from losscheck.report.exhibits import Record


class JudgeConfig(Record):
    alpha: float
    resolution: float
    distributions: list[str]  # the candidates, of which one must fit: orders, or readings
    conventions: list[str]  # likewise for logprobs
    checks: list[str]
    basis: str  # "model", "own logprobs" or "second server"
    rounding: str  # the allowance, in words
    low_precision: bool
    exact: bool
    draft: bool
    copied: bool = False
    lines: int = 0


# How alpha is shared out.
DISTRIBUTION_SHARE, SUPPORT_SHARE, LOGPROBS_SHARE, RANKS_SHARE = 0.8, 0.1, 0.05, 0.05
