"""The `greedy` check on the temperature-0 lines of an audit."""

from collections.abc import Sequence

from losscheck.auditing.options import AuditOptions
from losscheck.judges.greedy.alone import judge_greedy
from losscheck.judges.greedy.own_choices import judge_own_choices
from losscheck.judges.results import Results
from losscheck.judges.rounding import Precision
from losscheck.transcript import Generation


def check_greedy(lines: Sequence[Generation], options: AuditOptions, results: Results) -> None:
    if options.target is None:
        _by_own_logprobs(lines, options, results)
        return
    judgement = judge_greedy(
        lines,
        options.target,
        dtype=options.dtype,
        logit_tolerance=options.logit_tolerance,
        alpha=options.share("greedy"),
        progress=options.progress,
    )
    results.extend(judgement)


def _by_own_logprobs(lines: Sequence[Generation], options: AuditOptions, results: Results) -> None:
    precision = Precision.of(options.dtype, options.logit_tolerance)
    if finding := judge_own_choices(enumerate(lines), precision):
        results.findings.append(finding)
    else:
        message = "Most greedy tokens have no top logprobs to be judged by. Give --model."
        results.add("greedy", "inconclusive", message)
