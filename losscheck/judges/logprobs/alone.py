"""Judging the logprobs and ranks of some generations, and nothing else about them."""

from collections.abc import Iterable

from losscheck.judges.greedy.outputs import completed
from losscheck.judges.judge import SampledJudge
from losscheck.judges.options import Options
from losscheck.judges.results import Results
from losscheck.judges.rotary import fit_rotary_factors
from losscheck.judges.rounding import Precision
from losscheck.models.loading import ModelCopies
from losscheck.report import Finding
from losscheck.subjects.token_ids import with_ids
from losscheck.transcript import Generation

_REPORTED = ("logprobs", "top_logprobs", "top_logprobs_by_text", "ranks", "prompt_logprobs")


def judge_logprobs(
    generations: Iterable[Generation],
    model: ModelCopies | None,
    precision: Precision,
    alpha: float = 1e-6,
) -> list[Finding]:
    """The `logprobs` and `ranks` findings. Without a model, only their structure is judged."""
    lines = list(generations)
    if not any(each.mismatch or any(getattr(each, name) for name in _REPORTED) for each in lines):
        return []
    model = model and fit_rotary_factors(model, Results(), saved=lines)
    dtype = precision.for_sampling("model").dtype
    judge = SampledJudge(
        target=model.precise if model else None,
        low_precision=model.at(dtype) if model and dtype else None,
        options=Options(alpha=alpha, dtype=precision.dtype, only=("logprobs", "ranks")),
        logit_tolerance=precision.logit_tolerance,
    )
    judge.add(_with_ids(each, model) for each in lines)
    return judge.findings()


def _with_ids(generation: Generation, model: ModelCopies | None) -> Generation:
    if generation.failure:  # an empty line, so that the others keep their numbers
        return Generation(token_ids=[], settings={"temperature": 0})
    return completed(generation, model) if model else with_ids(generation, None)
