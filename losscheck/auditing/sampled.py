"""Feeding an audit's generations to the judge, until more would be wasted."""

import math
from collections.abc import Iterable, Iterator

from losscheck.auditing.baseline import Reference
from losscheck.auditing.options import AuditOptions
from losscheck.judges.endings import Limits
from losscheck.judges.losses import LossAwareJudge, most_evidence
from losscheck.judges.results import Results
from losscheck.transcript import Generation

# A pass can come after 600 predictable tokens. A temperature of 1.1, or a fault under just one of
# the round's settings, takes about twice that to show.
_LEAST_FOR_A_PASS = 2000


def batches(generations: Iterable[Generation], tokens: int) -> Iterator[list[Generation]]:
    batch, size = [], 0
    for generation in generations:
        batch.append(generation)
        size += len(generation.token_ids or generation.text or ()) + 1
        if size >= tokens:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class SampledAudit:
    def __init__(
        self,
        options: AuditOptions,
        reference: Reference | None = None,
        shard: tuple[int, int] = (0, 1),
        live: bool = False,
    ) -> None:
        self.options, self.reference = options, reference
        self.judge = options.judge(reference.tolerance if reference else None, shard)
        alpha = options.share("tokens after losses")
        self.whole = LossAwareJudge(self.judge, Limits.of(options.target), alpha, live)
        self.scorer = reference.score if reference else None

    def add(self, batch: list[Generation]) -> None:
        self.whole.add(batch, self.scorer)

    @property
    def proven(self) -> bool:
        return self.whole.proven

    @property
    def settled(self) -> bool:
        """Whether more tokens would be wasted."""
        if (verdict := self.judge.verdict) != "inconclusive":
            return self.judge.tokens >= _LEAST_FOR_A_PASS if verdict == "pass" else self.proven
        findings = self.judge.findings()
        faulty = any(each.check == "logprobs" and each.verdict == "fail" for each in findings)
        alone = not (self.options.target or self.reference)
        unprovable = most_evidence(findings) > -2 * math.log(self.options.alpha)  # and no fail
        return unprovable or (alone and faulty) or not self.judge.tokens

    def conclude(self, results: Results) -> None:
        self.whole.conclude(results)
