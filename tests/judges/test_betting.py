"""The e-value arithmetic keeps its promises."""

import numpy as np
import pytest
from scipy import stats

from losscheck.stats import betting

P, R = np.array([0.6, 0.3, 0.1]), np.array([0.2, 0.2, 0.6])


def test_every_fraction_is_a_fair_bet():
    assert P @ np.exp(betting.log_payoffs(R / P - 1)) == pytest.approx(1)


def test_the_largest_fraction_covers_the_true_one_and_little_more():
    counts = np.random.default_rng(0).multinomial(2000, 0.8 * P + 0.2 * R, 2000)
    bounds = betting.largest_fraction(counts @ betting.log_payoffs(R / P - 1), risk=0.05)
    assert np.mean(bounds < 0.2) <= 0.05
    # The fraction is known to 0.02, so about 0.26 can be ruled out. E-values are kept only on a
    # grid of fractions, and the bound may be as high as the next one.
    assert np.median(bounds) <= betting.FRACTIONS[betting.FRACTIONS > 0.26][0]


def test_no_fraction_is_ruled_out_without_tokens():
    assert betting.largest_fraction(np.zeros((1, len(betting.FRACTIONS))), 0.01) == np.inf


def test_a_count_at_its_allowance_has_mean_e_value_at_most_one():
    counts = np.arange(41)
    log_e_values = np.exp([betting.excess_log_e_value(count, 4.0) for count in counts])
    assert stats.binom.pmf(counts, 40, 0.1) @ log_e_values <= 1
    assert log_e_values[25] > 1e6


def test_the_largest_expectation_is_a_valid_bound():
    for count in (0, 3, 200):
        assert stats.poisson.cdf(count, betting.largest_expectation(count, 0.01)) <= 0.01


def test_bets_on_single_ids_have_mean_e_value_at_most_one():
    outcomes = [np.array([a, b, 12 - a - b]) for a in range(13) for b in range(13 - a)]
    log_e_values = [
        betting.joint_log_e_value(betting.count_log_e_values(x, 12 * P, 12 * P)) for x in outcomes
    ]
    assert stats.multinomial.pmf(outcomes, 12, P) @ np.exp(log_e_values) <= 1
    assert max(log_e_values) > 10
