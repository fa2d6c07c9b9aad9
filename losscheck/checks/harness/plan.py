"""Running a list of scenarios into one report."""

import dataclasses
import shlex
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from losscheck.checks.harness.run import Run, RunOptions, Scenario
from losscheck.engines import ENGINES
from losscheck.errors import SubjectError, UsageError
from losscheck.generators import preserved_generators, seed_generators
from losscheck.judges.options import Options, names_in
from losscheck.models.devices import dtype_name, resolve_device
from losscheck.report import Finding, Report
from losscheck.settings import SETTING_NAMES, Settings
from losscheck.subjects.function import Subject

_EVERY_KIND = (*(item.name for item in dataclasses.fields(Options)), "max_samples", "shard")


@dataclass(frozen=True)
class CheckPlan:
    """What a check will do. Making one is cheap, and calls no subject."""

    kind: str
    subject: Subject
    options: RunOptions
    scenarios: Sequence[Scenario]
    untested: Sequence[str] = ()
    notes: Sequence[str] = ()
    # Judges what no single scenario can, once all have run.
    review: Callable[[Sequence[Finding]], list[Finding]] = lambda findings: []

    def __post_init__(self) -> None:
        known = {f"{check}[{s.name}]" for s in self.scenarios for check in (*s.checks, "all")}
        for name in (*names_in(self.options.only), *names_in(self.options.skip)):
            if ("[" in name or name == "all") and name not in known:
                listed = "; ".join(scenario.name for scenario in self.scenarios)
                raise UsageError(f"this subject has no {name!r}; its scenarios are: {listed}")

    @property
    def selected(self) -> list[Scenario]:
        return [s for s in self.scenarios if any(self.options.selects(c, s.name) for c in s.checks)]


def read_options(kind: str, keywords: Mapping[str, Any], extra: Collection[str]) -> RunOptions:
    known = (*_EVERY_KIND, *extra)
    for name in keywords:
        if name not in (*known, "progress"):
            raise UsageError(f"a {kind} check has no option {name!r}; it takes {', '.join(known)}")
    return RunOptions(**keywords)


def fixed_settings(subject: Subject, greedy: bool) -> Mapping[str, Any]:
    """The settings that the subject runs with whatever it is passed."""
    fixed = {name: value for name, value in subject.bound.items() if name in SETTING_NAMES}
    if greedy and fixed.setdefault("temperature", 0.0) != 0:
        raise UsageError("greedy=True contradicts the temperature that the subject has bound")
    Settings.from_mapping(fixed)  # refuses a bad value before anything runs
    return {name: value for name, value in fixed.items() if value is not None}


def carry_out(plan: CheckPlan) -> Report:
    started, options = time.perf_counter(), plan.options
    device = _device_for(plan.subject, options.device)
    # The share is the same whichever scenarios are selected, so that a replay repeats the run.
    alpha = options.alpha / len(plan.scenarios) / (options.shard[1] if options.shard else 1)
    findings: list[Finding] = []
    untested, changed = list(plan.untested), None
    selected = plan.selected
    with preserved_generators():
        for done, scenario in enumerate(selected):
            if options.progress:
                options.progress("Scenarios", done, len(selected))
            run = Run(scenario, options, alpha, device)
            findings += _findings_of(run)
            untested += [f"{scenario.name}: {reason}" for reason in run.untested]
            if run.changed_input and not changed:
                check = next(check for check in scenario.checks if run.wants(check))
                changed = run.finding(check, "warning", run.changed_input)
    findings += [*plan.review(findings), *settle_order(findings), *([changed] if changed else [])]
    findings += _if_no_distribution_was_judged(selected, options, findings)
    if len(selected) < len(plan.scenarios):
        untested.append(
            f"{len(plan.scenarios) - len(selected)} of {len(plan.scenarios)} scenarios, "
            "left out by only or skip"
        )
    return Report(
        kind=plan.kind,
        subject=plan.subject.label,
        findings=[_with_replay(plan, finding) for finding in findings],
        untested=untested,
        notes=[*plan.notes, *plan.subject.notes, *_allowance(options)],
        strict=options.strict,
        options=options.to_dict() | {"device": str(device)},
        seconds=time.perf_counter() - started,
    )


def settle_order(findings: Sequence[Finding]) -> list[Finding]:
    """Each scenario passed under some engine's order. One order must serve for all of them."""
    telling = [f for f in findings if f.verdict == "pass" and "orders" in f.details]
    if not telling:
        return []
    fits: dict[str, Any] = {finding.scenario: finding.details["orders"] for finding in telling}
    common = [order for order in ENGINES if all(order in orders for orders in fits.values())]
    if common:
        message = f"The settings are applied in the order of {' or '.join(common)}."
    else:
        message = "No one engine's order of settings fits every scenario. " + " ".join(
            f"[{scenario}] fits {', '.join(orders)}." for scenario, orders in fits.items()
        )
    verdict: Any = "pass" if common else "fail"
    return [Finding(check=telling[0].check, verdict=verdict, message=message)]


def _findings_of(run: Run) -> list[Finding]:
    seed_generators(run.seed())
    findings: list[Finding] = []
    try:
        for finding in run.scenario.run(run):
            if finding.verdict == "error" or run.wants(finding.check):
                findings.append(finding)
    except NotImplementedError as error:
        run.untested.append(f"the subject declined it ({error or 'NotImplementedError'})")
    except SubjectError as error:
        check = next(check for check in run.scenario.checks if run.wants(check))
        findings.append(run.finding(check, "error", str(error)))
    return findings


def _if_no_distribution_was_judged(
    selected: Sequence[Scenario], options: RunOptions, findings: Sequence[Finding]
) -> list[Finding]:
    """A subject that declines every scenario that judges its tokens has not passed."""
    central = ("distribution", "greedy")
    wanted = [
        c for s in selected for c in central if s.checks[0] == c and options.selects(c, s.name)
    ]
    if len(wanted) < 2 or not findings or any(finding.check in central for finding in findings):
        return []
    message = "The subject declined every scenario that judges its choice of tokens."
    return [Finding(check=wanted[0], verdict="inconclusive", message=message)]


def _allowance(options: RunOptions) -> list[str]:
    if options.precision == torch.float32:
        return []
    return [
        f"Rounding in {dtype_name(options.precision)} is allowed for, so a fault of that size can "
        "pass. Each finding's details give its tolerance; float32 shows far smaller faults."
    ]


def _device_for(subject: Subject, asked: Any) -> torch.device:
    if "device" in subject.bound:
        return resolve_device(subject.bound["device"] or "cpu")
    return resolve_device("cpu" if asked == "auto" and "device" not in subject.names else asked)


def _with_replay(plan: CheckPlan, finding: Finding) -> Finding:
    if finding.verdict == "pass":
        return finding
    defaults = RunOptions().to_dict()
    given = {name: v for name, v in plan.options.to_dict().items() if v != defaults[name]}
    if finding.scenario:
        given = given | {"only": [finding.label], "skip": []}
    given["seed"] = int(plan.options.seed)
    baseline = plan.options.baseline
    in_files = plan.subject.address and (baseline is None or Subject(baseline).address)
    if in_files and "shard" not in given:
        replay = shlex.join(["losscheck", "check", str(plan.subject.address), *_flags(given)])
    else:
        shown = {name: v if name == "baseline" else repr(v) for name, v in given.items() if v != []}
        keywords = ", ".join(f"{name}={value}" for name, value in shown.items())
        call = "check_tree_verifier" if plan.kind == "tree" else f"check_{plan.kind}"
        replay = f"losscheck.{call}({plan.subject.expression}, {keywords})"
    return finding.model_copy(update={"replay": replay})


def _flags(given: Mapping[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--un{name}"
            continue
        for item in value if isinstance(value, list) else [value]:
            yield from (f"--{name.replace('_', '-')}", str(item))


Plan = CheckPlan  # its released name
