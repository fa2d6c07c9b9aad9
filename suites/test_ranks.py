"""Rank functions follow one convention, and planted faults in them are caught."""

from itertools import combinations

import pytest

from losscheck import check_ranks
from losscheck.faults.logprobs import CORRECT_RANKS, RANK_FAULTS


@pytest.mark.subjects(list(CORRECT_RANKS.values()))
def test_one_convention_fits(subject, check):
    check(subject)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("convention", CORRECT_RANKS, ids=str)
def test_the_convention_is_named(convention, dtype):
    report = check_ranks(CORRECT_RANKS[convention], dtype=dtype)
    report.assert_passed()
    assert report.findings[-1].details["conventions"] == [str(convention)]


@pytest.mark.parametrize(("first", "second"), list(combinations(CORRECT_RANKS, 2)), ids=str)
def test_two_paths_with_different_conventions_fail(first, second):
    report = check_ranks(CORRECT_RANKS[first], CORRECT_RANKS[second])
    assert report.verdict == "fail"
    assert any(
        f"({first})" in f.cause and f"({second})" in f.cause for f in report.findings if f.cause
    )


@pytest.mark.parametrize("name", RANK_FAULTS)
def test_a_planted_fault_is_caught(name):
    assert check_ranks(RANK_FAULTS[name]).verdict == "fail"
