"""`check` on a server, from Python, the command line and pytest, and with bad input."""

import json
import shlex
import sys

import pytest
from typer.testing import CliRunner

import losscheck
from losscheck.cli.main import app
from losscheck.errors import UsageError
from losscheck.faults.servers import SERVER_FAULTS
from losscheck.plugin import servers
from losscheck.plugin.parametrize import checks_by_id
from losscheck.probes import write_probe
from losscheck.reference.engine import Parts, serve
from losscheck.reference.engine.api import Api
from losscheck.reference.engine.model import Model

SMALL = 40_000
ENGINE = f"{shlex.quote(sys.executable)} -m losscheck.reference.engine {{target}} --port {{port}}"


def check(url, probe, *scenarios, max_tokens=SMALL, **options):
    only = [f"all[{name}]" for name in scenarios]
    return losscheck.check_server(
        url, probe=probe.directory, only=only, max_tokens=max_tokens, **options
    )


def test_drafts_and_cache_hits_are_reported_and_so_is_a_preemption_that_never_came(honest, probe):
    report = check(honest, probe, "greedy", "conversations", "pressure")
    notes, untested = "\n".join(report.notes), "\n".join(report.untested)
    assert report.verdict == "pass"
    assert "Speculation ran" in notes and "The prefix cache served" in notes
    assert "preemption in [pressure]: it did not happen; start the server with a small" in untested


def test_preemption_is_reported_and_so_is_a_draft_that_never_came(probe):
    with serve(probe.paths["target"], parts=Parts(blocks=64)) as url:
        report = check(url, probe, "pressure", max_context=512)
    assert report.verdict == "pass"
    assert any("The server preempted a request" in note for note in report.notes)
    assert any("no draft was seen" in line for line in report.untested)


@pytest.mark.parametrize(("concurrency", "least", "most"), [(3, 2, 3), (None, 9, 48)])
def test_a_concurrency_is_never_exceeded(probe, concurrency, least, most):
    open_now, peaks = set(), []

    class Counting(Api):
        def whole(self, sequences):
            open_now.add(sequences[0])
            peaks.append(len(open_now))
            reply = super().whole(sequences)
            open_now.remove(sequences[0])
            return reply

    with serve(probe.paths["target"], parts=Parts(api=Counting)) as url:
        report = check(url, probe, "unseeded batch", "pressure", concurrency=concurrency)
    assert report.verdict == "pass"
    assert least <= max(peaks) <= most


def test_a_refused_field_is_untested_and_does_not_block_a_pass(probe):
    class Refusing(Api):
        def parse(self, body):
            if body.get("min_p"):
                raise ValueError("min_p is not supported with speculative decoding")
            return super().parse(body)

    with serve(probe.paths["target"], parts=Parts(api=Refusing)) as url:
        report = check(url, probe, "min_p", "greedy")
    assert report.verdict == "pass"
    assert any(line.startswith("min_p, which the server does not take") for line in report.untested)
    assert [each.scenario for each in report.coverage if each.declined] == ["min_p"]


def test_the_draft_another_family_and_another_model_are_named(probe, tmp_path):
    class Other(Model):
        def linear(self, name, x):
            y = super().linear(name, x)
            return y[:, ::-1] if name == "lm_head" else y

    for held, folder, parts in [
        ("the probe's draft", probe.paths["draft"], Parts()),
        ("a probe of the family moe", write_probe(tmp_path, "moe").paths["target"], Parts()),
        ("another model", probe.paths["target"], Parts(model=Other)),
    ]:
        with serve(folder, parts=parts) as url, pytest.raises(UsageError, match=f"holds {held}"):
            check(url, probe, "greedy")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"probe": None}, "losscheck probe DIR"),
        ({"serve": ENGINE}, "either a server's URL"),
        ({"only": "all[typo]"}, "a server has no"),
        ({"family": "moe"}, "is of the family attention"),
        ({"max_context": 8}, "max_context must be"),
    ],
)
def test_bad_options_are_refused(honest, probe, options, cause):
    with pytest.raises(UsageError, match=cause):
        losscheck.check_server(honest, **{"probe": probe.directory} | options)


def test_fail_fast_sends_nothing_after_the_scenario_that_fails(probe):
    with SERVER_FAULTS["penalties_never_applied"].serve(probe) as url:
        report = check(url, probe, "presence_penalty", "budgets", fail_fast=True)
    assert report.verdict == "fail"
    assert [each.scenario for each in report.coverage] == ["presence_penalty"]
    assert "[budgets]: a fault was already found" in report.untested


def test_the_command_line_prints_a_replay_that_fails_again(probe, tmp_path):
    saved = tmp_path / "report.json"
    with SERVER_FAULTS["penalties_never_applied"].serve(probe) as url:
        flags = [
            "--only",
            "greedy[presence_penalty]",
            "--max-tokens",
            "40000",
            "--json",
            str(saved),
        ]
        first = CliRunner().invoke(app, ["check", url, "--probe", str(probe.directory), *flags])
        (failed,) = [f for f in json.loads(saved.read_text())["findings"] if f["verdict"] == "fail"]
        assert "--resend" in failed["replay"]
        again = CliRunner().invoke(app, shlex.split(failed["replay"])[1:])
    assert (first.exit_code, again.exit_code) == (1, 1)
    assert "only with presence_penalty" in failed["cause"]


def test_pytest_gets_a_test_for_each_scenario_of_a_url(honest, probe):
    only = ["all[budgets]", "all[eos]"]
    checks = checks_by_id({"s": honest}, probe=probe.directory, only=only, max_tokens=SMALL)
    assert list(checks) == ["s-all[budgets]", "s-all[eos]"]
    assert [each().verdict for each in checks.values()] == ["pass", "pass"]


def test_pytest_starts_a_command_once_for_all_its_scenarios(monkeypatch):
    monkeypatch.setattr(servers, "_running", running := servers._Running())
    checks = checks_by_id({"s": ENGINE}, only=["all[budgets]", "all[eos]"], max_tokens=SMALL)
    with running._stack:
        processes = set()
        for each in checks.values():
            assert each().verdict == "pass"
            processes |= {host.launched.process for host in running._hosts.values()}
    assert [process.poll() is None for process in processes] == [False]
