import json
import shlex
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from losscheck.checks import kinds
from losscheck.cli.main import app
from tests.render.samples import report, success

SOURCE = """
from losscheck import reference
print("loading")

def sample(logits, temperature):
    return reference.sample(logits, temperature=temperature)

def ignores_temperature(logits, temperature):
    return reference.sample(logits)

def crashes(logits):
    raise SystemExit(0)

def unknown(x):
    pass
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my $code.py").write_text(SOURCE)


def check(function, flags=""):
    return CliRunner().invoke(app, ["check", f"my $code.py:{function}", *shlex.split(flags)])


@pytest.mark.parametrize(
    ("function", "flags", "code", "verdict"),
    [
        ("sample", "", 0, "pass"),
        ("crashes", "", 2, "error"),
        ("sample", "--method sample --max-samples 20", 3, "inconclusive"),
    ],
)
def test_the_verdict_and_nothing_else_is_on_stdout(function, flags, code, verdict):
    result = check(function, f"--only distribution[plain] --json - {flags}")
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (code, verdict)


@pytest.mark.parametrize(
    ("function", "flags", "cause"),
    [
        ("missing", "", "no function named 'missing'"),
        ("unknown", "", "cannot tell what kind of subject"),
        ("sample", "--only nonsense", "unknown check 'nonsense'"),
        ("sample", "--alpha 0", "alpha must be"),
        ("sample", "--dtype int4", "unknown dtype"),
        ("sample", "--device nowhere", "not available"),
        ("sample", "--unbatched", "no option 'batched'"),
    ],
)
def test_bad_usage_names_its_cause(function, flags, cause):
    result = check(function, flags)
    assert (result.exit_code, cause in result.stderr, result.stdout) == (2, True, "")


def test_only_the_flags_given_are_passed_on(monkeypatch):
    passed = {}
    monkeypatch.setattr(
        kinds, "check_file", lambda f, **given: passed.update(given) or report(success())
    )
    check("sample", "--tolerance 0 --greedy --skip support --against 'my $code.py:crashes'")
    assert passed.pop("against") == "my $code.py:crashes"
    assert callable(passed.pop("progress"))
    shared = {"device": "auto", "seed": 0, "alpha": 1e-6, "strict": False}
    assert passed == shared | {"tolerance": 0, "greedy": True, "skip": ["support"]}


def test_the_listed_scenarios_are_values_for_only():
    listed = check("ignores_temperature", "--list")
    assert listed.exit_code == 0
    assert "all[each row]" in listed.stdout.splitlines()
    assert check("crashes", "--list").exit_code == 0  # it is never called
    assert check("ignores_temperature", "--only all[temperature]").exit_code == 1
