"""Sending scenarios to a server one after another, and judging each by itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from losscheck.errors import SubjectError, UsageError
from losscheck.judges.losses import LossAwareJudge
from losscheck.judges.results import Results
from losscheck.keywords import Progress
from losscheck.report import Finding, worst
from losscheck.report.coverage import Coverage, shortfalls
from losscheck.serving import observed
from losscheck.serving.failures import lasting_failure
from losscheck.serving.judging import OWN_SHARE, judge, named, sampled_judge
from losscheck.serving.shrinking import Trigger, explained, find_trigger, kind_of
from losscheck.serving.subject import ServerUnderTest
from losscheck.serving.trials import ServerTrials
from losscheck.serving.variations import Traffic
from losscheck.serving.workload import Budget, ServerScenario, Workload
from losscheck.settings import Settings
from losscheck.subjects.source import Counts, Request
from losscheck.subjects.waves import Wave, save_in_new_file

TOGETHER, RESENT = "all scenarios", "resent"
# A hint comes at odds of 50 to 1, or 4 nats, and proof takes about 20. So a true fault that gives
# a hint in one round is proven in five or six, and a false hint has faded by then.
_MOST_ROUNDS = 6
_TOGETHER_SHARE = 0.3  # of alpha


@dataclass(frozen=True, kw_only=True)
class Campaign:
    scenarios: Sequence[ServerScenario]
    alpha: float
    out_of: int  # the scenarios that share alpha, selected or not, so that a replay repeats a run
    spare: Budget  # for following up a hint, and for finding a trigger
    resend: Callable[[str], str]  # the command that sends a saved file again
    resolution: float | None = None
    folder: Path | None = None  # for that file
    stop_at_a_fail: bool = False
    wants: Callable[[str, str], bool] = lambda check, scenario: True
    progress: Progress = lambda *_: None

    @property
    def share(self) -> float:
        return self.alpha * (1 - _TOGETHER_SHARE) / self.out_of


@dataclass
class _Run:
    subject: ServerUnderTest
    campaign: Campaign
    results: Results
    pool: LossAwareJudge
    spare: Budget
    seen: dict[str, Counts] = field(default_factory=dict)
    sent: dict[str, Traffic] = field(default_factory=dict)


def run_scenarios(subject: ServerUnderTest, campaign: Campaign, results: Results) -> None:
    """Add to `results` as each scenario ends, so that an interruption loses only the last."""
    pool = sampled_judge(subject, campaign.alpha * _TOGETHER_SHARE, campaign.resolution)
    run, scenarios = _Run(subject, campaign, results, pool, campaign.spare), campaign.scenarios
    failed = False
    for done, scenario in enumerate(scenarios):
        campaign.progress("Scenarios", done, len(scenarios))
        before = len(results.findings)
        _run(run, scenario)
        verdict = worst(each.verdict for each in results.findings[before:])
        failed |= verdict == "fail"
        gone = verdict != "pass" and not _answers(subject)
        if gone or (failed and campaign.stop_at_a_fail):
            rest = ", ".join(f"[{each.name}]" for each in scenarios[done + 1 :])
            why = "the server stopped answering" if gone else "a fault was already found"
            results.untested += [f"{rest}: {why}"] if rest else []
            if gone:
                return
            break
    if run.seen:
        observed.note_drafts(subject.server, run.seen, results)
    together = Results()
    pool.conclude(together)
    results.notes += together.notes if run.sent else []
    if len(run.sent) > 1 and not failed and campaign.wants("distribution", TOGETHER):
        results.findings += [
            each.model_copy(update={"scenario": TOGETHER})
            for each in together.findings
            if each.check == "distribution"
        ]
    explain_fails(subject, replace(campaign, spare=run.spare), run.sent, results.findings)


def _run(run: _Run, scenario: ServerScenario) -> None:
    subject, name, results = run.subject, scenario.name, run.results
    if lacking := [setting for setting in scenario.needs if setting not in subject.settings]:
        _skip(scenario, f"the server does not take {lacking[0]}", results)
        return
    alpha = run.campaign.share * OWN_SHARE / _MOST_ROUNDS
    watch, load = subject.server.watch(), Workload(subject, scenario.budget, name, alpha)
    own = _send(scenario, load)
    if not load.waves and not own:
        why = load.untested[0] if load.untested else "it takes a larger --max-tokens"
        _skip(scenario, why, results)
        results.untested.append(f"[{name}]: {why}")
        return
    judged = judge(subject, name, load.exchanges, run.campaign.share, run.pool)
    exchanges, waves = list(load.exchanges), list(load.waves)
    for number in range(1, _MOST_ROUNDS):
        hinted = worst(each.verdict for each in (*own, *judged.findings)) == "inconclusive"
        if not (hinted and judged.coverage[0].judged and run.spare.covers(scenario.budget)):
            break
        run.spare -= scenario.budget
        again = Workload(subject, scenario.budget, f"{name} {number}", alpha)
        own = _send(scenario, again)
        exchanges, waves = exchanges + again.exchanges, waves + again.waves
        judged = judge(subject, name, exchanges, run.campaign.share)
    findings = named([*own, *judged.findings], name)
    if not shortfalls(judged.coverage):
        findings += named(lasting_failure(subject, exchanges, scenario.checks[0]), name)
    results.findings += [
        each for each in findings if each.verdict == "error" or run.campaign.wants(each.check, name)
    ]
    at_once = max((wave.concurrency or 1 for wave in waves), default=1)
    slots = subject.server.capabilities.slots or at_once
    reach = {"rows_at_once": min(at_once, slots), "check": scenario.checks[0]}
    results.coverage += [each.model_copy(update=reach) for each in judged.coverage if exchanges]
    results.untested += [f"[{name}]: {why}" for why in (*load.untested, *judged.untested)]
    counts = judged.coverage[0]
    if lost := counts.sent - counts.answered:
        results.notes.append(f"{lost:,} of {counts.sent:,} requests in [{name}] got no answer.")
    if counts.answered:
        # What only the scenario itself can find would not show in a trial, or in a saved file.
        judges_saw = any(each.verdict == "fail" for each in judged.findings)
        run.sent[name] = waves if judges_saw else []
        replies = [each.generation for each in exchanges]
        run.seen[name] = watch.counts(replies)
        if scenario.provokes == "drafted":
            observed.note_speculation(watch.speculated(replies), results, name)
        elif scenario.provokes:
            observed.note_event(subject.server, scenario.provokes, run.seen[name], name, results)


def _send(scenario: ServerScenario, load: Workload) -> list[Finding]:
    """Its own findings. What came back before an error is still judged."""
    try:
        return list(scenario.send(load) or ())
    except SubjectError as error:
        return [Finding(check=scenario.checks[0], verdict="error", message=str(error))]


def _skip(scenario: ServerScenario, why: str, results: Results) -> None:
    results.coverage.append(
        Coverage(scenario=scenario.name, check=scenario.checks[0], declined=why)
    )


def _answers(subject: ServerUnderTest) -> bool:
    request = Request(list(subject.material[:4]), Settings(temperature=0), 1)
    try:
        subject.server.ask(request)
    except SubjectError:
        return False
    return True


def explain_fails(
    subject: ServerUnderTest,
    campaign: Campaign,
    sent: Mapping[str, Traffic],
    findings: list[Finding],
) -> None:
    """Give the first fail of each kind its trigger. `sent` has the traffic, by scenario."""
    triggers, spare = dict[object, Trigger](), campaign.spare
    subject = replace(subject, source=subject.server)  # trials are not recorded
    for place, finding in enumerate(findings):
        kind = kind_of(finding.check)
        if finding.verdict != "fail" or not sent.get(finding.scenario) or kind is None:
            continue
        if finding.scenario == RESENT:  # it has been searched, and a judge's guess may not hold
            findings[place] = finding.model_copy(update={"cause": None})
        elif kind not in triggers:
            campaign.progress(f"Finding what triggers {finding.label}", 0, None)
            trials = ServerTrials(subject, kind, spare, campaign.share)
            triggers[kind] = find_trigger(trials, sent[finding.scenario], finding)
            spare = trials.left
            findings[place] = _saved(explained(finding, triggers[kind]), triggers[kind], campaign)
        elif not triggers[kind].settings_only:  # a judge's guess takes all requests to be alike
            findings[place] = finding.model_copy(update={"cause": None})


def _saved(finding: Finding, trigger: Trigger, campaign: Campaign) -> Finding:
    """With a replay that sends the smallest traffic that failed."""
    try:
        path = save_in_new_file("trigger", campaign.folder, *trigger.traffic)
    except UsageError as error:
        return finding.model_copy(update={"message": f"{finding.message} It is not saved: {error}"})
    details = finding.details | {"resend": path}
    return finding.model_copy(update={"replay": campaign.resend(path), "details": details})


def resending(waves: Sequence[Wave]) -> ServerScenario:
    """Saved requests as a scenario."""

    def send(load: Workload) -> None:
        for wave in waves:
            load.send_wave(wave)

    return ServerScenario(RESENT, send, Budget.of(r for wave in waves for r in wave.requests))
