"""Whole engines: the reference engine passes, and each planted fault is caught.

For your own engine, put its command in place of `ENGINE`, and leave out `only` and `max_tokens`.
"""

import shlex
import sys

import pytest

import losscheck
from losscheck.faults.servers import SERVER_FAULTS
from losscheck.probes import write_probe
from losscheck.serving import running

ENGINE = (
    f"{shlex.quote(sys.executable)} -m losscheck.reference.engine "
    "{target} --draft {draft} --port {port}"
)
SCENARIOS = ("greedy", "plain", "mixed batch", "shared prefixes", "prompt lengths", "pressure")
# Finding a trigger takes many times as long as the catch. `server_faults --triggers` seeks all.
SEARCHED = ("eight_rows_of_tables", "cached_prompt_logprobs_unwritten", "choices_share_a_tail")


@losscheck.parametrize_with_checks(
    {"engine": ENGINE}, only=[f"all[{name}]" for name in SCENARIOS], max_tokens=40_000
)
def test_engine(subject, check):
    check(subject)


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    families = {fault.family for fault in SERVER_FAULTS.values()}
    return {family: write_probe(tmp_path_factory.mktemp(family), family) for family in families}


def finding_of(fault, probe, **options):
    with fault.serve(probe) as url:
        report = losscheck.check_server(url, probe=probe.directory, **options)
    return next((each for each in report.findings if each.verdict == fault.verdict), None)


@pytest.mark.parametrize("name", [name for name in SERVER_FAULTS if name not in SEARCHED])
def test_a_planted_fault_is_caught(name, probes, monkeypatch):
    monkeypatch.setattr(running, "explain_fails", lambda *_: None)
    fault = SERVER_FAULTS[name]
    assert finding_of(fault, probes[fault.family], only=fault.caught_by)


@pytest.mark.parametrize("name", SEARCHED)
def test_its_trigger_is_named_and_fails_a_new_server(name, probes, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    fault = SERVER_FAULTS[name]
    found = finding_of(fault, probes[fault.family], only=fault.caught_by)
    assert tuple(found.details["triggers"]) == fault.triggers
    assert finding_of(fault, probes[fault.family], resend=found.details["resend"])
