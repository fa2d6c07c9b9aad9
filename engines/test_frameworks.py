"""The examples in JAX and MLX pass, and fail with a planted fault. frameworks.sh runs this."""

import functools
from pathlib import Path

import pytest

import losscheck
from losscheck.subjects.function import load_function

EXAMPLES = Path(__file__).parents[1] / "examples" / "frameworks"
VERIFIER = ["all[plain]", "all[disjoint supports]", "all[p equals q]", "all[seeds]", "batching"]
DECODER = ["all[residual]", "all[same seed]", "all[repeats]", "all[budgets]", "all[returned]"]

pytestmark = pytest.mark.parametrize("framework", ["jax", "mlx"])


@functools.cache
def example(framework, name):
    return load_function(f"{EXAMPLES}/with_{framework}.py:{name}")


def test_the_verifier_passes(framework):
    losscheck.check_verifier(example(framework, "verify"), only=VERIFIER).assert_passed()


def test_the_decoder_passes(framework):
    report = losscheck.check_decoder(example(framework, "decode"), only=DECODER)
    report.assert_passed()
    assert "logprobs[returned]" in [finding.label for finding in report.findings]


def test_a_key_that_never_changes_fails(framework):
    def verify(draft_tokens, draft_probs, target_probs, seed):
        return example(framework, "verify")(draft_tokens, draft_probs, target_probs, 0)

    assert losscheck.check_verifier(verify, only="seeding[seeds]").verdict == "fail"


def test_a_wrong_q_fails(framework):
    def verify(draft_tokens, draft_probs, target_probs, seed):
        return example(framework, "verify")(draft_tokens, draft_probs**2, target_probs, seed)

    assert losscheck.check_verifier(verify, only="distribution[plain]").verdict == "fail"
