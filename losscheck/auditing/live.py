"""Auditing a source that generates now: what to send, and when to stop."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from losscheck.auditing.baseline import open_reference
from losscheck.auditing.job import Found, Job
from losscheck.auditing.logprob_paths import probe_logprobs
from losscheck.auditing.plan import Plan, make_plan
from losscheck.auditing.sampled import Hearing, batches, is_greedy, judgeable
from losscheck.auditing.survey import Survey, survey_server
from losscheck.errors import SubjectError, UsageError
from losscheck.judges.greedy.lists import coarsest_grid
from losscheck.settings import SETTING_NAMES
from losscheck.subjects.local import Local
from losscheck.subjects.recording import Recorded
from losscheck.subjects.server import Server
from losscheck.subjects.source import Source
from losscheck.subjects.sources import Saved
from losscheck.transcript import Generation

_BATCH_TOKENS = 256  # between two looks at the evidence
_PROBED_PROMPTS = 2
_SILENT_PROMPTS, _SILENT_TOKENS = 4, 16


def audit_live(
    source: Source, baseline: Source | Saved | None, job: Job, found: Found
) -> tuple[list[Generation], list[Generation]]:
    """Draw until the verdict is settled. Returns what was drawn, and the probes of stop strings."""
    recorded = Recorded(source, job.record, resume=job.resume) if job.record else source
    plan, survey = make_plan(job, source), Survey(found)
    if isinstance(source, Server):
        job.progress("Probing the server", 0, None)
        survey_server(source, plan, survey, job.share("seeds"))
    elif isinstance(source, Local):
        survey.ignored |= _lacking(source, job)
    silent = survey.ids_without_logprobs and job.target is not None
    requests = plan.requests(survey.ignored, silent)
    if job.settings.get("temperature") == 0:  # a second greedy run of a prompt says nothing new
        requests = islice(requests, len(plan.prompts))
    stream = recorded.generate(requests)
    first = next(stream)
    reference = None
    if baseline and not job.target and job.settings.get("temperature") != 0:
        reference = open_reference(baseline, judgeable(first), job, found)
    hearing = Hearing(job, reference)
    drawn = _draw(chain([first], stream), hearing, job, found)
    if survey.echoed:
        hearing.add(survey.echoed)
    hearing.conclude(found)
    if isinstance(source, Server) and found.sound:
        _probe_paths(source, plan, drawn, job, found)
        if not silent:
            _probe_silence(source, plan, drawn, found)
    _report_coverage(plan, survey, found)
    note_speculation(recorded.speculation_ran() if found.sound else None, found)
    return drawn, survey.stopped


def _draw(
    stream: Iterable[Generation], hearing: Hearing, job: Job, found: Found
) -> list[Generation]:
    drawn: list[Generation] = []
    sampling = job.settings.get("temperature") != 0
    for batch in batches(_within_budget(stream, job, found), _BATCH_TOKENS):
        drawn += batch
        hearing.add(batch)
        if sampling and hearing.settled and not job.fill_budget:
            break
    return drawn


def _within_budget(stream: Iterable[Generation], job: Job, found: Found) -> Iterator[Generation]:
    """A source that breaks down ends the stream, so that what it gave before is still judged."""
    spent = 0
    try:
        for generation in stream:
            yield generation
            ids = generation.token_ids
            spent += generation.settings["max_new_tokens"] if ids is None else max(len(ids), 1)
            job.progress("Drawing tokens", spent, job.max_tokens)
            if spent >= job.max_tokens:
                break
    except SubjectError as error:
        found.add("distribution", "error", f"After {spent:,} tokens: {error}", scenario="source")


def _lacking(source: Local, job: Job) -> set[str]:
    lacking = set(SETTING_NAMES) - source.subject.names - source.subject.bound.keys()
    if "temperature" in lacking and not job.settings:
        raise UsageError(
            f"{source.name} takes no temperature; say what it does with --set temperature=0 or 1"
        )
    return lacking


def _probe_paths(
    server: Server, plan: Plan, drawn: list[Generation], job: Job, found: Found
) -> None:
    """The same tokens by other paths: without logprobs, in the prompt, and in a mixed batch."""
    tolerance = max(job.path_tolerance, 2 * coarsest_grid(drawn[:8]))
    seeds = plan.seeds("paths")
    requests = [plan.request(number, seed=next(seeds)) for number in range(_PROBED_PROMPTS)]
    job.progress("Probing the logprobs", 0, None)
    try:
        findings = probe_logprobs(server, requests, tolerance=tolerance, alpha=job.share("probes"))
    except (SubjectError, UsageError) as error:
        found.untested.append(f"logprobs by other paths: {error}")
        return
    # A prefix that is sent as text may be split into other tokens.
    found.findings += [f for f in findings if server.form.takes_ids or "prefill" not in f.scenario]


def _probe_silence(server: Server, plan: Plan, drawn: list[Generation], found: Found) -> None:
    """Where only requests with logprobs were judged, see whether the others sample alike."""
    if not any(line.logprobs and not is_greedy(line) for line in drawn):
        return
    gap = "sampling without logprobs, which takes --model and a server that lists ids without them"
    if not server.replays_seeds:
        found.untested.append(gap)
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
        found.untested.append(gap)
        return
    changed = sum(one != other for one, other in texts)
    if changed > _SILENT_PROMPTS // 2:  # rounding may change one or two
        message = (
            f"{changed} of {_SILENT_PROMPTS} seeded samples change when logprobs are not asked "
            "for, so the server then takes another path, perhaps the only one that speculates. "
            "That path went unjudged: it takes --model, and a server that lists ids without "
            "logprobs."
        )
        found.add("distribution", "inconclusive", message, scenario="without logprobs")
    else:
        same = _SILENT_PROMPTS - changed
        found.notes.append(f"{same} seeded samples are the same with logprobs and without.")


def _report_coverage(plan: Plan, survey: Survey, found: Found) -> None:
    if not any(finding.check == "ranks" for finding in found.findings):
        found.untested.append("ranks: no reply held any")
    tested = {name for scenario in plan.scenarios(survey.ignored) for name in scenario}
    names = [
        name for name in SETTING_NAMES[: SETTING_NAMES.index("min_p") + 1] if name not in tested
    ]
    found.untested.append(f"{', '.join(names)}: --set NAME=VALUE audits a setting")


def note_speculation(ran: bool | None, found: Found) -> None:
    if ran is False:
        message = (
            "The subject claims to speculate, but drafted no token during this audit, so only its "
            "plain path was tested. Check how it was started, and whether these settings or a "
            "request for logprobs turn speculation off. An n-gram drafter needs repetitive prompts."
        )
        found.add("distribution", "inconclusive", message, scenario="speculation")
    elif ran:
        found.notes.append("Speculation ran: the subject counted draft tokens.")
    else:
        found.notes.append("Nothing shows that the subject speculated, and it did not claim to.")


def with_honoured_eos(drawn: list[Generation], job: Job) -> list[Generation]:
    """The lines, stating each of the model's EOS tokens at which the source was seen to stop."""
    eos = set(job.target.eos_token_ids if job.target else ())
    early = (each.token_ids for each in drawn if each.finish_reason == "stop" and each.token_ids)
    honoured = sorted(eos & {ids[-1] for ids in early})
    return [
        each.model_copy(update={"settings": {"eos_token_ids": honoured} | each.settings})
        for each in drawn
    ]
