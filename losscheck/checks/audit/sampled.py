"""Feeding generations to the judge, and making sure that lost replies cannot bias its verdict."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from losscheck.checks.audit.baseline import Reference
from losscheck.checks.audit.job import Found, Job
from losscheck.checks.diagnosis.endings import Limits, says_stopped
from losscheck.checks.judge import Judge
from losscheck.report import Finding
from losscheck.settings import Settings
from losscheck.transcript import Generation

_SAMPLING_CHECKS = ("distribution", "support")
_SMALLEST_LOG_ALPHA = -700  # a float ends near exp(-745)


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
    unseen = (
        generation.failure or _is_partly_known(generation) or _hides_its_end(generation, limits)
    )
    return generation.redraws + bool(unseen)


def _hides_its_end(generation: Generation, limits: Limits) -> bool:
    ids, stated = generation.token_ids or [], generation.settings
    budget = stated.get("max_new_tokens")
    early = len(ids) < budget if budget else says_stopped(generation)
    if not early or generation.finish_reason == "length" or not generation.output_is_exact:
        return False
    if stated.get("stop") or Settings.from_mapping(stated).ends(ids):
        return False
    if limits.eos_token_ids is None:  # engines that list ids list the EOS too
        return generation.token_texts is not None
    return not any(token in limits.eos_token_ids for token in ids[-1:])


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
        size += len(generation.token_ids or ()) + 1
        if size >= tokens:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@dataclass
class Hearing:
    """One judge for the whole audit, and a stricter one for a fail that follows lost replies."""

    job: Job
    limits: Limits
    reference: Reference | None = None
    losses: int = 0
    _scored: list[Generation] = field(default_factory=list)  # by the reference, one for each line

    def __post_init__(self) -> None:
        self.judge = self._new_judge(self.job.share("tokens"))

    def add(self, batch: list[Generation]) -> None:
        self.losses += sum(losses_in(generation, self.limits) for generation in batch)
        lines = [_for_judge(generation) for generation in batch]
        scored = [*map(self.reference.score, lines)] if self.reference else None
        self._scored += scored or ()
        self.judge.add(lines, scored)

    @property
    def settled(self) -> bool:
        """Whether more tokens would not change the verdict."""
        if self.judge.verdict != "inconclusive":
            return self.judge.verdict == "pass" or self._outweighs_losses()
        findings = self.judge.findings()
        faulty = any(each.check == "logprobs" and each.verdict == "fail" for each in findings)
        alone = not (self.job.target or self.reference)
        excused = _evidence(findings) > -math.log(self.job.alpha) + 10
        return excused or (alone and faulty) or not self.judge.tokens

    @property
    def proven(self) -> bool:
        return self.judge.verdict == "fail" and self._outweighs_losses()

    def conclude(self, heard: Iterable[Generation], found: Found) -> None:
        """Add the findings. `heard` repeats the generations that were added."""
        findings = self.judge.findings()
        if self.losses:
            found.notes.append(
                f"{self.losses:,} sampled draws went unseen (failed or redrawn requests, tokens "
                "that cannot be named, or a stop that is left out). That may depend on the output, "
                "so a fail needs more evidence than they could make."
            )
            if self.judge.verdict == "fail" and not self._stands(heard):
                findings = [self._doubted(finding) for finding in findings]
        found.findings += findings
        found.notes += self.judge.notes()

    def _new_judge(self, alpha: float) -> Judge:
        return self.job.judge(alpha, self.reference.tolerance if self.reference else None)

    def _level(self) -> float:
        return log_alpha_after(self.losses, self.job.share("tokens after losses"))

    def _outweighs_losses(self) -> bool:
        """A quick guess at `_stands`, for when to stop. The judge keeps part of alpha back."""
        return not self.losses or _evidence(self.judge.findings()) > 3 - self._level()

    def _stands(self, heard: Iterable[Generation]) -> bool:
        judge = self._new_judge(math.exp(max(self._level(), _SMALLEST_LOG_ALPHA)))
        judge.add(map(_for_judge, heard), self._scored if self.reference else None)
        beyond_floats = self._level() < _SMALLEST_LOG_ALPHA
        return judge.verdict == "fail" and (not beyond_floats or self._outweighs_losses())

    def _doubted(self, finding: Finding) -> Finding:
        if finding.verdict != "fail" or finding.check not in _SAMPLING_CHECKS:
            return finding
        message = (
            f"{finding.message} But the {self.losses:,} unseen draws could account for that. More "
            "tokens would settle it, as would a server that honours seeds and lists every id."
        )
        return finding.model_copy(update={"verdict": "inconclusive", "message": message})


def _for_judge(generation: Generation) -> Generation:
    if generation.failure:  # an empty line, so that the others keep their numbers
        return Generation(token_ids=[], settings={"temperature": 0})
    return judgeable(generation)


def _evidence(findings: Iterable[Finding]) -> float:
    values = (each.details.get("log_e_value") for each in findings)
    return max((value for value in values if isinstance(value, float)), default=0.0)
