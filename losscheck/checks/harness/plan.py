"""A check's list of scenarios, and running them in this process."""

import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from losscheck.checks.harness.calls import Calls, Watch
from losscheck.checks.harness.conclusion import CENTRAL, Outline, report_of, settle_order
from losscheck.checks.harness.outcome import Outcome, outcome_of
from losscheck.checks.harness.replay import Replay
from losscheck.checks.harness.run import Run, RunOptions, Scenario
from losscheck.errors import UsageError
from losscheck.generators import preserved_generators
from losscheck.judges.options import Options, names_in
from losscheck.models.devices import dtype_name, resolve_device
from losscheck.report import Finding, Report
from losscheck.report.interrupted import Interrupted
from losscheck.settings import SETTING_NAMES, Settings
from losscheck.subjects.function import Subject

__all__ = ["CheckPlan", "Plan", "carry_out", "fixed_settings", "read_options", "settle_order"]

_EVERY_KIND = (
    *(item.name for item in dataclasses.fields(Options)),
    *("max_samples", "shard", "fail_fast", "timeout", "workers"),
)


def _nothing_to_review(findings: Sequence[Finding]) -> list[Finding]:
    return []


@dataclass(frozen=True)
class CheckPlan:
    """What a check will do. Making one is cheap, and calls no subject."""

    kind: str
    subject: Subject
    options: RunOptions
    scenarios: Sequence[Scenario]
    untested: Sequence[str] = ()
    notes: Sequence[str] = ()
    # Judges what no single scenario can, once all have run. It is sent between processes by name.
    review: Callable[[Sequence[Finding]], list[Finding]] = _nothing_to_review
    against: Subject | None = None  # a second function, which a replay must name too

    def __post_init__(self) -> None:
        for name in (*names_in(self.options.only), *names_in(self.options.skip)):
            if ("[" in name or name == "all") and name not in self.labels:
                listed = "; ".join(scenario.name for scenario in self.scenarios)
                raise UsageError(f"this subject has no {name!r}; its scenarios are: {listed}")

    @property
    def labels(self) -> set[str]:
        return {f"{check}[{s.name}]" for s in self.scenarios for check in (*s.checks, "all")}

    @property
    def selected(self) -> list[Scenario]:
        return [s for s in self.scenarios if any(self.options.selects(c, s.name) for c in s.checks)]

    @functools.cached_property
    def device(self) -> torch.device:
        subject, asked = self.subject, self.options.device
        if "device" in subject.bound:
            return resolve_device(subject.bound["device"] or "cpu")
        return resolve_device("cpu" if asked == "auto" and "device" not in subject.names else asked)

    def run_of(self, scenario: Scenario, watch: Watch = lambda positions: None) -> Run:
        # The share is the same whichever scenarios are selected, so that a replay repeats the run.
        options = self.options
        alpha = options.alpha / len(self.scenarios) / (options.shard[1] if options.shard else 1)
        return Run(scenario, options, alpha, self.device, Calls(watch))

    def outline(self) -> Outline:
        options, selected = self.options, self.selected
        blank = Report(
            kind=self.kind,
            subject=self.subject.label,
            findings=[],
            untested=list(self.untested),
            notes=[*self.notes, *self.subject.notes, *_allowance(options)],
            strict=options.strict,
            options=options.to_dict() | {"device": str(self.device)},
        )
        checks = {s.name: next(c for c in s.checks if options.selects(c, s.name)) for s in selected}
        central = [c for s in selected if (c := s.checks[0]) in CENTRAL and checks[s.name] == c]
        replay = Replay.of(self.kind, self.subject, options, self.against, self.labels)
        left_out = len(self.scenarios) - len(selected)
        return Outline(blank, checks, left_out, central, self.review, replay, options.fail_fast)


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


def untried_dtypes(options: RunOptions) -> list[str]:
    """Kernels often have a path for each dtype, and may not be handed one that they do not take."""
    return [] if options.dtype else ["a whole run in float16 or bfloat16: set dtype"]


def carry_out(plan: CheckPlan) -> Report:
    started, outline, selected = time.perf_counter(), plan.outline(), plan.selected
    outcomes: dict[str, Outcome] = {}
    try:
        with preserved_generators():
            for scenario in selected:
                if plan.options.progress:
                    plan.options.progress("Scenarios", len(outcomes), len(selected))
                outcomes[scenario.name] = outcome_of(plan.run_of(scenario))
                if outline.ends_at(outcomes):
                    break
    except KeyboardInterrupt as interrupt:
        raise Interrupted(
            report_of(outline, outcomes, time.perf_counter() - started)
        ) from interrupt
    return report_of(outline, outcomes, time.perf_counter() - started)


def _allowance(options: RunOptions) -> list[str]:
    if options.precision == torch.float32:
        return []
    return [
        f"Rounding in {dtype_name(options.precision)} is allowed for, so a fault of that size can "
        "pass. Each finding's details give its tolerance; float32 shows far smaller faults."
    ]


Plan = CheckPlan  # its released name
