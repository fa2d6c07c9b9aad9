"""Scenarios in worker processes: a subject cannot take the check down, or outlive it."""

import json
import multiprocessing
import os
import select
import signal
import sys
import time
from functools import partial

import pytest
from typer.testing import CliRunner

from losscheck import UsageError, check_sampler, reference
from losscheck.checks.harness import pool
from losscheck.cli.main import app
from losscheck.report.interrupted import Interrupted
from tests.checks.test_declining import with_a_long_scenario

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the subjects are closures")

THREE = ["all[plain]", "all[temperature]", "all[two tokens]"]
SOURCE = """
import ctypes, os, time
from losscheck import reference
{on_import}

def sample(logits, temperature):
    if temperature != 1:
        {when_heated}
    return reference.sample(logits, temperature)
"""


def all_workers_end():
    for child in multiprocessing.active_children():
        child.join(60)  # one that has been killed takes a moment to go
    return not multiprocessing.active_children()


@pytest.fixture
def check(tmp_path):
    def run(*flags, on_import="", when_heated="pass"):
        file = tmp_path / "kernel.py"
        file.write_text(SOURCE.format(on_import=on_import, when_heated=when_heated))
        only = [f"--only={name}" for name in THREE]
        return CliRunner().invoke(app, ["check", f"{file}:sample", "--json=-", *only, *flags])

    return run


@pytest.mark.parametrize(
    ("ending", "flag", "words"),
    [
        ("os._exit(0)", "--workers=1", "exit code 0"),
        ("ctypes.CDLL(None).exit(1)", "--workers=2", "exit code 1"),
        ("ctypes.string_at(0)", "--workers=1", "Segmentation fault"),
        ("raise KeyboardInterrupt", "--workers=1", "raise KeyboardInterrupt"),
        ("ctypes.PyDLL(None).sleep(1000)", "--timeout=2", "timeout of 2 s"),
    ],
)
def test_the_end_of_a_worker_is_an_error_in_its_scenario_alone(check, ending, flag, words):
    result = check(flag, when_heated=ending)
    findings = {f["scenario"]: f for f in json.loads(result.stdout)["findings"]}
    verdicts = {name: finding["verdict"] for name, finding in findings.items()}
    assert verdicts == {"plain": "pass", "temperature": "error", "two tokens": "pass"}
    assert "scenario 'temperature'" in findings["temperature"]["message"]
    assert (result.exit_code, words in findings["temperature"]["message"]) == (2, True)
    assert all_workers_end()


def test_an_exit_on_import_is_an_error(check):
    result = check(on_import="os._exit(0)")
    assert (result.exit_code, "being imported" in result.stderr) == (2, True)


def test_a_subject_that_loads_only_once_is_checked_by_one_worker(check):
    assert check("--workers=3", on_import="open(__file__ + '.lock', 'x')").exit_code == 0


def test_the_report_is_the_same_for_any_number_of_workers():
    def run(workers, scale=1.1):
        report = check_sampler(
            lambda logits, temperature: reference.sample(logits * scale, temperature),
            only=[*THREE, "all[seeds]", "all[many rows]", "all[greedy]"],
            workers=workers,
        )
        return report.to_dict() | {"seconds": 0}

    assert run(0) == run(1) == run(3)


@pytest.mark.parametrize("options", [{"timeout": 0}, {"workers": -1}, {"workers": 0, "timeout": 1}])
def test_bad_limits_are_refused(options):
    with pytest.raises(UsageError):
        check_sampler(reference.sample, **options)


def test_an_exit_beyond_512_positions_is_only_a_note():
    def sample(logits):
        return os._exit(1) if logits is None else reference.sample(logits)

    report = pool.in_workers(partial(with_a_long_scenario, sample, 513), 1, None, None)
    assert (report.verdict, "exit code 1" in report.notes[0]) == ("pass", True)


def test_a_long_call_is_reported_and_ctrl_c_keeps_what_was_found(monkeypatch, ctrl_c_interrupts):
    def sample(logits, temperature):
        time.sleep(0 if temperature == 1 else 1000)
        return reference.sample(logits)

    def progress(description, done, total):
        if "a call in 'temperature' has run" in description:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(pool, "_LONG_CALL", 0.1)
    with pytest.raises(Interrupted) as caught:
        check_sampler(sample, only=THREE, workers=1, progress=progress)
    report = caught.value.report
    assert report.verdict == "inconclusive"
    assert [each.scenario for each in report.coverage if each.judged] == ["plain"]
    assert all_workers_end()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_and_their_children_end_when_the_parent_is_killed():
    reader, writer = os.pipe()  # it reads as closed once every process that holds it has ended

    def sample(logits, temperature):
        if os.fork():
            os.write(writer, b".")
        time.sleep(120)

    run = partial(check_sampler, sample, only=THREE, workers=2)
    parent = multiprocessing.get_context("fork").Process(target=run)
    parent.start()
    os.close(writer)
    assert os.read(reader, 1) + os.read(reader, 1) == b".."
    parent.kill()
    parent.join()
    assert select.select([reader], [], [], 60)[0] and os.read(reader, 1) == b""
    os.close(reader)
