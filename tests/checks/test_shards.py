"""Counts from shards add up to one verdict."""

import json

import pytest

from losscheck import UsageError, faults, reference
from losscheck.checks.shards import check_shard, merge_shards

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
