"""One report for a whole pytest run, the same in whatever order its tests finished."""

from collections.abc import Iterable, Iterator
from statistics import fmean

from losscheck.plugin.records import SavedResult
from losscheck.report import Finding, Report, environment
from losscheck.report.screen import screen
from losscheck.report.text import as_text


def merge_records(
    records: Iterable[tuple[str, SavedResult]], failed: set[str], cut_short: bool, name: str
) -> Report:
    """`records` pairs each with its test's id; `failed` holds the ids of tests that failed."""
    whole = [
        (test, record, Report.model_validate(record.body))
        for test, record in sorted(records, key=lambda pair: pair[0])
        if record.shard is None
    ]
    reports = [report for _, _, report in whole]
    findings = [finding for parts in whole for finding in _findings(*parts)]
    explained = {test for test, _, report in whole if report.verdict != "pass"}
    findings += [
        _about_the_run("error", f"{test} failed, and no finding says why. See pytest's output.")
        for test in sorted(failed - explained)
    ]
    if cut_short:
        findings.append(_about_the_run("inconclusive", "pytest did not finish a run of its tests."))
    subjects = {report.subject for report in reports}
    rates = [report.acceptance_rate for report in reports if report.acceptance_rate is not None]
    return Report(
        kind="pytest",
        subject=min(subjects) if len(subjects) == 1 else name,
        findings=findings,
        divergences=[divergence for report in reports for divergence in report.divergences],
        coverage=[
            each.model_copy(update={"subject": report.subject})
            for _, record, report in whole
            if record.xfail_reason is None  # what failed as expected adds nothing to a pass
            for each in report.coverage
        ],
        notes=_once(f"{r.subject}: {note}" for r in reports for note in r.notes),
        untested=_once(f"{r.subject}: {item}" for r in reports for item in r.untested),
        options={
            option: value
            for option, value in (reports[0].options if reports else {}).items()
            if all(report.options.get(option) == value for report in reports)
        },
        environment=_versions(reports) or environment(),
        acceptance_rate=fmean(rates) if rates and len(subjects) == 1 else None,
        seconds=sum(report.seconds for report in reports),
    )


def summarise(report: Report) -> str:
    """The end of pytest's output. There, the tests that one fault has failed become one problem."""
    return as_text(screen(report, "--losscheck-report DIR"))


def _findings(test: str, record: SavedResult, report: Report) -> Iterator[Finding]:
    for finding in report.findings:
        verdict, message = finding.verdict, finding.message
        if verdict == "warning" and report.strict:
            verdict = "fail"
        if record.xfail_reason is not None and verdict not in ("pass", "warning"):
            verdict = "warning"
            message = f"Expected failure ({record.xfail_reason}). {message}"
        details = finding.details | {"subject": report.subject, "kind": report.kind, "test": test}
        yield finding.model_copy(
            update={"verdict": verdict, "message": message, "details": details}
        )


def _about_the_run(verdict: str, message: str) -> Finding:
    fields = {"check": "run", "verdict": verdict, "message": message}
    return Finding.model_validate(fields | {"details": {"subject": "pytest"}})


def _versions(reports: list[Report]) -> dict[str, str]:
    """Hosts may differ, so each entry lists every value seen."""
    seen: dict[str, set[str]] = {}
    for report in reports:
        engine = {report.engine: report.engine_version or "unknown"} if report.engine else {}
        for name, version in (report.environment | engine).items():
            seen.setdefault(name, set()).add(version)
    return {name: ", ".join(sorted(versions)) for name, versions in seen.items()}


def _once(lines: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(lines))
