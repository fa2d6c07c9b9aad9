"""`check_ranks` as a user meets it."""

import numpy as np
import pytest

from losscheck import UsageError, check_ranks
from losscheck.checks.kinds import scenario_labels
from losscheck.faults.logprobs import rank_at_least, rank_greater


def test_plain_lists_from_numpy_pass():
    def rank(logprobs, token_ids):
        return [
            int(np.sum(row > row[token]))
            for row, token in zip(logprobs.numpy(), token_ids, strict=True)
        ]

    report = check_ranks(rank)
    assert report.verdict == "pass" and report.findings[-1].details["conventions"] == [">, from 0"]


def test_a_convention_that_changes_between_scenarios_fails():
    def rank(logprobs, token_ids):
        return (rank_greater if logprobs.shape[-1] < 500 else rank_at_least)(logprobs, token_ids)

    report = check_ranks(rank)
    assert [each.label for each in report.findings if each.verdict == "fail"] == ["ranks"]


def test_the_replay_names_both_functions():
    failed = next(f for f in check_ranks(rank_greater, rank_at_least).findings if f.replay)
    assert "rank_greater" in failed.replay and failed.replay.endswith("rank_at_least")


@pytest.mark.parametrize(
    "answer", [lambda: 1 / 0, lambda: None, lambda: [1], lambda: "first"], ids=range(4)
)
def test_a_crash_or_a_malformed_answer_is_an_error(answer):
    assert check_ranks(lambda logprobs, token_ids: answer()).verdict == "error"


def test_a_function_that_names_the_wrong_arguments_is_refused():
    with pytest.raises(UsageError, match="unknown argument 'scores'"):
        check_ranks(lambda scores, token_ids: token_ids)


def test_each_label_runs_one_scenario():
    for label in scenario_labels(rank_greater):
        assert len(check_ranks(rank_greater, only=label).findings) == 1
