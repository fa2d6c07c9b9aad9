"""The finding `logprobs[trainer]`."""

from collections.abc import Callable, Iterable
from typing import Any

from losscheck.judges.options import LEAST_TOKENS
from losscheck.judges.results import Results
from losscheck.judges.trainer import by_model, measures
from losscheck.judges.trainer.by_model import Fits
from losscheck.judges.trainer.causes import cause_in
from losscheck.judges.trainer.columns import Columns
from losscheck.judges.trainer.evidence import Sign, signs_in
from losscheck.models.loading import ModelCopies
from losscheck.report.coverage import MOST_LOST, Coverage
from losscheck.transcript import Generation

SCENARIO = "trainer"

_SETTLE = (
    "A mixture of experts, a quantised engine or a low temperature that is not stated can do "
    "that. --model would settle it."
)


def judge_columns(
    columns: Columns,
    alpha: float,
    model: ModelCopies | None = None,
    fetch: Callable[[set[int]], Iterable[Generation]] = lambda numbers: (),
) -> Results:
    """With a `model`, `fetch` gives the rollouts that have these numbers."""
    sample, results = columns.sample(), Results()
    signs = _in_the_values(columns)
    if not columns.tokens:
        said = _sentence(signs[0].reason) if signs else "No sampled token has both logprobs."
        results.add("logprobs", _verdict(signs) or "inconclusive", said, scenario=SCENARIO)
        return results
    signs += signs_in(columns, alpha / 2)
    fits = None
    if model:
        numbers = by_model.numbers_to_score(columns, _verdict(signs) == "fail")
        fits = by_model.fit_to_model(fetch(numbers), model, columns.precision, alpha / 2)
    signs = _after_the_model(signs, fits, columns.tokens) + _too_little(columns)
    verdict = _verdict(signs) or "pass"
    found, rounding = measures.measured(columns), measures.predicted(columns)
    details: dict[str, Any] = found | {"tokens": columns.tokens, "rounding": rounding}
    cause = None
    if verdict == "fail" and not columns.invalid:
        cause = cause_in(sample, columns.stated, fits.cause if fits else None)
    if fits:
        details["wrong_column"] = fits.wrong
    results.add(
        "logprobs",
        verdict,
        _message(columns, verdict, signs, fits, found, rounding),
        scenario=SCENARIO,
        details=details,
        tables=[measures.table_of(found, rounding)],
        charts=measures.charts_of(sample),
        cause=cause,
    )
    if model and not fits:
        results.untested.append("each column against the model: no rollout could be scored")
    return results


def coverage_of(columns: Columns) -> Coverage:
    lines = dict.fromkeys(("planned", "sent", "answered", "judged"), columns.lines)
    reach = {"longest_output": columns.longest, "settings": sorted(columns.stated)}
    return Coverage.model_validate(
        {"scenario": SCENARIO, "check": "logprobs", "tokens": columns.tokens} | lines | reach
    )


def _verdict(signs: list[Sign]) -> str | None:
    return min((sign.verdict for sign in signs), default=None)  # "fail" sorts first


def _in_the_values(columns: Columns) -> list[Sign]:
    reason = (
        f"{columns.invalid:,} sampled tokens have a value that is no log-probability: in "
        f"{columns.first_invalid}"
    )
    return [Sign("fail", reason, by_size=False)] if columns.invalid else []


def _too_little(columns: Columns) -> list[Sign]:
    total, distinct = columns.tokens + columns.unreported, len(columns.sample())
    if columns.unreported > MOST_LOST * total:
        reason = f"{columns.unreported:,} of {total:,} sampled tokens lack one of the two logprobs"
    elif distinct < LEAST_TOKENS:
        reason = f"a pass needs {LEAST_TOKENS} distinct tokens, and there are {distinct}"
    else:
        return []
    return [Sign("inconclusive", reason, by_size=False)]


def _after_the_model(signs: list[Sign], fits: Fits | None, tokens: int) -> list[Sign]:
    """A model has its own rounding measured, which settles what the size of the gaps cannot."""
    if fits is None:
        return signs
    if fits.wrong in ("sampler", "trainer"):
        return [*signs, Sign("fail", "only one column is the model's", by_size=False)]
    if not fits.agree:
        return signs
    whole = min(fit.tokens for fit in fits.sides.values()) >= tokens
    doubts = [Sign("inconclusive", s.reason, False) for s in signs if s.by_size and not whole]
    return [sign for sign in signs if not sign.by_size] + doubts


def _message(
    columns: Columns,
    verdict: str,
    signs: list[Sign],
    fits: Fits | None,
    found: dict[str, float],
    rounding: dict[str, float],
) -> str:
    sign = next((sign for sign in signs if sign.verdict == verdict), None)
    if sign:
        parts = [_sentence(sign.reason)]
    elif found["largest_gap"]:
        parts = [f"The sampler's and the trainer's logprobs agree within {columns.precision}."]
    else:
        parts = ["The two columns are identical: make sure that one is no copy of the other."]
    parts.append(
        f"Over {columns.tokens:,} tokens, k1 is {found['kl_k1']:.2g}, k3 is {found['kl_k3']:.2g} "
        f"and the effective sample size is {found['effective_sample_size']:.3f}; rounding alone "
        f"predicts {rounding['kl_k3']:.2g} for both and {rounding['effective_sample_size']:.3f}."
    )
    if verdict == "fail" and (worst := columns.worst)["excess"] > 1:
        parts.append(
            f"In generation {worst['line'] + 1}, token {worst['position']}, the sampler has "
            f"{worst['sampler']:.4f} and the trainer {worst['trainer']:.4f}."
        )
    if fits:
        parts.append(str(fits))
    elif sign and sign.by_size and verdict == "inconclusive":
        parts.append(_SETTLE)
    return " ".join(parts)


def _sentence(reason: str) -> str:
    return f"{reason[:1].upper()}{reason[1:]}."
