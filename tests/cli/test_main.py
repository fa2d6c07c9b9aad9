"""What every command shares, tried on `report`, which is quick."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from losscheck import render
from losscheck.cli.main import app
from losscheck.errors import SubjectError, UsageError
from losscheck.report import Finding
from tests.render.samples import report, success


def run(*arguments):
    return CliRunner().invoke(app, list(arguments))


def save(*findings):
    Path("saved.json").write_text(render.to_json(report(*findings)))


@pytest.fixture(autouse=True)
def saved_pass(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LOSSCHECK_TRACEBACK", raising=False)
    save(success())


@pytest.fixture
def raise_in_the_command(monkeypatch):
    def install(error):
        def read_report(path):
            raise error

        monkeypatch.setattr(render, "read_report", read_report)

    return install


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "losscheck", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "numpy", "pydantic", "httpx", "matplotlib", "jinja2"})
    assert all(name in done.stdout for name in ("diagnose", "audit", "check", "report"))


@pytest.mark.parametrize(
    ("verdict", "flags", "code"),
    [
        ("pass", [], 0),
        ("fail", [], 1),
        ("error", [], 2),
        ("inconclusive", [], 3),
        ("warning", [], 0),
        ("warning", ["--strict"], 1),
    ],
)
def test_the_exit_code_is_the_verdict(verdict, flags, code):
    save(success(), Finding(check="support", verdict=verdict, message="m"))
    assert run("report", "saved.json", *flags).exit_code == code


def test_every_format_is_saved_and_folders_are_made():
    flags = ["--json", "a/r.json", "--html", "a/b/r.html", "--markdown", "r.md"]
    assert run("report", "saved.json", *flags).stdout.startswith("PASS  my.py:decode")
    assert Path("a/r.json").read_text() == Path("saved.json").read_text()
    assert Path("a/b/r.html").read_text().startswith("<!DOCTYPE html>")
    assert Path("r.md").read_text().startswith("## losscheck: PASS")


def test_a_dash_prints_that_format_alone():
    assert json.loads(run("report", "saved.json", "--json", "-").stdout)["verdict"] == "pass"


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (UsageError("no \x1b[2J such thing"), "no \\x1b[2J such thing"),
        (SubjectError("it crashed"), "it crashed"),
        (KeyError("x"), "unexpected KeyError: 'x'"),
        (EOFError("x"), "unexpected EOFError"),
        (SystemExit(0), "unexpected SystemExit"),
    ],
)
def test_any_error_gives_one_line_and_exit_code_2(raise_in_the_command, error, message):
    raise_in_the_command(error)
    result = run("report", "saved.json")
    assert result.exit_code == 2
    assert result.stderr.startswith(f"error: {message}")
    assert result.stderr.count("\n") == 1


def test_the_traceback_can_be_asked_for(raise_in_the_command, monkeypatch):
    raise_in_the_command(KeyError("x"))
    monkeypatch.setenv("LOSSCHECK_TRACEBACK", "1")
    result = run("report", "saved.json")
    assert (result.exit_code, "Traceback" in result.stderr) == (2, True)


def test_an_interruption_is_not_a_verdict(raise_in_the_command):
    raise_in_the_command(KeyboardInterrupt())
    assert run("report", "saved.json").exit_code == 130


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("report saved.json --json .", "it is a folder"),
        ("report saved.json --html saved.json/r.html", "Not a directory"),
        ("report saved.json --json ./saved.json", "would overwrite"),
        ("report saved.json --html link", "would overwrite"),
        ("report saved.json --json r --html ./r", "both name r"),
        ("check my.py:f --json my.py", "would overwrite"),
        ("check other.py:f --baseline my.py:f --html my.py", "would overwrite"),
        ("diagnose --prompt a --model model --json model/config.json", "would overwrite"),
    ],
)
def test_a_bad_output_is_refused_before_the_work(raise_in_the_command, arguments, cause):
    raise_in_the_command(AssertionError("the work began"))
    Path("link").symlink_to("saved.json")
    Path("model").mkdir()
    for name in ("my.py", "model/config.json"):
        Path(name).write_text("1 / 0")
    result = run(*arguments.split())
    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_a_closed_pipe_and_a_narrow_encoding_change_nothing():
    save(Finding(check="support", verdict="inconclusive", message="日本語"))
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "losscheck", "report", "saved.json", "--json", "copy.json"],
        stdout=writer,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (3, b"")
    assert Path("copy.json").read_text() == Path("saved.json").read_text()
