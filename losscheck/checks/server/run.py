"""One check of a server that is up, from its first request to its report."""

import time
from contextlib import closing
from dataclasses import replace
from typing import Any

from losscheck.checks.server.hosting import Host
from losscheck.checks.server.identity import confirm_probe
from losscheck.checks.server.options import ServerCheckOptions
from losscheck.checks.server.scenarios import SCENARIOS
from losscheck.errors import SubjectError, UsageError
from losscheck.judges.results import Results
from losscheck.keywords import command_line
from losscheck.probes.families import FAMILIES
from losscheck.probes.tokens import EOS_SWITCH_ID, LETTER_IDS
from losscheck.report import Finding, Report
from losscheck.report.coverage import with_shortfalls
from losscheck.report.interrupted import Interrupted
from losscheck.serving.abilities import with_its_settings
from losscheck.serving.judging import ANY_RESOLUTION
from losscheck.serving.running import Campaign, resending, run_scenarios
from losscheck.serving.subject import ServerUnderTest, limits_of
from losscheck.serving.workload import Budget, Workload
from losscheck.subjects.facts import facts_of
from losscheck.subjects.server import Server
from losscheck.subjects.waves import load_waves

_MATERIAL = 4096  # letters, in a random order
# Following up a hint, or finding a trigger, may send this much. It does not shrink with the
# scenarios' budget: a trial is a few requests, and what it costs depends on the trigger.
_SPARE = Budget(400_000, 8_000_000)


def check_at(host: Host, options: ServerCheckOptions) -> Report:
    started, results = time.perf_counter(), Results()
    waves = load_waves(options.resend) if options.resend else None
    model = host.probe.copies(options.dtype)
    with closing(Server(host.url, options.server, model)) as server:
        name = options.serve or server.name

        def report() -> Report:
            findings = with_shortfalls(results.findings, results.coverage)
            return Report(
                kind="server",
                subject=server.client.redact(name),
                findings=[_with_replay(each, server, options) for each in findings],
                coverage=results.coverage,
                untested=results.untested,
                notes=list(dict.fromkeys(results.notes)),
                strict=options.strict,
                options=options.changed() | _described(host, server, options),
                seconds=time.perf_counter() - started,
                **facts_of(server),
            )

        try:
            subject = _confirmed(host, server, model, options, results)
            campaign = _campaign(server, options)
            if waves:
                campaign = replace(campaign, scenarios=[resending(waves)], out_of=1)
            run_scenarios(subject, campaign, results)
        except KeyboardInterrupt:
            raise Interrupted(report()) from None
        except SubjectError as error:
            results.add("distribution", "error", str(error), scenario="server")
        _report_death(host, server, options, results)
        _report_gaps(host, options, results)
        return report()


def _confirmed(
    host: Host, server: Server, model: Any, options: ServerCheckOptions, results: Results
) -> ServerUnderTest:
    options.progress("Confirming that the server holds the probe", 0, None)
    subject = ServerUnderTest(
        server=server,
        source=server,
        model=model,
        draft=model.draft,
        precision=options.precision,
        order=options.order,
        seed=options.seed,
        material=LETTER_IDS,
        eos_switch=[EOS_SWITCH_ID],
        context=host.probe.context_length,
        most_at_once=options.concurrency,
        settings=frozenset({"temperature"}),
    )
    load = Workload(subject, Budget(0, 0), "material")
    server.settle(load.request(8, 1))
    if server.form.templated and server.engine:
        raise UsageError(f"{server.name} takes only chats, so a probe's prompts cannot be sent")
    subject = replace(
        subject,
        material=load.rng.choices(LETTER_IDS, k=_MATERIAL),
        **limits_of(server, host.probe.context_length, options.max_context),
    )
    confirm_probe(subject, host.probe)
    engine = f"{server.engine.name} {server.version or ''}".strip() if server.engine else None
    results.notes.append(
        f"The server ({engine or 'of no known engine'}) holds the {host.probe.family} probe. "
        f"Requests went to {server.form.route}, with a context of {subject.context:,} tokens."
    )
    return with_its_settings(subject, results)


def _campaign(server: Server, options: ServerCheckOptions) -> Campaign:
    whole = not (options.only or options.skip or options.resend)
    return Campaign(
        scenarios=options.scenarios,
        alpha=options.alpha,
        out_of=len(SCENARIOS),
        spare=_SPARE,
        resend=lambda path: _command(server, options, resend=path, only=None, skip=None),
        resolution=options.resolution or (None if whole else ANY_RESOLUTION),
        stop_at_a_fail=options.fail_fast,
        wants=options.common.selects,
        progress=options.progress,
    )


def _command(server: Server, options: ServerCheckOptions, **changes: Any) -> str:
    words = ["check"] if options.serve else ["check", server.name]
    return server.client.redact(command_line(words, options.changed() | changes))


def _with_replay(finding: Finding, server: Server, options: ServerCheckOptions) -> Finding:
    if finding.verdict == "pass" or finding.replay:
        return finding
    alone = any(finding.scenario == scenario.name for scenario in SCENARIOS)
    selection = {"only": [f"all[{finding.scenario}]"], "skip": None} if alone else {}
    return finding.model_copy(update={"replay": _command(server, options, **selection)})


def _report_death(
    host: Host, server: Server, options: ServerCheckOptions, results: Results
) -> None:
    if results.sound or not server.in_flight.lost:
        return
    message = server.in_flight.save(_campaign(server, options).resend)
    if host.launched:
        message += f"\n{server.client.redact(host.launched.end_of_log())}"
    results.add("distribution", "error", message, scenario="server")


def _report_gaps(host: Host, options: ServerCheckOptions, results: Results) -> None:
    if left_out := len(SCENARIOS) - len(options.scenarios):
        results.untested.append(
            f"{left_out} of {len(SCENARIOS)} scenarios, left out by only or skip"
        )
    others = ", ".join(family for family in FAMILIES if family != host.probe.family)
    results.untested.append(f"the families {others}: each has a probe of its own (--family)")


def _described(host: Host, server: Server, options: ServerCheckOptions) -> dict[str, Any]:
    return {
        "family": host.probe.family,
        "seed": options.seed,
        "alpha": options.alpha,
        "max_tokens": options.max_tokens,
    } | ({"serve": server.client.redact(options.serve)} if options.serve else {})
