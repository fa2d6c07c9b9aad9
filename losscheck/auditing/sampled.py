"""Feeding generations to the judge, and making sure that lost replies cannot bias its verdict."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from losscheck.auditing.baseline import Reference
from losscheck.auditing.options import SHARES, AuditOptions, Results
from losscheck.judges.endings import Limits, hides_its_stop
from losscheck.judges.judge import merge
from losscheck.report import Finding
from losscheck.transcript import Generation

_SAMPLING_CHECKS = ("distribution", "support")
_SMALLEST_LOG_ALPHA = -700  # a float ends near exp(-745)
# A pass can come after 600 predictable tokens. A temperature of 1.1, or a fault under just one of
# the round's settings, takes about twice that to show.
_LEAST_FOR_A_PASS = 2000

Parts = Sequence[Mapping[str, Any]]
"""What `SampledJudge.partial` gives, for each shard."""


def is_greedy(generation: Generation) -> bool:
    return generation.settings.get("temperature") == 0


def judgeable(generation: Generation) -> Generation:
    """The generation up to where its ids stop being the subject's own, if any of them are."""
    if not _is_partly_known(generation):
        return generation
    trust = {"retokenised": generation.prompt_retokenised, "exact_tokens": None}
    return generation.head(generation.exact_tokens or 0).model_copy(update=trust)


def _is_partly_known(generation: Generation) -> bool:
    known = generation.exact_tokens
    return known is not None and bool(known or generation.token_texts)


def losses_in(generation: Generation, limits: Limits) -> int:
    """How often a draw behind this line went unseen, for a reason that may depend on its value."""
    if is_greedy(generation):
        return 0
    by_eos = generation.output_is_exact and not generation.settings.get("stop")
    hidden = by_eos and hides_its_stop(generation, limits)
    return generation.redraws + bool(generation.failure or _is_partly_known(generation) or hidden)


def log_alpha_after(losses: int, alpha: float) -> float:
    """The level at which a fail stays a fail, whichever draws were lost.

    Seeing a draw only if it is not lost raises the chance of any event by at most 1 / (1 - f),
    where f is the chance of the loss. Over a run that is exp(L), with L the sum of -log(1 - f).
    The number of losses bounds L: exp((1 - 1/e) L - losses) stays under 2 / alpha at all times,
    but for a chance of alpha / 2.
    """
    level = math.log(alpha / 2)
    return level - (losses - level) / (1 - 1 / math.e)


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
    """The judge of an audit's tokens, and a count of the draws that it never saw."""

    def __init__(
        self,
        options: AuditOptions,
        reference: Reference | None = None,
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        self.options, self.reference, self.limits = options, reference, Limits.of(options.target)
        self.judge = options.judge(reference.tolerance if reference else None, shard)
        self.losses = 0

    def add(self, batch: list[Generation]) -> None:
        self.losses += sum(losses_in(generation, self.limits) for generation in batch)
        lines = [_for_judge(generation) for generation in batch]
        self.judge.add(lines, [*map(self.reference.score, lines)] if self.reference else None)

    @property
    def proven(self) -> bool:
        if self.judge.verdict != "fail":
            return False
        return not self.losses or _stands([self.judge.partial()], self.losses, self.options.alpha)

    @property
    def settled(self) -> bool:
        """Whether more tokens would be wasted."""
        if (verdict := self.judge.verdict) != "inconclusive":
            return self.judge.tokens >= _LEAST_FOR_A_PASS if verdict == "pass" else self.proven
        findings = self.judge.findings()
        faulty = any(each.check == "logprobs" and each.verdict == "fail" for each in findings)
        alone = not (self.options.target or self.reference)
        unprovable = _evidence(findings) > -2 * math.log(
            self.options.alpha
        )  # proof, and yet no fail
        return unprovable or (alone and faulty) or not self.judge.tokens

    def conclude(self, results: Results) -> None:
        parts = [self.judge.partial()] if self.losses else []
        results.notes += self.judge.notes()
        allow_for_losses(self.judge.findings(), parts, self.losses, self.options.alpha, results)


def allow_for_losses(
    findings: list[Finding], parts: Parts, losses: int, alpha: float, results: Results
) -> None:
    """Add a judge's findings, less any fail that the lost draws could have made."""
    if losses:
        results.notes.append(
            f"{losses:,} sampled draws went unseen (failed or redrawn requests, tokens that cannot "
            "be named, or a stop that is left out). That may depend on the output, so a fail needs "
            "more evidence than they could make."
        )
        if not _stands(parts, losses, alpha):
            findings = [_doubted(finding, losses) for finding in findings]
    results.findings += findings


def _stands(parts: Parts, losses: int, alpha: float) -> bool:
    level = log_alpha_after(losses, alpha * SHARES["tokens after losses"])
    stricter = {"alpha": math.exp(max(level, _SMALLEST_LOG_ALPHA))}
    findings = merge([{**part, "terms": part["terms"] | stricter} for part in parts])
    fails = any(each.check in _SAMPLING_CHECKS and each.verdict == "fail" for each in findings)
    return fails and (level >= _SMALLEST_LOG_ALPHA or _evidence(findings) > -2 * level)


def _doubted(finding: Finding, losses: int) -> Finding:
    if finding.verdict != "fail" or finding.check not in _SAMPLING_CHECKS:
        return finding
    message = (
        f"{finding.message} But the {losses:,} unseen draws could account for that. More tokens "
        "would settle it, as would a server that honours seeds and lists every id."
    )
    return finding.model_copy(update={"verdict": "inconclusive", "message": message})


def _for_judge(generation: Generation) -> Generation:
    if generation.failure:  # an empty line, so that the others keep their numbers
        return Generation(token_ids=[], settings={"temperature": 0})
    return judgeable(generation)


def _evidence(findings: Iterable[Finding]) -> float:
    values = (each.details.get("log_e_value") for each in findings)
    return max((value for value in values if isinstance(value, float)), default=0.0)
