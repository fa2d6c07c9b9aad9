"""What a verdict rests on, beside the totals. It is the same in every shard of a transcript."""

import math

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
    router: bool = False  # whether honest rounding can make single logits jump
    copied: bool = False
    lines: int = 0


# How alpha is shared out.
DISTRIBUTION_SHARE, DUPLICATES_SHARE, SUPPORT_SHARE = 0.75, 0.05, 0.1
LOGPROBS_SHARE, RANKS_SHARE = 0.05, 0.05

# Evidence short of proof still forbids a pass. Honest tokens end above 50 to 1 in at most one run
# in 50, and far more seldom in practice, since nearly every bet has lost by then.
SUSPICION = math.log(50)
