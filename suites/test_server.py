"""Whole engines: the reference engine passes every scenario, and each planted fault is caught.

For your own engine, put its command in place of `ENGINE`, and leave `max_tokens` at its default.
"""

import shlex
import sys

import pytest

import losscheck
from losscheck.faults.servers import SERVER_FAULTS
from losscheck.probes import write_probe

ENGINE = (
    f"{shlex.quote(sys.executable)} -m losscheck.reference.engine "
    "{target} --draft {draft} --port {port}"
)


@losscheck.parametrize_with_checks({"engine": ENGINE}, max_tokens=40_000)
def test_engine(subject, check):
    check(subject)


@pytest.mark.parametrize("name", SERVER_FAULTS)
def test_a_planted_fault_is_caught_with_its_trigger(name, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    fault = SERVER_FAULTS[name]
    probe = write_probe(tmp_path / "probe", fault.family)
    with fault.serve(probe) as url:
        report = losscheck.check_server(url, probe=probe.directory, only=fault.caught_by)
    finding = next(each for each in report.findings if each.verdict == fault.verdict)
    assert tuple(finding.details.get("triggers", ())) == fault.triggers
    if saved := finding.details.get("resend"):
        with fault.serve(probe) as url:
            assert (
                losscheck.check_server(url, probe=probe.directory, resend=saved).verdict == "fail"
            )
