"""The part of an audit that compares a file's two columns of logprobs."""

from collections.abc import Iterator

from losscheck.auditing.files import Lines, MaskCounts
from losscheck.auditing.options import AuditOptions
from losscheck.errors import UsageError
from losscheck.judges.counting import active_settings
from losscheck.judges.endings import Limits, judge_endings
from losscheck.judges.greedy.outputs import has_prompt
from losscheck.judges.results import Results
from losscheck.judges.rounding import Precision
from losscheck.judges.trainer.columns import Columns, Rollout
from losscheck.judges.trainer.finding import coverage_of, judge_columns
from losscheck.transcript import Generation

ONLY_THE_COLUMNS = (
    "distribution: with no --model, a fault that both columns share goes unseen, and so does a "
    "sampler that does not draw by its own logprobs"
)
NO_COLUMN = (
    "the trainer's logprobs: no such column was found. Name it with --field trainer_logprobs=NAME"
)
_OTHER_EVIDENCE = ("top_logprobs", "top_logprobs_by_text", "ranks", "prompt_logprobs", "failure")


def audit_columns(
    lines: Lines, options: AuditOptions, results: Results, more: bool = False
) -> bool:
    """Add `logprobs[trainer]`, if the file has that column. True if nothing is left to judge.

    That is the usual case for rollouts with no model, which then take a single pass. With
    `more`, the other judges run in any case.
    """
    if all(line.trainer_logprobs is None for line in lines.as_written()):
        results.untested += [NO_COLUMN] * any(line.mask for line in lines.as_written())
        return False
    columns, masks = Columns(Precision.of(options.dtype, options.logit_tolerance)), MaskCounts()
    more = more or bool(options.target or options.baseline)

    def compared() -> Iterator[Generation]:
        nonlocal more
        for number, line in enumerate(lines.as_written()):
            masks.add(line)
            if line.logprobs is None or line.trainer_logprobs is None:
                columns.unreported += sum(map(len, line.turns())) or len(
                    line.trainer_logprobs or ()
                )
                more = True
            else:
                columns.stated.update(active_settings(line))
                columns.add(Rollout.of(number, line))
            more = more or any(getattr(line, name) for name in _OTHER_EVIDENCE)
            options.progress("Comparing logprobs", number + 1, None)
            yield line

    def fetch(numbers: set[int]) -> Iterator[Generation]:
        for number, line in enumerate(lines):
            if not line.failure and (line.token_ids is None or not has_prompt(line)):
                raise UsageError(
                    f"--model needs the ids of each prompt and output, and generation {number + 1} "
                    f"of {lines.saved.name} lacks them"
                )
            if number in numbers:
                yield line

    endings = judge_endings(compared(), Limits())
    notes = masks.notes(lines.saved.name)
    if not columns.lines:
        results.untested.append("the trainer's logprobs: the file has none of the sampler's")
        return False
    alpha = options.share("seeds")  # a file has no trials of seeds to spend it on
    results.extend(judge_columns(columns, alpha, options.target, fetch))
    if not more:
        results.findings += endings
        results.notes += lines.saved.notes() + notes
        results.coverage.append(coverage_of(columns))
        results.untested.append(ONLY_THE_COLUMNS)
    return not more
