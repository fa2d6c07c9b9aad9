"""One audit, from a SOURCE to its report."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from losscheck.auditing.baseline import compare_greedy
from losscheck.auditing.coverage import count_lines
from losscheck.auditing.files import Lines, audit_saved
from losscheck.auditing.greedy import check_greedy
from losscheck.auditing.live import audit_live, note_gaps, with_honoured_eos
from losscheck.auditing.options import AuditOptions
from losscheck.auditing.recording import recording
from losscheck.auditing.resend import resent, saving_what_is_lost
from losscheck.auditing.stress import SHARE, announce, send_stress
from losscheck.auditing.trainer import ONLY_THE_COLUMNS, audit_columns
from losscheck.errors import UsageError
from losscheck.judges.endings import Limits, judge_endings
from losscheck.judges.hidden_stops import judge_hidden_stops
from losscheck.judges.losses import is_greedy, judgeable
from losscheck.judges.results import Results
from losscheck.judges.rotary import reference_for
from losscheck.judges.rounding import Precision
from losscheck.judges.wrong_logits import with_wrong_logits_blamed
from losscheck.keywords import Progress, given, names_its_keywords
from losscheck.models.loading import is_causal_model
from losscheck.report import CHECK_NAMES, Report
from losscheck.report.coverage import with_shortfalls
from losscheck.report.interrupted import Interrupted
from losscheck.subjects.facts import facts_of
from losscheck.subjects.server import ServerOptions
from losscheck.subjects.source import Source
from losscheck.subjects.sources import Saved, is_saved, is_served, open_source
from losscheck.transcript import Generation


@names_its_keywords
def audit(
    source: Any,
    *,
    model: Any = None,
    draft: Any = None,
    tokenizer: Any = None,
    revision: str | None = None,
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
    max_memory: int | str | None = None,
    baseline: Any = None,
    dtype: str | torch.dtype | None = None,
    logit_tolerance: float | None = None,
    convention: str = "auto",
    prompt: str | Sequence[str] | None = None,
    prompts: str | Path | Sequence[str] | None = None,
    chat: bool = False,
    field: Mapping[str, str] | Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    max_new_tokens: int | None = None,
    max_tokens: int | None = None,
    fill_budget: bool = False,
    max_context: int | None = None,
    stress: bool = True,
    resolution: float | None = None,
    record: str | Path | None = None,
    resume: bool = False,
    resend: str | Path | None = None,
    concurrency: int | None = None,
    served_model: str | None = None,
    api_key_env: str | None = None,
    timeout: float | None = None,
    server: ServerOptions | None = None,
    device: str | torch.device = "auto",
    seed: int = 0,
    alpha: float = 1e-6,
    strict: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Judge whether the tokens of `source` were drawn from the model, and their logprobs.

    `source` is anything that `losscheck audit` takes, a decoder function, a `transformers` model
    or a `vllm.LLM`. The keywords are that command's flags, and None leaves one at its default.
    """
    keywords, started = given(locals(), "source"), time.perf_counter()
    if is_causal_model(source):
        keywords = {"model": source, "dtype": source.dtype} | keywords
    options, results = AuditOptions(**keywords), Results()
    with ExitStack() as stack:
        subject = _open(source, options, stack, options.field)
        if options.field and not is_saved(subject):
            raise UsageError("--field is for a file, not for a source that generates")
        plain = None if baseline is None else _open(baseline, options, stack)
        described = options.described() | {"baseline": plain.name if plain else None}

        def report() -> Report:
            seconds = time.perf_counter() - started
            return report_of(
                results,
                subject.name,
                options=described,
                strict=strict,
                seconds=seconds,
                **facts_of(subject),
            )

        try:
            with saving_what_is_lost([subject, plain], options, results):
                _judge(subject, plain, options, results)
                _warn_of_a_speculating_baseline(plain, results)
        except KeyboardInterrupt:
            raise Interrupted(report()) from None
        return report()


def _judge(
    subject: Source, baseline: Source | None, options: AuditOptions, results: Results
) -> None:
    options = with_fitted_model(subject, options, results)
    if options.resend:
        with resent(subject, options, results) as answers:
            if answers:
                _judge_saved(answers, baseline, options, results)
    elif is_saved(subject):
        if options.record:
            raise UsageError("--record is for a source that generates, not for a file")
        _judge_saved(subject, baseline, options, results)
    else:
        with recording(subject, options.record, options, results) as recorded:
            _judge_live(subject, recorded, baseline, options, results)


def with_fitted_model(subject: Source, options: AuditOptions, results: Results) -> AuditOptions:
    """`options`, with the model as this subject runs it."""
    if options.target is None:
        return options
    saved = Lines(subject, options) if is_saved(subject) else ()
    model = reference_for(subject, options.target, results, saved)
    return options if model is options.target else replace(options, model=model)


def _judge_live(
    subject: Source,
    recorded: Source,
    baseline: Source | None,
    options: AuditOptions,
    results: Results,
) -> None:
    heavy = is_served(subject) and announce(subject, options, results)
    kept_back = int(SHARE * options.max_tokens) if heavy and options.fill_budget else 0
    light = audit_live(subject, recorded, baseline, options, results, kept_back)
    ended = [*with_honoured_eos(light.drawn, options), *light.traits.stopped]
    context = subject.capabilities.context_length
    judge_whole_outputs(_distinct(light.drawn), ended, baseline, options, results, context)
    if heavy and is_served(subject) and results.sound:
        send_stress(subject, recorded, light, options, results)
    note_gaps(results)


def _judge_saved(
    saved: Saved, baseline: Source | None, options: AuditOptions, results: Results
) -> None:
    lines = Lines(saved, options)
    if audit_columns(lines, options, results):
        return
    audit_saved(lines, baseline, options, results)
    count_lines(lines, results)
    judge_whole_outputs(lines, lines, baseline, options, results)


def _warn_of_a_speculating_baseline(baseline: Source | None, results: Results) -> None:
    if baseline and results.sound and baseline.speculation_ran():
        message = (
            f"The baseline {baseline.name} speculates, so a fault that both sides share would go "
            "unseen. Turn its speculation off, or judge by --model."
        )
        results.add("distribution", "warning", message, scenario="baseline")


def judge_whole_outputs(
    lines: Iterable[Generation],
    ended: Iterable[Generation],
    baseline: Source | None,
    options: AuditOptions,
    results: Results,
    context: int | None = None,
) -> None:
    """Every check but those on single sampled tokens and logprobs."""
    _judge_greedy_lines(lines, baseline, options, results)
    results.findings += judge_endings(ended, Limits.of(options.target, context))
    if options.target and results.sound:
        precision = Precision.of(options.dtype, options.logit_tolerance)
        results.findings += judge_hidden_stops(lines, options.target, precision)
    _note_other_prompts(lines, results)


def report_of(results: Results, subject: str, **fields: Any) -> Report:
    _require_a_test(results)
    findings = with_shortfalls(with_wrong_logits_blamed(results.findings), results.coverage)
    return Report(
        kind="audit",
        subject=subject,
        findings=sorted(findings, key=lambda finding: CHECK_NAMES.index(finding.check)),
        divergences=results.divergences,
        notes=list(dict.fromkeys(results.notes)),
        coverage=results.coverage,
        untested=list(dict.fromkeys(results.untested)),
        **fields,
    )


def _open(
    spec: Any, options: AuditOptions, stack: ExitStack, names: Mapping[str, str] | None = None
) -> Source:
    server = replace(options.server, chat=options.chat, keep_failures=True)
    local = {"draft": options.drafter, "dtype": options.dtype or "float32"}
    source = open_source(spec, options.target, server=server, names=names, **local)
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
    if ONLY_THE_COLUMNS in results.untested:
        return
    tested = {finding.check for finding in results.findings if finding.verdict != "warning"}
    if tested.isdisjoint({"distribution", "greedy"}):
        message = "No token could be judged. Give --model, or record token ids and top logprobs."
        results.add("distribution", "inconclusive", message)
    elif "distribution" not in tested:
        results.untested.append("distribution: no output was sampled")
