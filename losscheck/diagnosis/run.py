"""`diagnose` from end to end: open the models and the two sides, judge them, and report."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from losscheck.diagnosis.plan import DiagnoseOptions
from losscheck.diagnosis.session import Session
from losscheck.diagnosis.sides import SideSource
from losscheck.errors import SubjectError, UsageError
from losscheck.judges.greedy.outputs import ROLES
from losscheck.judges.results import Results
from losscheck.judges.rounding import Precision
from losscheck.keywords import Progress, command_line
from losscheck.models.devices import dtype_name, resolve_device
from losscheck.models.loading import copies_of
from losscheck.report import Finding, Report
from losscheck.report.coverage import with_shortfalls
from losscheck.report.interrupted import Interrupted
from losscheck.subjects.facts import facts_of
from losscheck.subjects.sources import is_served


def diagnose(plan: DiagnoseOptions, track: Progress = lambda task, done, total: None) -> Report:
    started = time.monotonic()
    Precision(None, plan.logit_tolerance)  # refuses a bad tolerance before any work
    for path in plan.saves:
        if path and path.exists() and not plan.resume:
            raise UsageError(f"{path} exists; choose another name, or continue it with --resume")
    device = resolve_device(plan.options.device)
    model = copies_of(plan.model_names[0], device, plan.tokenizer, plan.loading)
    draft = copies_of(plan.model_names[1], device, plan.tokenizer, plan.loading.for_draft())
    sides: dict[str, SideSource] = {}
    so_far = Results([])

    def report(judgement: Results) -> Report:
        findings = with_shortfalls(judgement.findings, judgement.coverage)
        judgement = replace(judgement, findings=findings, notes=[*dict.fromkeys(judgement.notes)])
        return Report(
            kind="diagnose",
            subject=" against ".join(side.name for side in reversed(sides.values())),
            strict=plan.options.strict,
            options={
                "model": model.name if model else None,
                "draft": draft.name if draft else None,
                "dtype": ",".join(map(dtype_name, plan.dtypes)) or None,
                "logit_tolerance": plan.logit_tolerance,
                "device": str(device),
                "seed": plan.options.seed,
                "alpha": plan.options.alpha,
                **plan.loading.flags(),
            },
            seconds=time.monotonic() - started,
            **vars(judgement),
            **(facts_of(sides["candidate"].source) if "candidate" in sides else {}),
        )

    with ExitStack() as stack:
        try:
            for role, spec, save in zip(ROLES, plan.specs, plan.saves, strict=True):
                if save or not plan.record_only:
                    sides[role] = stack.enter_context(
                        closing(SideSource(role, spec, plan, model, draft))
                    )
            session = Session(plan, model, sides, track)
            for judgement in [session.record()] if plan.record_only else session.judge():
                so_far = judgement
        except KeyboardInterrupt:
            raise Interrupted(report(so_far)) from None
        except SubjectError:
            if not (lost := list(_lost_requests(sides.values(), plan))):
                raise
            so_far = replace(so_far, findings=[*so_far.findings, *lost])
        return report(so_far)


def _lost_requests(sides: Iterable[SideSource], plan: DiagnoseOptions) -> Iterator[Finding]:
    flags = {
        "model": plan.model if isinstance(plan.model, str | Path) else None,
        **plan.loading.flags(),
        "chat": plan.chat,
        "served_model": plan.server.model,
        "api_key_env": plan.server.key_variable,
    }

    def resend(url: str, path: str) -> str:
        return command_line(["audit", url], {"resend": path} | flags)

    for side in sides:
        if is_served(side.source) and side.source.in_flight.lost:
            message = side.source.in_flight.save(partial(resend, side.name))
            yield Finding(check="greedy", scenario=side.role, verdict="error", message=message)
