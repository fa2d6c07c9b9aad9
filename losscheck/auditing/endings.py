"""The `length` and `stopping` checks: where each output ended, against where it should have."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from losscheck.judges.endings import Limits, Violation, early_stop, ending_findings, overrun
from losscheck.models.compat import context_length
from losscheck.models.loading import ModelCopies
from losscheck.report import Finding
from losscheck.transcript import Generation

_PASSED = {"length": "stay within their budget", "stopping": "run past none of their stops"}
_STOPS = ("eos_token_ids", "stop_sequences")


def limits_of(model: ModelCopies | None) -> Limits:
    return Limits(model.eos_token_ids, context_length(model.config)) if model else Limits()


def check_endings(generations: Iterable[Generation], model: ModelCopies | None) -> list[Finding]:
    """Running on fails. Ending early only warns: a full context or a server's cap does that too."""
    limits, violations = limits_of(model), []
    judged: Counter[str] = Counter()
    for index, given in enumerate(generations):
        if given.failure:
            continue
        exact, stated = given.output_is_exact, given.settings
        generation = given.model_copy(update={"retokenised": not exact})
        judged["length"] += exact and "max_new_tokens" in stated
        judged["stopping"] += bool(stated.get("stop") or (exact and any(map(stated.get, _STOPS))))
        early = early_stop(generation, limits)
        violation = overrun(generation) or _past_stop_string(generation, model)
        if violation := violation or (early and replace(early, certain=False)):
            violations.append((index, generation, violation))
    findings = [
        finding if finding.verdict == "fail" else finding.model_copy(update={"verdict": "warning"})
        for finding in ending_findings("", violations)
    ]
    for check, wording in _PASSED.items():
        if judged[check] and all(finding.check != check for finding in findings):
            message = f"All {judged[check]:,} outputs that could be judged {wording}."
            findings.append(Finding(check=check, verdict="pass", message=message))
    return findings


def _past_stop_string(generation: Generation, model: ModelCopies | None) -> Violation | None:
    text = generation.text or ""
    for stop in filter(None, generation.settings.get("stop", ())):
        so_far = _growing_text(generation, model)
        kept = next((count for count, shown in enumerate(so_far, 1) if stop in shown), None)
        if kept is not None and kept < len(so_far):
            which = "it" if stop in text else "its text ends there, but its list of tokens"
            return Violation("stopping", kept, f"meets the stop {stop!r}, and {which} runs on")
        if kept is None and text.partition(stop)[2].strip():
            return Violation("stopping", 0, f"has text beyond the stop {stop!r}")
    return None


def _growing_text(generation: Generation, model: ModelCopies | None) -> Sequence[str]:
    """The text after each token, where the tokens are the subject's own."""
    ids = generation.token_ids or []
    if generation.retokenised:
        return ()
    if model and model.tokenizer and all(token < model.vocabulary for token in ids):
        return model.tokenizer.batch_decode([ids[: end + 1] for end in range(len(ids))] or [[]])
    return list(accumulate(generation.token_texts or ()))
