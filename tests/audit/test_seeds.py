"""Repeated outputs count against a server only where its model had a choice."""

import itertools

import pytest

from losscheck.serving.seeds import check_seeds
from losscheck.transcript import Generation


def verdicts(unseeded, sure_of, honours_seeds=True):
    """For a server that is all but certain to end the prompts `sure_of` at once."""

    def ask(prompt, seed):
        if prompt in sure_of:
            return Generation(token_ids=[0], logprobs=[-0.1])
        return Generation(
            token_ids=[seed if seed and honours_seeds else next(unseeded)], logprobs=[-9.0]
        )

    findings, _ = check_seeds(ask, itertools.count(1), 1e-6)
    return {finding.label: finding.verdict for finding in findings}


def test_a_prompt_with_a_sure_output_gives_no_warning():
    assert verdicts(itertools.count(1), sure_of={0}) == {"seeding": "pass"}


@pytest.mark.parametrize("sure_of", [set(), {0}, {0, 1, 2}])
def test_one_unseeded_stream_fails_at_the_first_prompt_with_a_choice(sure_of):
    assert verdicts(itertools.repeat(7), sure_of) == {"seeding[no seed]": "fail"}


def test_repeats_at_every_prompt_are_still_a_warning():
    assert set(verdicts(itertools.count(1), sure_of=range(99)).values()) == {"warning"}


def test_an_ignored_seed_is_not_hidden_by_a_prompt_with_a_sure_output():
    assert verdicts(itertools.count(1), {0}, honours_seeds=False) == {"seeding": "warning"}
