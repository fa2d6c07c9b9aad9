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
from losscheck.auditing.live import audit_live, with_honoured_eos
from losscheck.auditing.options import AuditOptions, Results
from losscheck.auditing.sampled import is_greedy, judgeable
from losscheck.errors import UsageError
from losscheck.models.loading import is_causal_model
from losscheck.report import CHECK_NAMES, Report
from losscheck.subjects.source import Source
from losscheck.subjects.sources import is_saved, open_source
from losscheck.transcript import Generation


def audit(source: Any, **keywords: Any) -> Report:
    """Judge whether the tokens of `source` were drawn from the model, and their logprobs.

    `source` is anything that `losscheck audit` takes, a decoder function, a `transformers` model
    or a `vllm.LLM`. The options are that command's flags: see the fields of `AuditOptions`.
    """
    started = time.perf_counter()
    if is_causal_model(source):
        keywords = {"model": source, "dtype": source.dtype} | keywords
    options, results = AuditOptions.from_keywords(keywords), Results()
    with ExitStack() as stack:
        subject = _open(source, options, stack)
        baseline = None if options.baseline is None else _open(options.baseline, options, stack)
        if is_saved(subject):
            if options.record:
                raise UsageError("--record is for a source that generates, not for a file")
            lines = Lines(subject, options)
            audit_saved(lines, baseline, options, results)
            judge_whole_outputs(lines, lines, baseline, options, results)
        else:
            drawn, stopped = audit_live(subject, baseline, options, results)
            ended = [*with_honoured_eos(drawn, options), *stopped]
            judge_whole_outputs(_distinct(drawn), ended, baseline, options, results)
    described = options.described() | {"baseline": baseline.name if baseline else None}
    seconds = time.perf_counter() - started
    return report_of(
        results, subject.name, options=described, strict=options.strict, seconds=seconds
    )


def judge_whole_outputs(
    lines: Iterable[Generation],
    ended: Iterable[Generation],
    baseline: Source | None,
    options: AuditOptions,
    results: Results,
) -> None:
    """Every check but those on single sampled tokens and logprobs."""
    _judge_greedy_lines(lines, baseline, options, results)
    results.findings += check_endings(ended, options.target)
    _note_other_prompts(lines, results)


def report_of(results: Results, subject: str, **fields: Any) -> Report:
    _require_a_test(results)
    return Report(
        kind="audit",
        subject=subject,
        findings=sorted(results.findings, key=lambda finding: CHECK_NAMES.index(finding.check)),
        divergences=results.divergences,
        notes=list(dict.fromkeys(results.notes)),
        untested=results.untested,
        **fields,
    )


def _open(spec: Any, options: AuditOptions, stack: ExitStack) -> Source:
    server = replace(options.server, chat=options.chat, keep_failures=True)
    local = {"draft": options.drafter, "dtype": options.dtype or "float32"}
    source = open_source(spec, options.target, server=server, **local)
    if source is not spec:  # the caller closes what it has opened
        stack.callback(source.close)
    return source


def _distinct(lines: Iterable[Generation]) -> Iterable[Generation]:
    """A prompt comes round again, and its greedy output is then no new evidence."""
    first: dict[str, Generation] = {}
    for line in lines:
        key = (line.prompt_token_ids, line.prompt, line.token_ids, is_greedy(line))
        first.setdefault(repr(key), line)
    return first.values()


def _judge_greedy_lines(
    lines: Iterable[Generation],
    baseline: Source | None,
    options: AuditOptions,
    results: Results,
) -> None:
    greedy = [judgeable(line) for line in lines if is_greedy(line) and not line.failure]
    if baseline and results.sound:
        compare_greedy(baseline, greedy, options, results)
    if not greedy:
        results.untested.append("greedy: no output is at temperature 0")
    elif not any(finding.check == "greedy" for finding in results.findings):
        check_greedy(greedy, options, results)


def _note_other_prompts(lines: Iterable[Generation], results: Results) -> None:
    for line in lines:
        count, ids = line.prompt_token_count, line.prompt_token_ids or ()
        if line.prompt_retokenised and count is not None:
            how = "one BOS token more or fewer" if count == len(ids) else f"{count:,} tokens"
            instead = "" if count == len(ids) else f" where the reference has {len(ids):,}"
            results.notes.append(
                f"The subject's chat template, BOS or tokenizer differs from the reference's: it "
                f"read a prompt with {how}{instead}. That is no bias in sampling, so such lines "
                "never fail against the model. Token ids for the prompts would settle it."
            )
            return


def _require_a_test(results: Results) -> None:
    """Well-formed lines of the right length do not by themselves make a pass."""
    tested = {finding.check for finding in results.findings if finding.verdict != "warning"}
    if tested.isdisjoint({"distribution", "greedy"}):
        message = "No token could be judged. Give --model, or record token ids and top logprobs."
        results.add("distribution", "inconclusive", message)
    elif "distribution" not in tested:
        results.untested.append("distribution: no output was sampled")
