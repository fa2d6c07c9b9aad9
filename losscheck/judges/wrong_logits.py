"""Telling wrong logits from a wrong sampler, which look alike in sampled tokens."""

from collections.abc import Sequence

from losscheck.report import Finding

CAUSE = (
    "the logits are not the model's, as with other weights, a bad conversion, a wrong context or "
    "an unstated penalty"
)
_SIGNS = {"greedy", "logprobs[values]"}
_GUESSES = {"distribution", "support"}


def with_wrong_logits_blamed(findings: Sequence[Finding]) -> list[Finding]:
    """Put aside the sampled judge's guess at a cause, where the other judges rule it out.

    Its guesses take the logits to be right. But no fault of a temperature, a filter or a verifier
    changes both the greedy tokens and the logprobs, in a way that neither judge can name.
    """
    fails = [each for each in findings if each.verdict == "fail"]
    unexplained = {each.label for each in fails if each.cause is None}
    if not unexplained >= _SIGNS or any(each.details.get("triggers") for each in fails):
        return list(findings)
    return [
        each.model_copy(update={"cause": CAUSE})
        if each.verdict == "fail" and (each.label in _SIGNS or each.check in _GUESSES)
        else each
        for each in findings
    ]
