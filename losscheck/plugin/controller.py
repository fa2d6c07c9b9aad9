"""The controller's part: gather every test's records, judge the groups, write one report."""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from losscheck.errors import UsageError
from losscheck.plugin import records
from losscheck.plugin.records import SavedResult

if TYPE_CHECKING:
    from losscheck.plugin.groups import Judgement
    from losscheck.report import Report

_CRASH_PHASE = "???"  # xdist's name for it, when a worker dies


class Controller:
    def __init__(self, config: pytest.Config) -> None:
        folder = config.getoption("losscheck_report")
        self.folder = Path(config.invocation_params.dir, folder) if folder else None
        self.records: list[tuple[str, SavedResult]] = []  # each with the id of its test
        self.failed: set[str] = set()  # tests that use losscheck, or whose worker died
        self.summary: list[str] = []

    def pytest_sessionstart(self) -> None:
        if self.folder:
            from losscheck.render.saved import why_unwritable

            if problem := why_unwritable(self.folder / "report.json"):
                raise pytest.UsageError(f"cannot write a report in {self.folder}: {problem}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        carried = records.carried_by(report)
        self.records += [(report.nodeid, record) for record in carried or ()]
        if report.failed and (carried is not None or str(report.when) == _CRASH_PHASE):
            self.failed.add(report.nodeid)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        if any(record.place for _, record in self.records):
            from losscheck.plugin.groups import judge_groups

            for judgement in judge_groups([record for _, record in self.records]):
                self.records.append((judgement.test, judgement.record))
                if judgement.outcome:
                    _log_as_test(session, judgement)
        return result

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if session.config.option.collectonly or not (self.records or self.folder):
            return
        from losscheck.plugin.merged import merge_records, summarise

        cut_short = exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        report = merge_records(self.records, self.failed, cut_short, session.config.rootpath.name)
        self.summary = [summarise(report)]
        if self.folder:
            try:
                _save(report, self.folder)
                self.summary.append(f"Report: {self.folder / 'report.html'}")
            except UsageError as error:
                self.summary.append(f"error: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self.summary:
            terminalreporter.section("losscheck")
            terminalreporter.line("\n".join(self.summary))


def _save(report: "Report", folder: Path) -> None:
    from losscheck.files import write_atomically
    from losscheck.render import to_html, to_json

    write_atomically(folder / "report.json", to_json(report))
    write_atomically(folder / "report.html", to_html(report))


def _log_as_test(session: pytest.Session, judgement: "Judgement") -> None:
    """Report a group's verdict as one more test, for the exit code, the terminal and JUnit."""
    file, _, name = judgement.test.partition("::")
    where: dict[str, Any] = {"nodeid": judgement.test, "location": (file, 0, name)}
    skipped = {"outcome": "skipped", "longrepr": (file, 0, judgement.text)}
    calls: dict[str, dict[str, Any]] = {
        "passed": {},
        "failed": {"outcome": "failed", "longrepr": judgement.text},
        "skipped": skipped,
        "xfailed": skipped | {"wasxfail": judgement.text},
    }
    call = calls[str(judgement.outcome)]
    passed: dict[str, Any] = {"keywords": {}, "outcome": "passed", "longrepr": None}
    properties = records.junit_properties(judgement.record.body)
    session.testscollected += 1
    session.config.hook.pytest_runtest_logstart(**where)
    for when in ("setup", "call", "teardown"):
        fields: dict[str, Any] = where | passed | {"when": when} | (call if when == "call" else {})
        result = pytest.TestReport(**fields, user_properties=properties)
        session.config.hook.pytest_runtest_logreport(report=result)
    session.config.hook.pytest_runtest_logfinish(**where)
