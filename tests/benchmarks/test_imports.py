"""Benchmarks reach into the package, and too few of them run here to notice a renamed name."""

from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REPORTS = sorted(path.stem for path in (ROOT / "reports").glob("*.md") if path.stem != "gpu")


@pytest.mark.parametrize("report", REPORTS)
def test_each_report_has_a_benchmark_that_loads(report):
    name = report.replace("-", "_")
    entry = ".__main__" * (ROOT / "benchmarks" / name).is_dir()
    assert callable(import_module(f"benchmarks.{name}{entry}").main)
