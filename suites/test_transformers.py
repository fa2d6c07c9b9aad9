"""The speculative decoding of the installed transformers, unmodified.

A call of `generate` takes milliseconds, so these are chosen scenarios. For all of them, run
`losscheck check losscheck/subjects/transformers_generate.py:assisted`.
"""

from functools import partial

import pytest

import losscheck
from examples.transformers_faults import guidance, other_tokenizer, stopping_criteria
from losscheck.models.compat import transformers_version
from losscheck.subjects.transformers_generate import assisted, prompt_lookup, verify

SETTINGS = ["plain", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "eos"]
SUBJECTS = pytest.mark.parametrize("subject", [assisted, prompt_lookup])


def known_fault(first, last, reason):
    """Expected in the releases from `first` to `last`, the ends of the range that was tried."""
    present = first <= transformers_version() <= last
    return pytest.mark.xfail(present, reason=reason, raises=AssertionError, strict=True)


def assert_no_fault(report):
    """Only a "fail" may count as the expected failure: a crash is a different finding."""
    if report.verdict not in ("pass", "fail"):
        pytest.fail(str(report))
    report.assert_passed()


@pytest.mark.parametrize("scenario", ["plain", "zeros", "p equals q", "extremes", "eight drafts"])
def test_verifier(losscheck_check, scenario):
    losscheck_check.verifier(verify, only=f"all[{scenario}]")


@SUBJECTS
@pytest.mark.parametrize("scenario", SETTINGS)
def test_sampling_is_exact(losscheck_check, subject, scenario):
    losscheck_check.decoder(subject, only=f"all[{scenario}]", method="exact")


@SUBJECTS
@pytest.mark.parametrize("scenario", ["greedy", "budgets", "stops"])
def test_greedy_output_and_endings(losscheck_check, subject, scenario):
    losscheck_check.decoder(subject, only=f"all[{scenario}]")


@pytest.mark.skipif(transformers_version() < (5, 27), reason="needs assistant_ensemble_weight")
def test_a_slightly_lossy_option_fails():
    lossy = partial(assisted, assistant_ensemble_weight=0.999)
    (finding,) = losscheck.check_decoder(lossy, only="distribution[plain]").findings
    assert (finding.verdict, finding.method) == ("fail", "exact")
    # Each of the two drafted tokens takes at most 0.001 of its distribution from the draft.
    assert finding.details["tv"] < 2e-3


@known_fault((4, 57), (5, 27), "the assistant's pruned head is in the order of get_vocab()")
def test_an_assistant_with_another_tokenizer():
    assert_no_fault(other_tokenizer.check(other_tokenizer.faulty))


@known_fault((4, 44), (5, 27), "the guidance processor's own context is never rolled back")
@pytest.mark.parametrize(
    "subject", [guidance.faulty, guidance.faulty_lookup], ids=["assisted", "lookup"]
)
def test_guidance(subject):
    assert_no_fault(guidance.check(subject))


@known_fault((4, 44), (5, 27), "stopping criteria are tested only at the end of a block")
def test_a_custom_stopping_criterion():
    assert_no_fault(stopping_criteria.check(stopping_criteria.faulty))


@pytest.mark.parametrize("example", [other_tokenizer, guidance, stopping_criteria])
def test_removing_the_stated_cause_removes_the_fault(example):
    example.check(example.cured).assert_passed()
