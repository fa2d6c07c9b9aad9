"""Auditing a source that generates now: what to send, and when to stop."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from losscheck.auditing.baseline import open_reference
from losscheck.auditing.logprob_paths import compare_paths
from losscheck.auditing.options import AuditOptions, Results
from losscheck.auditing.plan import AuditPlan, make_plan
from losscheck.auditing.recording import recording
from losscheck.auditing.sampled import SampledAudit, batches
from losscheck.auditing.traits import ServerTraits, find_traits
from losscheck.errors import SubjectError, UsageError
from losscheck.judges.greedy.lists import coarsest_grid
from losscheck.judges.losses import is_greedy, judgeable
from losscheck.settings import SETTING_NAMES
from losscheck.subjects.server import Server
from losscheck.subjects.source import Source
from losscheck.subjects.sources import is_served
from losscheck.transcript import Generation

_BATCH_TOKENS = 256  # between two looks at the evidence
_TRIAL_PROMPTS = 2
_SILENT_PROMPTS, _SILENT_TOKENS = 4, 16


def audit_live(
    source: Source, baseline: Source | None, options: AuditOptions, results: Results
) -> tuple[list[Generation], list[Generation]]:
    """Draw until the verdict is settled. Returns what was drawn, and the trials of stop strings."""
    with recording(source, options.record, options, results) as recorded:
        return _audit(source, recorded, baseline, options, results)


def _audit(
    source: Source,
    recorded: Source,
    baseline: Source | None,
    options: AuditOptions,
    results: Results,
) -> tuple[list[Generation], list[Generation]]:
    plan, traits = make_plan(options, source), ServerTraits(results)
    if is_served(source):
        options.progress("Sending trial requests", 0, None)
        find_traits(source, plan, traits, options.share("seeds"), options.log_chance)
    else:
        traits.ignored |= _lacking(source, options)
    silent = traits.ids_without_logprobs and options.target is not None
    requests = plan.requests(traits.ignored, silent)
    if options.settings.get("temperature") == 0:  # a second greedy run of a prompt says nothing new
        requests = islice(requests, len(plan.prompts))
    stream = recorded.generate(requests)
    first = next(stream)
    reference = None
    if baseline and not options.target and options.settings.get("temperature") != 0:
        reference = open_reference(baseline, judgeable(first), options, results)
    sampled = SampledAudit(options, reference, live=True)
    try:
        drawn = _draw(chain([first], stream), sampled, options, results)
        if traits.echoed:
            sampled.add(traits.echoed)
    except KeyboardInterrupt:  # for the report so far
        sampled.conclude(results)
        raise
    sampled.conclude(results)
    if is_served(source) and results.sound:
        _try_paths(source, plan, drawn, options, results)
        if not silent:
            _try_silence(source, plan, drawn, results)
    _report_coverage(plan, traits, results)
    note_speculation(recorded.speculation_ran() if results.sound else None, results)
    return drawn, traits.stopped


def _draw(
    stream: Iterable[Generation], sampled: SampledAudit, options: AuditOptions, results: Results
) -> list[Generation]:
    drawn: list[Generation] = []
    sampling = options.settings.get("temperature") != 0
    for batch in batches(_within_budget(stream, options, results), _BATCH_TOKENS):
        drawn += batch
        sampled.add(batch)
        if sampling and sampled.settled and not options.fill_budget:
            break
    return drawn


def _within_budget(
    stream: Iterable[Generation], options: AuditOptions, results: Results
) -> Iterator[Generation]:
    """A source that breaks down ends the stream, so that what it gave before is still judged."""
    spent = 0
    try:
        for generation in stream:
            yield generation
            ids = generation.token_ids
            spent += generation.settings["max_new_tokens"] if ids is None else max(len(ids), 1)
            options.progress("Drawing tokens", spent, options.max_tokens)
            if spent >= options.max_tokens:
                break
    except SubjectError as error:
        results.add("distribution", "error", f"After {spent:,} tokens: {error}", scenario="source")


def _lacking(source: Source, options: AuditOptions) -> set[str]:
    lacking = set(SETTING_NAMES) - source.capabilities.settings
    if "temperature" in lacking and not options.settings:
        raise UsageError(
            f"{source.name} takes no temperature; say what it does with --set temperature=0 or 1"
        )
    return lacking


def _try_paths(
    server: Server,
    plan: AuditPlan,
    drawn: list[Generation],
    options: AuditOptions,
    results: Results,
) -> None:
    """The same tokens by other paths: without logprobs, in the prompt, and in a mixed batch."""
    tolerance = max(options.path_tolerance, 2 * coarsest_grid(drawn[:8]))
    seeds = plan.seeds("paths")
    requests = [plan.request(number, seed=next(seeds)) for number in range(_TRIAL_PROMPTS)]
    options.progress("Comparing logprobs", 0, None)
    try:
        findings = compare_paths(
            server, requests, tolerance=tolerance, alpha=options.share("trials")
        )
    except (SubjectError, UsageError) as error:
        results.untested.append(f"logprobs by other paths: {error}")
        return
    # A prefix that is sent as text may be split into other tokens.
    results.findings += [
        f for f in findings if server.form.takes_ids or "prefill" not in f.scenario
    ]


def _try_silence(
    server: Server, plan: AuditPlan, drawn: list[Generation], results: Results
) -> None:
    """Where only requests with logprobs were judged, see whether the others sample alike."""
    if not any(line.logprobs and not is_greedy(line) for line in drawn):
        return
    gap = "sampling without logprobs, which takes --model and a server that lists ids without them"
    if not server.replays_seeds:
        results.untested.append(gap)
        return
    seeds = plan.seeds("silence")
    asked = [
        plan.request(number, _SILENT_TOKENS, **{**plan.fixed, "seed": next(seeds)})
        for number in range(_SILENT_PROMPTS)
    ]
    try:  # one at a time, so that no batch rounds them differently
        texts = [
            (server.ask(each).text, server.ask(replace(each, top_logprobs=None)).text)
            for each in asked
        ]
    except (SubjectError, UsageError):
        results.untested.append(gap)
        return
    changed = sum(one != other for one, other in texts)
    if changed > _SILENT_PROMPTS // 2:  # rounding may change one or two
        message = (
            f"{changed} of {_SILENT_PROMPTS} seeded samples change when logprobs are not asked "
            "for, so the server then takes another path, perhaps the only one that speculates. "
            "That path went unjudged: it takes --model, and a server that lists ids without "
            "logprobs."
        )
        results.add("distribution", "inconclusive", message, scenario="without logprobs")
    else:
        same = _SILENT_PROMPTS - changed
        results.notes.append(f"{same} seeded samples are the same with logprobs and without.")


def _report_coverage(plan: AuditPlan, traits: ServerTraits, results: Results) -> None:
    if not any(finding.check == "ranks" for finding in results.findings):
        results.untested.append("ranks: no reply held any")
    tested = {name for scenario in plan.scenarios(traits.ignored) for name in scenario}
    names = [
        name for name in SETTING_NAMES[: SETTING_NAMES.index("min_p") + 1] if name not in tested
    ]
    results.untested.append(f"{', '.join(names)}: --set NAME=VALUE audits a setting")


def note_speculation(ran: bool | None, results: Results) -> None:
    if ran is False:
        message = (
            "The subject claims to speculate, but drafted no token during this audit, so only its "
            "plain path was tested. Check how it was started, and whether these settings or a "
            "request for logprobs turn speculation off. An n-gram drafter needs repetitive prompts."
        )
        results.add("distribution", "inconclusive", message, scenario="speculation")
    elif ran:
        results.notes.append("Speculation ran: the subject counted draft tokens.")
    else:
        results.notes.append("Nothing shows that the subject speculated, and it did not claim to.")


def with_honoured_eos(drawn: list[Generation], options: AuditOptions) -> list[Generation]:
    """The lines, stating each of the model's EOS tokens at which the source was seen to stop."""
    eos = set(options.target.eos_token_ids if options.target else ())
    early = (each.token_ids for each in drawn if each.finish_reason == "stop" and each.token_ids)
    honoured = sorted(eos & {ids[-1] for ids in early})
    return [
        each.model_copy(update={"settings": {"eos_token_ids": honoured} | each.settings})
        for each in drawn
    ]
