"""One audit, from a SOURCE to its report."""

import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from losscheck.auditing.baseline import compare_greedy
from losscheck.auditing.endings import check_endings
from losscheck.auditing.files import Lines, audit_saved
from losscheck.auditing.greedy import check_greedy
from losscheck.auditing.job import Found, Job
from losscheck.auditing.live import audit_live, with_honoured_eos
from losscheck.auditing.sampled import is_greedy, judgeable
from losscheck.errors import UsageError
from losscheck.models.loading import is_causal_model
from losscheck.report import CHECK_NAMES, Report
from losscheck.subjects.server import Server
from losscheck.subjects.source import Source
from losscheck.subjects.sources import Saved, open_source
from losscheck.transcript import Generation


def audit(source: Any, **options: Any) -> Report:
    """Judge whether the tokens of `source` were drawn from the model, and their logprobs.

    `source` is anything that `losscheck audit` takes, a decoder function, a `transformers` model
    or a `vllm.LLM`. The options are that command's flags: see the fields of `Job`.
    """
    started = time.perf_counter()
    if is_causal_model(source):
        options = {"model": source, "dtype": source.dtype} | options
    job, found = Job.from_keywords(options), Found()
    with ExitStack() as stack:
        subject = _open(source, job, stack)
        baseline = None if job.baseline is None else _open(job.baseline, job, stack)
        if isinstance(subject, Saved):
            if job.record:
                raise UsageError("--record is for a source that generates, not for a file")
            lines = Lines(subject, job)
            audit_saved(lines, baseline, job, found)
            judge_whole_outputs(lines, lines, baseline, job, found)
        else:
            drawn, stopped = audit_live(subject, baseline, job, found)
            ended = [*with_honoured_eos(drawn, job), *stopped]
            judge_whole_outputs(_distinct(drawn), ended, baseline, job, found)
    described = job.described() | {"baseline": baseline.name if baseline else None}
    seconds = time.perf_counter() - started
    return report_of(found, subject.name, options=described, strict=job.strict, seconds=seconds)


def judge_whole_outputs(
    lines: Iterable[Generation],
    ended: Iterable[Generation],
    baseline: Source | Saved | None,
    job: Job,
    found: Found,
) -> None:
    """Every check but those on single sampled tokens and logprobs."""
    _judge_greedy_lines(lines, baseline, job, found)
    found.findings += check_endings(ended, job.target)
    _note_other_prompts(lines, found)


def report_of(found: Found, subject: str, **fields: Any) -> Report:
    _require_a_test(found)
    return Report(
        kind="audit",
        subject=subject,
        findings=sorted(found.findings, key=lambda finding: CHECK_NAMES.index(finding.check)),
        divergences=found.divergences,
        notes=list(dict.fromkeys(found.notes)),
        untested=found.untested,
        **fields,
    )


def _open(spec: Any, job: Job, stack: ExitStack) -> Source | Saved:
    server = replace(job.server, chat=job.chat, keep_failures=True)
    local = {"draft": job.drafter, "dtype": job.dtype or "float32"}
    source = open_source(spec, job.target, server=server, **local)
    if isinstance(source, Server):
        stack.callback(source.client.close)
    return source


def _distinct(lines: Iterable[Generation]) -> Iterable[Generation]:
    """A prompt comes round again, and its greedy output is then no new evidence."""
    first: dict[str, Generation] = {}
    for line in lines:
        key = (line.prompt_token_ids, line.prompt, line.token_ids, is_greedy(line))
        first.setdefault(repr(key), line)
    return first.values()


def _judge_greedy_lines(
    lines: Iterable[Generation], baseline: Source | Saved | None, job: Job, found: Found
) -> None:
    greedy = [judgeable(line) for line in lines if is_greedy(line) and not line.failure]
    if baseline and found.sound:
        compare_greedy(baseline, greedy, job, found)
    if not greedy:
        found.untested.append("greedy: no output is at temperature 0")
    elif not any(finding.check == "greedy" for finding in found.findings):
        check_greedy(greedy, job, found)


def _note_other_prompts(lines: Iterable[Generation], found: Found) -> None:
    for line in lines:
        count, ids = line.prompt_token_count, line.prompt_token_ids or ()
        if line.prompt_retokenised and count is not None:
            how = "one BOS token more or fewer" if count == len(ids) else f"{count:,} tokens"
            instead = "" if count == len(ids) else f" where the reference has {len(ids):,}"
            found.notes.append(
                f"The subject's chat template, BOS or tokenizer differs from the reference's: it "
                f"read a prompt with {how}{instead}. That is no bias in sampling, so such lines "
                "never fail against the model. Token ids for the prompts would settle it."
            )
            return


def _require_a_test(found: Found) -> None:
    """Well-formed lines of the right length do not by themselves make a pass."""
    tested = {finding.check for finding in found.findings if finding.verdict != "warning"}
    if tested.isdisjoint({"distribution", "greedy"}):
        message = "No token could be judged. Give --model, or record token ids and top logprobs."
        found.add("distribution", "inconclusive", message)
    elif "distribution" not in tested:
        found.untested.append("distribution: no output was sampled")
