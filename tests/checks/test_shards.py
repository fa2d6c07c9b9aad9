"""Counts from shards add up to one verdict."""

import json

import pytest

from losscheck import UsageError, faults, reference
from losscheck.checks.shards import check_shard, merge_shards
from losscheck.subjects.function import load_function

OPTIONS = {"only": ["distribution[plain]", "distribution[five drafts]"], "max_samples": 16_000}


def parts_of(subject, count, **options):
    parts = [check_shard(subject, shard=(i, count), **OPTIONS | options) for i in range(count)]
    return json.loads(json.dumps(parts))


def test_shards_that_settle_nothing_alone_pass_together():
    parts = parts_of(reference.verify, 8)
    assert {part["verdict"] for part in parts} == {"inconclusive"}
    report = merge_shards(parts)
    assert report.verdict == "pass"
    assert report.findings[0].details["samples"] == 16_000


def test_a_fault_fails_the_merge():
    assert merge_shards(parts_of(faults.verifiers.leaking(0.1), 4)).verdict == "fail"


def test_a_missing_repeated_or_foreign_shard_is_refused():
    first, second = parts_of(reference.verify, 2)
    for parts in ([first], [first, first], [first, parts_of(reference.verify, 2, seed=1)[1]]):
        with pytest.raises(UsageError):
            merge_shards(parts)
    assert merge_shards([second, first]).verdict == "pass"


def test_a_merged_fail_names_what_is_off():
    only = {"only": ["distribution[faint residual]"], "max_samples": 40_000}
    (finding,) = merge_shards(parts_of(faults.verifiers.understated_q, 4, **only)).findings
    assert finding.verdict == "fail"
    assert "times in 40,000; the target gives" in finding.message
    assert finding.witness.observed != finding.witness.expected


def test_a_shard_from_a_stale_copy_of_the_subject_is_refused(tmp_path):
    file = tmp_path / "kernel.py"
    source = (
        "from losscheck import reference\n"
        "def verify(draft_tokens, target_probs, draft_probs):\n"
        "    return reference.verify(draft_tokens, target_probs, draft_probs / {})\n"
    )

    def shard(index, text):
        file.write_bytes(text.encode())
        return check_shard(load_function(f"{file}:verify"), shard=(index, 2), **OPTIONS)

    first = shard(0, source.format(1))
    assert merge_shards([first, shard(1, source.format(1).replace("\n", "\r\n"))]).verdict == "pass"
    with pytest.raises(UsageError, match="differ in their subject's source file"):
        merge_shards([first, shard(1, source.format(1.001))])
