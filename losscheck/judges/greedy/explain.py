"""The words for a divergence, shared by the comparisons with and without a model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from losscheck.report import Divergence, Finding, Side, Verdict, worst
from losscheck.report.divergence import Cause

SideAtFault = Literal["baseline", "candidate", "both"] | None

VERDICTS: Mapping[Cause, Verdict] = {
    "tie": "pass",
    "rounding": "pass",
    "fault": "fail",
    "unknown": "inconclusive",
}
_HARMLESS = (
    "Nothing to fix: the outputs part here because each goes on from its own token. For outputs "
    "that match, run both sides in float32 or with batch-invariant kernels."
)
NEXT_STEPS: Mapping[Cause, str] = {
    "tie": _HARMLESS,
    "rounding": _HARMLESS,
    "unknown": "Pass --model, or record top logprobs and the settings on both sides.",
    "fault": (
        "Look at the step that made this token: the cache after a rejection, the position ids, and "
        "whether the draft was verified. If both sides are at fault, check the model and the "
        "settings. If the engine is quantised, pass --logit-tolerance."
    ),
}


class Explanation(NamedTuple):
    cause: Cause
    explanation: str
    margin: float | None = None
    side_at_fault: SideAtFault = None
    next_step: str = ""


def divergence_of(
    number: int,
    index: int,
    tokens: Sequence[int | None],
    sides: Sequence[Side],
    explained: Explanation,
    **shown: Any,
) -> Divergence:
    """`tokens` and `sides` are the baseline's, then the candidate's. `shown` has its exhibits."""
    return Divergence(
        prompt_index=number,
        index=index,
        baseline_token=tokens[0],
        candidate_token=tokens[1],
        margin=explained.margin,
        side_at_fault=explained.side_at_fault,
        cause=explained.cause,
        baseline=sides[0],
        candidate=sides[1],
        explanation=explained.explanation,
        next_step=explained.next_step or NEXT_STEPS[explained.cause],
        **shown,
    )


def at_fault(faulty: Sequence[bool]) -> SideAtFault:
    baseline, candidate = faulty
    if baseline:
        return "both" if candidate else "baseline"
    return "candidate" if candidate else None


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def own_view(listed: Mapping[Any, float], token: Any) -> str:
    """A token's logprob and rank in a side's own list."""
    if token not in listed:
        return f"not in its top {len(listed)}"
    rank = 1 + sum(value > listed[token] for value in listed.values())
    return f"{listed[token]:.4f} (rank {rank})"


def as_finding(divergences: Sequence[Divergence], prompts: int) -> Finding:
    """The verdict that the divergences' causes add up to."""
    if not prompts:
        message = "There is no token to judge."
        return Finding(
            check="greedy", scenario="divergences", verdict="inconclusive", message=message
        )
    causes = Counter(divergence.cause for divergence in divergences)
    counted = ", ".join(f"{causes[cause]} {cause}" for cause in VERDICTS if causes[cause])
    out_of = f"{prompts} prompt{'s' * (prompts != 1)}"
    return Finding(
        check="greedy",
        scenario="divergences",
        verdict=worst(["pass", *(VERDICTS[cause] for cause in causes)]),
        message=f"The outputs differ on {len(divergences)} of {out_of}: {counted}."
        if divergences
        else f"The outputs are the same on {out_of}.",
        details={"prompts": prompts, **{str(cause): count for cause, count in causes.items()}},
    )
