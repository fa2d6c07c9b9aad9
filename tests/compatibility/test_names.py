"""Every name of every module that a released manual made public can still be imported."""

import json
from importlib import import_module
from pathlib import Path

import pytest

import losscheck

RELEASED = json.loads((Path(__file__).parents[2] / "fixtures/released-names.json").read_text())


@pytest.mark.parametrize("path", RELEASED)
def test_released_names_are_importable(path):
    module = import_module(path)
    assert [name for name in RELEASED[path].split() if not hasattr(module, name)] == []


def test_importing_a_released_module_leaves_the_functions_in_place():
    import_module("losscheck.checks.audit.run")
    import_module("losscheck.checks.diagnosis.run")
    assert callable(losscheck.audit)
    assert callable(losscheck.diagnose)


def test_the_released_judge_takes_its_released_keyword():
    assert import_module("losscheck.checks.judge").Judge(twin=None).findings() == []
