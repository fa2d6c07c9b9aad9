"""Without a private name exact mode refuses, and sampling still works."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from losscheck import NotEnumerable, exact_distribution
from losscheck.exact import compat

WITHOUT_NAMES = """
import json, random, numpy, torch, scipy.stats, hypothesis
del torch._C._storage_id, torch._C._storage_Use_Count, torch._C.DisableTorchFunction
del torch._C._functorch.get_unwrapped, torch._C.ScriptMethod, random._inst, random._urandom
import losscheck
only = ["all[plain]", "all[extremes]", "all[broken rows]"]
for method in ("sample", "auto", "exact"):
    report = losscheck.check_verifier(losscheck.reference.verify, only=only, method=method)
    print(json.dumps(report.to_dict()))
"""


def test_checks_sample_and_say_why_when_names_are_deleted_before_the_import():
    done = subprocess.run([sys.executable, "-c", WITHOUT_NAMES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sampled, auto, exact = map(json.loads, done.stdout.splitlines())
    assert [r["verdict"] for r in (sampled, auto, exact)] == ["pass", "pass", "inconclusive"]
    assert "torch._C._storage_id" in auto["findings"][0]["details"]["not_enumerable"]
    for scenario in ("extremes", "broken rows"):
        assert any(scenario in line and "random._inst" in line for line in sampled["untested"])


@pytest.mark.parametrize(
    ("name", "changed", "reason"),
    [
        ("storage_id", id, "_storage_id changed"),
        ("_storage_use_count", lambda key: 1, "_storage_Use_Count changed"),
        ("without_torch_modes", torch.no_grad, "DisableTorchFunction changed"),
        ("_innermost_transform", lambda needs_an_argument: None, "_functorch changed .TypeError"),
        ("torch_state", lambda state: (0,) * 5, "layout"),
        ("python_generator", object(), "generators of `random`"),
    ],
)
def test_a_name_that_now_does_something_else_is_refused(monkeypatch, name, changed, reason):
    monkeypatch.setattr(compat, name, changed)
    monkeypatch.setattr(compat, "_first_problem", compat._first_problem.__wrapped__)
    with pytest.raises(NotEnumerable, match=reason):
        exact_distribution(lambda: bool(torch.rand(1) < 0.5))


def test_no_other_module_names_anything_private():
    private = re.compile(r"\b(torch|random|mtrand|importlib|sys|generator)\._[a-zA-Z]|co_code")
    folder = Path(compat.__file__).parent
    assert [p.name for p in folder.glob("*.py") if private.search(p.read_text())] == ["compat.py"]
