"""Making sure that lost replies cannot bias the sampled judge's verdict."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from losscheck.judges.endings import Limits, hides_its_stop
from losscheck.judges.judge import SampledJudge, merge
from losscheck.judges.results import Results
from losscheck.report import Finding
from losscheck.transcript import Generation

_SAMPLING_CHECKS = ("distribution", "support")
_SMALLEST_LOG_ALPHA = -700  # a float ends near exp(-745)

Parts = Sequence[Mapping[str, Any]]
"""What `SampledJudge.partial` gives, for each shard."""


@dataclass
class LossAwareJudge:
    """A judge, and a count of the draws that it never saw."""

    judge: SampledJudge
    limits: Limits
    alpha: float  # of a false fail where draws were lost; it is spent beside the judge's own
    live: bool = True  # whether each line answers a request of its own, and cannot be a copy
    losses: int = 0
    wholes: Sequence["LossAwareJudge"] = field(default=(), repr=False)

    def part(self, alpha: float | None = None, resolution: float | None = None) -> "LossAwareJudge":
        """As `SampledJudge.part`. An `alpha` is split between the judge and the losses."""
        half = alpha and alpha / 2
        judge, wholes = self.judge.part(half, resolution), [self, *self.wholes]
        return LossAwareJudge(judge, self.limits, half or self.alpha, self.live, wholes=wholes)

    def add(
        self,
        generations: Sequence[Generation],
        reference: Callable[[Generation], Generation] | None = None,
    ) -> None:
        """Failed requests belong among `generations`. `reference` gives a line's top logprobs."""
        lost = sum(losses_in(generation, self.limits) for generation in generations)
        for each in (self, *self.wholes):
            each.losses += lost
        lines = [_for_judge(generation) for generation in generations]
        self.judge.add(lines, [*map(reference, lines)] if reference else None, live=self.live)

    @property
    def proven(self) -> bool:
        if self.judge.verdict != "fail":
            return False
        return not self.losses or _stands([self.judge.partial()], self.losses, self.alpha)

    def conclude(self, results: Results) -> None:
        parts = [self.judge.partial()] if self.losses else []
        results.notes += self.judge.notes()
        allow_for_losses(self.judge.findings(), parts, self.losses, self.alpha, results)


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
    unnamed = _is_partly_known(generation) or (
        generation.mismatch and not generation.output_is_exact
    )
    failed = generation.failure and not generation.refused  # a refusal comes before any draw
    return generation.redraws + bool(failed or unnamed or hidden)


def log_alpha_after(losses: int, alpha: float) -> float:
    """The level at which a fail stays a fail, whichever draws were lost.

    Seeing a draw only if it is not lost raises the chance of any event by at most 1 / (1 - f),
    where f is the chance of the loss. Over a run that is exp(L), with L the sum of -log(1 - f).
    The number of losses bounds L: exp((1 - 1/e) L - losses) stays under 2 / alpha at all times,
    but for a chance of alpha / 2.
    """
    level = math.log(alpha / 2)
    return level - (losses - level) / (1 - 1 / math.e)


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
    level = log_alpha_after(losses, alpha)
    stricter = {"alpha": math.exp(max(level, _SMALLEST_LOG_ALPHA))}
    findings = merge([{**part, "terms": part["terms"] | stricter} for part in parts])
    fails = any(each.check in _SAMPLING_CHECKS and each.verdict == "fail" for each in findings)
    return fails and (level >= _SMALLEST_LOG_ALPHA or most_evidence(findings) > -2 * level)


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
        return Generation(
            token_ids=[],
            settings={"temperature": 0},
            failure=generation.failure,
            refused=generation.refused,
        )
    return judgeable(generation)


def most_evidence(findings: Iterable[Finding]) -> float:
    values = (each.details.get("log_e_value") for each in findings)
    return max((value for value in values if isinstance(value, float)), default=0.0)
