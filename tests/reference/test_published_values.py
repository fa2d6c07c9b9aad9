import pytest

from benchmarks import published_values as published
from losscheck import reference

SUN = published.SUN_P, published.SUN_Q, 2


@pytest.mark.parametrize(("a", "drafts"), [(0.3, 1), (0.6, 3), (0.9, 4)])
def test_tokens_per_pass(a, drafts):
    distributions = published.distributions_with_acceptance(a)
    accepted = published.exact_accepted(reference.verify, *distributions, drafts)
    assert accepted + 1 == pytest.approx((1 - a ** (drafts + 1)) / (1 - a), abs=1e-5)


@pytest.mark.parametrize(
    ("verifier", "expected"), [(reference.verify, 10 / 9), (reference.verify_block, 11 / 9)]
)
def test_block_verification_accepts_more(verifier, expected):
    assert published.exact_accepted(verifier, *SUN) == pytest.approx(expected, abs=1e-5)
    mean, error = published.accepted_in_the_loop(verifier, *SUN)
    assert abs(mean - expected) < 5 * error < 1 / 9
