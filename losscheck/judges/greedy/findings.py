"""What one side's tokens show, as findings."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from losscheck.judges.greedy import leniency, match_rate
from losscheck.judges.greedy.outputs import spell
from losscheck.judges.greedy.routers import judge_by_rates
from losscheck.judges.greedy.scorer import Assessed, GreedyScorer
from losscheck.judges.results import Results
from losscheck.judges.rounding import FAULT_FACTOR, MarginNoise, Precision
from losscheck.judges.sampled.config import SUSPICION
from losscheck.models.compat import has_router
from losscheck.models.devices import dtype_name
from losscheck.models.loading import ModelCopies
from losscheck.report import Chart, Finding, Series, Witness
from losscheck.report.patterns import describe_places

_LENIENT = "a lenient verifier, which accepts a draft that is merely close to the best token"


def judge_side(
    role: str, side: Sequence[Assessed], scorer: GreedyScorer, precision: Precision, alpha: float
) -> tuple[Results, Sequence[Assessed]]:
    """Judge each token alone, then their rate. `role` is empty where there is only one side.

    The side comes back with the allowances that it was judged by.
    """
    if has_router(scorer.model.config) and precision.dtype != torch.float32:
        rates, side = judge_by_rates(role, side, scorer, precision, alpha)  # it covers leniency
        return Results([_tokens_finding(role, side, scorer.model, precision), *rates]), side
    tokens = _tokens_finding(role, side, scorer.model, precision)
    if precision.logit_tolerance is not None:
        skipped = "Leniency: within a logit tolerance, any rate of near-best tokens is allowed."
        return Results([tokens], untested=[skipped]), side
    if tokens.verdict == "fail":  # any fault flips near-ties too, so their rate would add nothing
        return Results([tokens]), side
    weighed, notes = leniency.weigh(side), match_rate.note_if_low(role, side, precision, alpha)
    if rate := _leniency_finding(role, weighed, alpha):
        return Results([tokens, rate], notes=notes if rate.verdict != "fail" else []), side
    short = _too_short(role, side, weighed, alpha)
    return Results([tokens], notes=notes, untested=[short]), side


def describe_allowance(
    side: Sequence[Assessed], noise: MarginNoise, precision: Precision
) -> list[str]:
    """What the verdict rests on."""
    allowances = np.concatenate([assessed.allowances for assessed in side])
    if not len(allowances):
        return []
    limit = f"; a gap is a fault beyond {FAULT_FACTOR} times that."
    if not precision.needs_low_precision:
        return [f"A token may lie {np.median(allowances):.3g} nats below the best{limit}"]
    if not noise.positions:
        return []
    low_precision = f"a {dtype_name(precision.low_precision_dtype)} low-precision copy of the model"
    low_precision += ", scaled to float32" if precision.assumed == torch.float32 else ""
    note = (
        f"Rounding was measured at {noise.positions:,} positions on {low_precision}: "
        "its layers move a "
        f"margin by {noise.deviation:.2g} nats (root mean square). With one step for storing the "
        f"logits, a token may typically lie {np.median(allowances):.2g} nats below the best{limit}"
    )
    assumed = "No --dtype was given, so whatever bfloat16 could explain is put down to rounding."
    return [note] if precision.dtype else [note, assumed]


def quote(model: ModelCopies, token: int, before: Sequence[int] = ()) -> str:
    """A token as its id, and its text if there is a tokenizer."""
    text = f" {spell(model.tokenizer, [token], before)!r}" if model.tokenizer else ""
    return f"{token}{text}"


def gap_chart(title: str, sides: dict[str, Assessed]) -> Chart:
    """How far below the best each token lies, against what rounding allows."""
    longest = max(sides.values(), key=lambda assessed: len(assessed.gaps))

    def padded(values: np.ndarray) -> list[float]:
        return [*np.round(values.astype(float), 6), *[math.nan] * (len(longest.gaps) - len(values))]

    return Chart(
        title=title,
        x_label="new token",
        y_label="nats below the best token",
        x=[float(index) for index in range(len(longest.gaps))],
        series=[
            Series(name="rounding", y=padded(longest.allowances), style="band"),
            Series(name="fault", y=padded(FAULT_FACTOR * longest.allowances), style="limit"),
            *(Series(name=name, y=padded(a.gaps), style="points") for name, a in sides.items()),
        ],
    )


def _tokens_finding(
    role: str, side: Sequence[Assessed], model: ModelCopies, precision: Precision
) -> Finding:
    gaps = np.concatenate([assessed.gaps[assessed.output.sampled] for assessed in side])
    faults = [(assessed, int(index)) for assessed in side for index in assessed.faults]
    beyond = [(assessed, int(index)) for assessed in side for index in assessed.beyond]
    details: dict[str, Any] = {
        "tokens": len(gaps),
        "unexplained": len(beyond),
        "faults": len(faults),
    }
    firsts = [(int(one.faults[0]), len(one.output.prompt)) for one in side if len(one.faults)]
    if len(firsts) > 1:
        details["pattern"] = (
            f"{len(firsts):,} of {len(side):,} outputs go wrong, {describe_places(firsts)}."
        )
    common: dict[str, Any] = {"check": "greedy", "scenario": role, "details": details}
    whose = f"the {role}'s" if role else "the"
    if not len(gaps):
        return Finding(verdict="inconclusive", message="There is no token to judge.", **common)
    if not beyond:
        message = f"Each of {whose} {len(gaps):,} tokens is the float32 model's best"
        if strays := np.count_nonzero(gaps):
            message += f" but {strays}, at most {gaps.max():.2g} nats below it: within {precision}"
        return Finding(verdict="pass", message=f"{message}.", **common)
    assessed, index = (faults or beyond)[0]
    output, ranking = assessed.output, assessed.ranking
    before, best = output.prompt + output.tokens[:index], int(ranking.ids[index, 0])
    message = (
        f"On prompt {output.index}, {whose} token {index} is "
        f"{quote(model, output.tokens[index], before)}, which lies {ranking.gaps[index]:.3g} nats "
        f"below the float32 model's best, {quote(model, best, before)}; {precision} explains "
        f"{assessed.allowances[index]:.2g}. It does not explain {len(beyond):,} of "
        f"{len(gaps):,} tokens."
    )
    return Finding(
        verdict="fail" if faults else "inconclusive",
        message=message if faults else f"{message} {what_would_settle(assessed, index)}",
        cause=_known_fault(faults),
        witness=Witness(
            prompt=output.prompt, prefix=output.tokens[:index], token=output.tokens[index]
        ),
        charts=[gap_chart(f"Prompt {output.index}", {role or "output": assessed})],
        **common,
    )


def what_would_settle(assessed: Assessed, index: int) -> str:
    if index >= assessed.trusted:
        return (
            "The ids were guessed from text, so another spelling or a chat template may be the "
            "cause: record token ids for the prompt and the output, or try --chat."
        )
    if assessed.proof:
        return "One gap proves nothing in a mixture of experts: run more prompts."
    return (
        "That is too close to call: run more prompts, or run the subject in float32 and pass "
        "--dtype float32. For a quantised engine, pass --logit-tolerance."
    )


def _known_fault(faults: Sequence[tuple[Assessed, int]]) -> str | None:
    ignored = all(
        assessed.output.settings.reshapes_logits
        and assessed.output.tokens[index] == assessed.ranking.raw_best[index]
        for assessed, index in faults
    )
    if faults and ignored:
        return "a penalty, the logit bias or min_new_tokens is ignored: the best raw logit is taken"
    return None


def _leniency_finding(role: str, weighed: leniency.Leniency, alpha: float) -> Finding | None:
    """None if the run was too short to tell."""
    highest = weighed.highest_rate(alpha)
    common: dict[str, Any] = {
        "check": "greedy",
        "scenario": f"{role} leniency".strip(),
        "details": vars(weighed) | {"highest_rate": highest},
    }
    counted = (
        f"The {role or 'subject'} took {weighed.taken} of {weighed.chances} close runners-up that "
        "rounding would rarely take."
    )
    odds = f"An honest run favours runners-up this much at most once in {_once_in(weighed)}."
    if weighed.log_evidence >= -math.log(alpha):
        return Finding(verdict="fail", message=f"{counted} {odds}", cause=_LENIENT, **common)
    if weighed.log_evidence >= SUSPICION:
        message = f"{counted} {odds} That is short of alpha: run more prompts."
        return Finding(verdict="inconclusive", message=message, **common)
    if highest <= leniency.RULED_OUT_RATE:
        message = f"{counted} That rules out a verifier that takes more than {highest:.0%} of them."
        return Finding(verdict="pass", message=message, **common)
    return None


def _once_in(weighed: leniency.Leniency) -> str:
    return f"1e{math.floor(weighed.log_evidence / math.log(10))}"


def _too_short(
    role: str, side: Sequence[Assessed], weighed: leniency.Leniency, alpha: float
) -> str:
    tokens = sum(assessed.output.sampled.sum() for assessed in side)
    if not any(assessed.trusted for assessed in side):
        return "Leniency: ids that were guessed from text are no evidence of it."
    return (
        f"Leniency{f' of the {role}' if role else ''}: the run was too short to rule out a lenient "
        f"verifier. Its {tokens:,} tokens met {weighed.chances} telling near-ties and flipped "
        f"{weighed.taken}; it takes {leniency.chances_needed(alpha)} with no flip."
    )
