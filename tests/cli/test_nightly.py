"""JUnit files, and one report against another."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
import typer

from losscheck import render
from losscheck.cli.main import app
from losscheck.report import Coverage, Finding, Report
from tests.cli.test_main import run

LOST = [Coverage(scenario="long", check="length", planned=9, sent=9)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, verdicts, message="m", **fields):
    findings = [
        Finding(check=check, verdict=verdict, message=message)
        for check, verdict in verdicts.items()
    ]
    report = Report(**{"kind": "audit", "subject": "s", "findings": findings} | fields)
    Path(name).write_text(render.to_json(report))


def junit(*flags):
    result = run("report", "new.json", "--junit", "-", *flags)
    return result.exit_code, ElementTree.fromstring(result.stdout).find("testsuite")


def test_every_command_with_a_report_takes_junit_and_verbose():
    for command in typer.main.get_command(app).commands.values():
        flags = {flag for each in command.params for flag in each.opts}
        assert ("--junit" in flags) == ("--verbose" in flags) == ("--json" in flags), command.name


@pytest.mark.parametrize(
    "command",
    [
        ["audit", "gone.jsonl"],
        ["check", "gone.py:decode"],
        ["diagnose", "--baseline", "gone.jsonl", "--candidate", "gone.jsonl"],
        ["report", "gone.json"],
    ],
    ids=lambda command: command[0],
)
def test_a_command_that_cannot_start_leaves_no_green_junit(command):
    Path("new.xml").write_text("<testsuites/>")
    assert run(*command, "--junit", "new.xml").exit_code == 2
    assert "gone." in ElementTree.parse("new.xml").find("*/testcase/error").get("message")


@pytest.mark.parametrize(
    ("verdicts", "fields", "failures", "errors"),
    [
        ({"greedy": "pass", "support": "warning"}, {}, 0, 0),
        ({"greedy": "pass", "support": "warning"}, {"strict": True}, 1, 0),
        ({"greedy": "fail", "support": "error"}, {}, 1, 1),
        ({"greedy": "pass", "support": "inconclusive"}, {}, 0, 1),
        ({"greedy": "pass"}, {"coverage": LOST}, 0, 1),
        ({"support": "warning"}, {}, 0, 1),
    ],
)
def test_junit_is_green_only_for_a_pass(verdicts, fields, failures, errors):
    save("new.json", verdicts, untested=["ranks: no reply held any"], **fields)
    code, suite = junit()
    counts = [int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")]
    assert counts == [len(suite.findall("testcase")), failures, errors, 1]
    assert (code == 0) == (failures + errors == 0)


def test_text_stays_text_in_junit():
    save("new.json", {"greedy": "fail"}, "<a> & ]]> \x00\x1b 日本 \uffff")
    assert junit()[1].find("*/failure").get("message") == "<a> & ]]> \\x00\\x1b 日本 \\uffff"


@pytest.mark.parametrize(
    ("before", "after", "direction"),
    [
        ("pass", "fail", "worse"),
        ("pass", "warning", "worse"),
        ("pass", "inconclusive", "worse"),
        ("pass", None, "worse"),
        (None, "error", "worse"),
        ("fail", "pass", "better"),
        ("fail", "inconclusive", "changed"),
        ("fail", None, "changed"),
        (None, "pass", "changed"),
    ],
)
def test_a_change_is_listed_though_another_check_fails_throughout(before, after, direction):
    for name, verdict in (("old.json", before), ("new.json", after)):
        save(name, {"greedy": "fail"} | ({"support": verdict} if verdict else {}))
    result = run("report", "new.json", "--against", "old.json")
    assert result.exit_code == (direction == "worse")
    assert f"{direction:<8}support: {before or 'absent'} -> {after or 'absent'}" in result.stdout
    assert "greedy" not in result.stdout


def test_lost_coverage_is_worse_and_a_new_version_is_listed():
    save("old.json", {"greedy": "pass"}, environment={"vllm": "1"})
    save("new.json", {"greedy": "pass"}, environment={"vllm": "2"}, coverage=LOST)
    result = run("report", "new.json", "--against", "old.json", "--junit", "new.xml")
    assert (result.exit_code, Path("new.xml").exists()) == (1, True)
    assert "length[long]: absent -> error" in result.stdout and "vllm: 1 -> 2" in result.stdout


@pytest.mark.parametrize(("rate", "listed"), [(0.704, False), (0.31, True), (None, True)])
def test_the_engines_version_and_acceptance_rate_are_listed_when_they_move(rate, listed):
    save("old.json", {"greedy": "pass"}, engine="vllm", engine_version="1", acceptance_rate=0.7)
    save("new.json", {"greedy": "pass"}, engine="vllm", engine_version="2", acceptance_rate=rate)
    result = run("report", "new.json", "--against", "old.json")
    assert result.exit_code == 0 and "engine version: 1 -> 2" in result.stdout
    assert ("acceptance rate: 70.0% -> " in result.stdout) == listed
    assert junit()[1].find("*/property[@name='engine_version']").get("value") == "2"


def test_reports_of_two_kinds_are_not_compared():
    save("old.json", {"greedy": "pass"}, kind="diagnose")
    save("new.json", {"greedy": "pass"})
    result = run("report", "new.json", "--against", "old.json")
    assert (result.exit_code, "different kinds" in result.stderr) == (2, True)
