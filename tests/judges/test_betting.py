"""The e-value arithmetic keeps its promises."""

import numpy as np
import pytest
from scipy import stats

from losscheck.stats import betting

P, R = np.array([0.6, 0.3, 0.1]), np.array([0.2, 0.2, 0.6])


def test_every_stake_is_a_fair_bet():
    assert P @ np.exp(betting.log_payoffs(R / P - 1)) == pytest.approx(1)


def test_the_largest_stake_covers_the_true_one_and_little_more():
    counts = np.random.default_rng(0).multinomial(2000, 0.8 * P + 0.2 * R, 2000)
    bounds = betting.largest_stake(counts @ betting.log_payoffs(R / P - 1), risk=0.05)
    assert np.mean(bounds < 0.2) <= 0.05
    # The stake is known to 0.02, so about 0.26 can be ruled out. Wealth is kept only on a grid of
    # stakes, and the bound may be as high as the next one.
    assert np.median(bounds) <= betting.STAKES[betting.STAKES > 0.26][0]


def test_no_stake_is_ruled_out_without_tokens():
    assert betting.largest_stake(np.zeros((1, len(betting.STAKES))), 0.01) == np.inf


def test_a_count_at_its_allowance_has_mean_wealth_at_most_one():
    counts = np.arange(41)
    wealth = np.exp([betting.excess_wealth(count, 4.0) for count in counts])
    assert stats.binom.pmf(counts, 40, 0.1) @ wealth <= 1
    assert wealth[25] > 1e6


def test_the_largest_expectation_is_a_valid_bound():
    for count in (0, 3, 200):
        assert stats.poisson.cdf(count, betting.largest_expectation(count, 0.01)) <= 0.01


def test_bets_on_single_ids_have_mean_wealth_at_most_one():
    outcomes = [np.array([a, b, 12 - a - b]) for a in range(13) for b in range(13 - a)]
    wealth = [betting.joint_wealth(betting.count_wealth(x, 12 * P, 12 * P)) for x in outcomes]
    assert stats.multinomial.pmf(outcomes, 12, P) @ np.exp(wealth) <= 1
    assert max(wealth) > 10
