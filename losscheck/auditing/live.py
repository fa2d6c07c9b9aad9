"""Auditing a source that generates now: what to send, and when to stop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice

from losscheck.auditing.baseline import open_reference
from losscheck.auditing.coverage import UNSEEDED, count_requests
from losscheck.auditing.logprob_paths import compare_paths
from losscheck.auditing.options import AuditOptions
from losscheck.auditing.plan import AuditPlan, make_plan
from losscheck.auditing.sampled import SampledAudit, batches
from losscheck.auditing.traits import ServerTraits, find_traits
from losscheck.errors import SubjectError, UsageError
from losscheck.judges.greedy.lists import coarsest_grid
from losscheck.judges.losses import is_greedy, judgeable
from losscheck.judges.results import Results
from losscheck.serving.judging import ANY_RESOLUTION, named
from losscheck.serving.observed import note_speculation
from losscheck.serving.settings import SETTINGS
from losscheck.serving.workload import Budget
from losscheck.settings import SETTING_NAMES
from losscheck.subjects.recording import Recorded
from losscheck.subjects.server import Server
from losscheck.subjects.source import Source
from losscheck.subjects.sources import is_served
from losscheck.subjects.waves import Wave
from losscheck.transcript import Generation

_BATCH_TOKENS = 256  # between two looks at the evidence
_SPREAD_BATCH_TOKENS = 2048  # where each look reads the model anew; about what a pass takes
_UNSEEDED_TOKENS = 800  # enough to show a temperature that is a fifth off, or a lost filter
_TRIAL_TOKENS = 600  # about what all the trial requests draw
_TRIAL_PROMPTS = 2
_SILENT_PROMPTS, _SILENT_TOKENS = 4, 16


@dataclass(frozen=True)
class Light:
    """The light traffic of an audit, once it is sent."""

    plan: AuditPlan
    traits: ServerTraits
    drawn: list[Generation]
    sent: Mapping[str, Wave]  # by the scenario that its findings have
    spent: Budget


def audit_live(
    source: Source,
    recorded: Source,
    baseline: Source | None,
    options: AuditOptions,
    results: Results,
    kept_back: int = 0,
) -> Light:
    """Draw until the verdict is settled, or until all but `kept_back` of the budget is spent."""
    plan, traits = make_plan(options, source), ServerTraits(results)
    if is_served(source):
        options.progress("Sending trial requests", 0, None)
        find_traits(source, plan, traits, options.share("seeds"), options.log_chance)
    else:
        traits.ignored |= _lacking(source, options)
    silent = traits.ids_without_logprobs and options.target is not None
    requests = plan.requests(traits.ignored, silent)
    sampling = options.settings.get("temperature") != 0
    if not sampling:  # a second greedy run of a prompt says nothing new
        requests = islice(requests, len(plan.prompts))
    watch = source.watch() if is_served(source) else None
    stream = recorded.generate(requests)
    first = next(stream)
    reference = None
    if baseline and not options.target and sampling:
        reference = open_reference(baseline, judgeable(first), options, results)
    sampled = SampledAudit(options, reference, live=True)
    # Code that runs here draws from the generators that a seed would set, so it has no other path.
    unseeded = sampling and source.capabilities.seeds and not source.capabilities.local
    share = min(_UNSEEDED_TOKENS, options.max_tokens // 4) if unseeded else 0
    size = _SPREAD_BATCH_TOKENS if sampled.judge.least_batch else _BATCH_TOKENS
    drawing = _Drawing(options, results, recorded, options.max_tokens - kept_back, size)
    rest: list[Generation] = []
    try:
        drawn = drawing.until(
            chain([first], stream),
            sampled.add,
            lambda: sampling and not options.fill_budget and sampled.settled,
            leaving=share,
        )
        if share and results.sound and not sampled.proven:
            if is_served(source):
                source.wait_until_idle()
            stream = recorded.generate(plan.unseeded(traits.ignored, silent))
            rest = _draw_unseeded(stream, drawing, sampled, share)
        if traits.echoed:
            sampled.add(traits.echoed)
    finally:  # also for the report so far
        sampled.conclude(results)
    at_once = source.options.concurrency if is_served(source) else 0
    count_requests([*drawn, *rest], at_once, results)
    ran = None
    if results.sound:
        ran = watch.speculated([*drawn, *rest]) if watch else recorded.speculation_ran()
    if is_served(source) and results.sound:
        _try_paths(source, plan, drawn, options, results)
        if not silent:
            _try_silence(source, plan, drawn, results)
    note_speculation(ran, results)
    sent = {
        "": Wave([*islice(plan.requests(traits.ignored, silent), len(drawn))], at_once),
        UNSEEDED: Wave([*islice(plan.unseeded(traits.ignored, silent), len(rest))], at_once),
    }
    prompts = Budget.of(request for wave in sent.values() for request in wave.requests)
    spent = drawing.spent + _TRIAL_TOKENS
    return Light(plan, traits, [*drawn, *rest], sent, replace(prompts, tokens=spent))


@dataclass
class _Drawing:
    options: AuditOptions
    results: Results
    source: Source
    budget: int
    batch_tokens: int
    spent: int = 0

    @property
    def _may_stop(self) -> bool:
        """What a recording already holds of the first stream costs nothing, so all is judged."""
        return not (isinstance(self.source, Recorded) and self.source.unread)

    def until(
        self,
        stream: Iterable[Generation],
        judge: Callable[[list[Generation]], None],
        settled: Callable[[], bool],
        leaving: int = 0,
    ) -> list[Generation]:
        drawn: list[Generation] = []
        for batch in batches(self._within(stream, self.budget - leaving), self.batch_tokens):
            drawn += batch
            judge(batch)
            if self._may_stop and settled():
                break
        return drawn

    def _within(self, stream: Iterable[Generation], budget: int) -> Iterator[Generation]:
        """A source that breaks down ends the stream, so that what it gave before is judged."""
        try:
            for generation in stream:
                ids, asked = generation.token_ids, generation.settings["max_new_tokens"]
                self.spent += asked if ids is None else max(len(ids), 1)
                yield generation
                self.options.progress("Drawing tokens", self.spent, self.options.max_tokens)
                if self._may_stop and self.spent >= budget:
                    break
        except SubjectError as error:
            message = f"After {self.spent:,} tokens: {error}"
            self.results.add("distribution", "error", message, scenario="source")


def _draw_unseeded(
    stream: Iterable[Generation], drawing: _Drawing, sampled: SampledAudit, least: int
) -> list[Generation]:
    """These are judged by themselves too, so that the seeded ones cannot average a fault away."""
    options, start = drawing.options, drawing.spent
    part = sampled.whole.part(options.share("no seed"), ANY_RESOLUTION)

    def settled() -> bool:
        if part.proven or not part.judge.tokens:
            return True
        enough = drawing.spent - start >= least and not options.fill_budget
        return enough and part.judge.verdict == "pass" and sampled.settled

    drawn = drawing.until(stream, lambda batch: part.add(batch, sampled.scorer), settled)
    own = Results()
    part.conclude(own)
    if part.judge.tokens:
        telling = (each for each in own.findings if each.check in ("distribution", "support"))
        drawing.results.findings += named(list(telling), UNSEEDED)
    return drawn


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
            server,
            requests,
            tolerance=tolerance,
            alpha=options.share("trials"),
            router=options.router,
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


def note_gaps(results: Results) -> None:
    """Name what no request of the audit touched."""
    if not any(finding.check == "ranks" for finding in results.findings):
        results.untested.append("ranks: no reply held any")
    tested = {name for each in results.coverage for name in each.settings}
    if names := [name for name in SETTINGS if name not in tested]:
        results.untested.append(f"{', '.join(names)}: --set NAME=VALUE audits a setting")


def with_honoured_eos(drawn: list[Generation], options: AuditOptions) -> list[Generation]:
    """The lines, stating each of the model's EOS tokens at which the source was seen to stop."""
    eos = set(options.target.eos_token_ids if options.target else ())
    early = (each.token_ids for each in drawn if each.finish_reason == "stop" and each.token_ids)
    honoured = sorted(eos & {ids[-1] for ids in early})
    return [
        each.model_copy(update={"settings": {"eos_token_ids": honoured} | each.settings})
        for each in drawn
    ]
