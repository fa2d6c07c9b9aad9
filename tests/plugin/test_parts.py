"""The plugin's decisions, without a second pytest."""

import functools
from types import SimpleNamespace

import pytest
import torch
from execnet import XSpec

from losscheck import reference
from losscheck.checks import kinds
from losscheck.errors import UsageError
from losscheck.plugin import workers
from losscheck.plugin.groups import judge_groups
from losscheck.plugin.merged import merge_records
from losscheck.plugin.outcomes import outcome_of
from losscheck.plugin.parametrize import checks_by_id
from losscheck.plugin.records import Place, SavedResult
from losscheck.report import Finding
from tests.render.samples import failure, report, success

WARNING = Finding(check="support", scenario="plain", verdict="warning", message="A coin of 0.")


def sample(logits, temperature):
    return reference.sample(logits, temperature=temperature)


def placed(label, body, total=2, shard=None):
    return SavedResult(body, Place("t.py::t[f-", label, "]", total, {}), shard)


def test_separate_scenarios_find_what_one_call_finds():
    options = {"method": "sample", "alpha": 1e-3, "only": ["all[plain]", "all[temperature]"]}
    separate = [f for check in checks_by_id(sample, **options).values() for f in check().findings]
    together = kinds.check(sample, **options).findings
    assert [f for f in separate if f.scenario] == [f for f in together if f.scenario] != []


def test_subjects_of_one_name_get_ids_that_differ():
    ids = checks_by_id([sample, functools.partial(sample, temperature=0.5)], only="all[plain]")
    assert list(ids) == ["sample0-all[plain]", "sample1-all[plain]"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"expected_failures": {"distribution[typo]": "why"}}, "has no 'distribution.typo.'"),
        ({"expected_failures": {"distribution": ""}}, "needs a reason"),
        ({"shards": 0}, "shards must be"),
        ({"shards": 2}, "shards needs max_samples"),
        ({"only": "ranks"}, "no scenario"),
    ],
)
def test_bad_usage_is_refused_at_collection(options, cause):
    with pytest.raises(UsageError, match=cause):
        checks_by_id(sample, **options)


@pytest.mark.parametrize(
    ("findings", "expected", "outcome"),
    [
        ([], {}, "skipped"),
        ([WARNING], {}, "passed"),
        ([failure()], {"distribution": "why"}, "xfailed"),
        ([failure()], {"all[plain]": "why"}, "xfailed"),
        ([failure()], {"distribution[top_k]": "why"}, "failed"),
        ([failure()], {"support": "why"}, "failed"),
        ([success("plain")], {"distribution": "why"}, "passed"),
        ([success("plain")], {"distribution[plain]": "why"}, "failed"),
        ([success("plain")], {"distribution[top_k]": "why"}, "passed"),
    ],
)
def test_the_outcome_of_a_scenario(findings, expected, outcome):
    assert outcome_of(report(*findings), "all[plain]", expected)[0] == outcome


def test_strict_holds_in_a_test_and_in_the_merged_report():
    strict = report(success(), WARNING, strict=True)
    assert outcome_of(strict, "all[plain]", {})[0] == "failed"
    assert (
        merge_records([("t", SavedResult(strict.to_dict()))], {"t"}, False, "p").verdict == "fail"
    )


@pytest.mark.parametrize(
    ("failed", "cut_short", "verdict"),
    [(set(), False, "pass"), ({"crashed"}, False, "error"), (set(), True, "inconclusive")],
)
def test_a_broken_run_is_never_reported_as_a_pass(failed, cut_short, verdict):
    records = [("t", SavedResult(report(success()).to_dict()))]
    assert merge_records(records, failed, cut_short, "p").verdict == verdict


@pytest.mark.parametrize(("second", "outcome"), [("vllm", None), ("llama.cpp", "failed")])
def test_one_order_must_fit_every_scenario(second, outcome):
    fits = {"a": ["vllm", "sglang"], "b": [second]}
    findings = [success(n).model_copy(update={"details": {"orders": fits[n]}}) for n in fits]
    records = [placed(f"all[{f.scenario}]", report(f).to_dict()) for f in findings]
    assert [judgement.outcome for judgement in judge_groups(records)] == [outcome]


def test_declining_every_scenario_that_judges_tokens_is_not_a_pass():
    declined, seeds = report().to_dict(), report(success(check="seeding")).to_dict()
    (judgement,) = judge_groups([placed("all[a]", declined), placed("all[b]", seeds)])
    assert (judgement.test, judgement.outcome) == ("t.py::t[f-together]", "failed")


def test_declining_all_of_those_that_were_selected_is_not_a_pass_either():
    def sample(logits, temperature):
        if logits.any():
            raise NotImplementedError
        return reference.sample(logits)

    labels = ["all[plain]", "all[temperature]", "all[seeds]"]
    records = [placed(x, kinds.check(sample, only=x).to_dict(), total=9) for x in labels]
    assert [judgement.outcome for judgement in judge_groups(records)] == ["failed"]


def test_scenarios_that_did_not_run_are_listed():
    (judgement,) = judge_groups([placed("all[a]", report(success()).to_dict(), total=5)])
    assert judgement.record.body["untested"] == ["4 of its 5 scenarios did not run"]


def test_a_missing_shard_is_not_made_up_for_by_another_that_ran_twice():
    merged, _ = judge_groups([placed("all[a]", {}, shard=(0, 2))] * 2)
    assert merged.outcome == "failed"
    assert "only 1 of the 2 shards finished" in merged.text


def seat_workers(*addresses):
    specs, seating = [XSpec(address) for address in addresses], workers.Seating()
    seating.pytest_xdist_setupnodes(specs)
    nodes = [SimpleNamespace(gateway=SimpleNamespace(spec=s), workerinput={}) for s in specs]
    for node in nodes:
        seating.pytest_configure_node(node)
    return [node.workerinput for node in nodes]


def test_workers_are_counted_by_host():
    seats = seat_workers(
        "popen", "ssh=me@a", "socket=127.0.0.1:1", "ssh=-p 22 a", "popen//via=b", "popen"
    )
    expected = [(0, 3), (0, 2), (1, 3), (1, 2), (0, 1), (2, 3)]
    assert [seat["losscheck_seat"] for seat in seats] == expected


@pytest.mark.parametrize(("device", "gpus"), [("auto", [0, 1, 2, 0]), ("cuda:1", []), ("cpu", [])])
def test_workers_share_the_cores_and_take_the_gpus_in_turn(monkeypatch, device, gpus):
    chosen, threads = [], []
    monkeypatch.setattr(workers, "_cores", lambda: 9)
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    for seat in seat_workers(*["popen"] * 4):
        monkeypatch.setattr(workers, "os", SimpleNamespace(environ={}))
        workers.take_seat(SimpleNamespace(workerinput=seat, getoption=lambda name: device))
        assert workers.os.environ["OMP_NUM_THREADS"] == "2"
    assert (chosen, threads) == (gpus, [2] * 4)
