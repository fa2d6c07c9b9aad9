"""Biases far below the resolution, which a verifier's rare events still show."""

from functools import partial

import pytest

from losscheck import check_tree_verifier, check_verifier, reference
from losscheck.faults.verifiers import leaking, understated_q, understating

FAINT = {"only": "distribution[faint residual]", "method": "sample"}


def test_sampling_finds_a_slight_leniency_that_common_tokens_hide():
    assert check_verifier(understated_q, **FAINT).verdict == "fail"
    plain = check_verifier(understated_q, only="distribution[plain]", method="sample")
    assert plain.verdict == "pass"


def test_the_residual_grows_fainter_with_the_budget():
    budget = {"max_samples": 400_000, "resolution": 1e-3}
    assert check_verifier(understating(1e-4), **FAINT).verdict == "pass"
    assert check_verifier(understating(1e-4), **FAINT, **budget).verdict == "fail"
    assert check_verifier(understating(0), **FAINT, **budget).verdict != "fail"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "verify",
    [reference.verify, reference.verify_block, partial(reference.verify, draft_probs=None)],
)
def test_correct_verifiers_pass_a_faint_residual(verify, dtype):
    check_verifier(verify, dtype=dtype, **FAINT).assert_passed()


def test_a_tree_verifier_meets_a_faint_residual_too():
    def lenient(draft_tokens, target_probs, draft_probs, parents):
        return reference.verify_tree_with_replacement(
            draft_tokens=draft_tokens,
            target_probs=target_probs,
            draft_probs=draft_probs / 1.003,
            parents=parents,
        )

    check_tree_verifier(reference.verify_tree_with_replacement, **FAINT).assert_passed()
    assert check_tree_verifier(lenient, **FAINT).verdict == "fail"


def test_a_leak_within_the_tolerance_is_stated_and_can_be_failed():
    only = "support[disjoint supports]"
    (finding,) = check_verifier(leaking(1e-9), only=only).findings
    assert finding.verdict == "pass"
    assert finding.details["probability"] == pytest.approx(1e-9, rel=1e-3)
    assert "1e-09" in finding.message
    assert check_verifier(leaking(1e-9), only=only, tolerance=0).verdict == "fail"
    check_verifier(leaking(0), only=only, tolerance=0).assert_passed()


def test_a_leniency_after_the_first_draft_shows_too():
    def lenient(draft_tokens, target_probs, draft_probs):
        draft_probs = draft_probs.clone()
        draft_probs[:, 1:] /= 1.003
        return reference.verify(draft_tokens, target_probs, draft_probs)

    assert check_verifier(lenient, **FAINT).verdict == "fail"


def test_support_alone_draws_the_samples_of_a_full_run():
    def support(only):
        findings = check_verifier(leaking(2e-4), only=only, method="sample").findings
        return next(finding for finding in findings if finding.check == "support")

    whole = support("all[disjoint supports]")
    assert whole.verdict == "fail"
    assert support("support[disjoint supports]") == whole
    (passed,) = check_verifier(leaking(0), only=whole.label, method="sample").findings
    full = check_verifier(leaking(0), only="all[disjoint supports]", method="sample")
    assert passed in full.findings
