"""Each test holds its level, by exact calculation, and has power."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

from losscheck import strategies
from losscheck.stats import counts, distance, pairs
from losscheck.stats.ruler import Ruler
from losscheck.stats.sequential import Tally, decide, look_at, look_sizes

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)


@pytest.mark.parametrize("test", [counts.g_p_value, counts.cell_p_value, counts.fit_p_value])
@pytest.mark.parametrize(("chance", "tolerance"), [(0.02, 0), (0.5, 0), (0.05, 0.02)])
def test_two_cells_hold_their_level_far_into_the_tail(test, chance, tolerance):
    n = 1000
    p_values = np.array([test([k, n - k], [chance, 1 - chance], tolerance) for k in range(n + 1)])
    for truth in (chance - tolerance, chance + tolerance):
        for alpha in (1e-2, 1e-6, 1e-10):
            assert stats.binom.pmf(np.arange(n + 1), n, truth)[p_values <= alpha].sum() <= alpha
    assert p_values[int(n * (chance + 0.15))] < 1e-10


@seeded
@given(strategies.distributions(4), st.sampled_from([0.001, 0.02, 0.1]))
def test_no_distribution_within_the_tolerance_fits_better_than_the_nearest(observed, tolerance):
    expected = np.array([0.1, 0.2, 0.3, 0.4])
    nearest = counts._nearest_within(observed, expected, tolerance)
    assert nearest.sum() == pytest.approx(1)
    assert distance.total_variation(nearest, expected) <= tolerance + 1e-12
    # The fit is concave, so it is best here if no vertex of the ball is uphill.
    slope = np.divide(observed, nearest, out=np.zeros(4), where=observed > 0)
    ball = optimize.linprog(
        np.concatenate([-slope, slope]),
        A_ub=[[1] * 4 + [0] * 4],
        b_ub=[tolerance],
        A_eq=[[1] * 4 + [-1] * 4],
        b_eq=[0],
        bounds=[(0, None)] * 4 + [(0, p) for p in expected],
    )
    assert slope @ expected - ball.fun <= slope @ nearest + 1e-9


@seeded
@given(strategies.distributions(12), st.integers(0, 5000))
def test_pooling_keeps_the_mass_and_fills_every_cell(p, samples):
    drawn = np.random.default_rng(0).multinomial(samples, p).astype(float)
    observed, expected = counts.pool(drawn, p)
    assert (observed.sum(), expected.sum()) == pytest.approx((samples, 1))
    assert len(expected) == 1 or (expected * samples).min() >= counts.MIN_EXPECTED - 1e-6


def test_the_bounds_on_total_variation_cover_the_truth():
    truth, distribution = np.array([0.3, 0.2, 0.5]), np.array([0.25, 0.25, 0.5])
    drawn = np.random.default_rng(0).multinomial(2000, truth, size=4000)
    margin = distance.upper_margin(2000, 2000, 0.05)
    assert (
        np.mean([distance.total_variation(c / 2000, distribution) + margin < 0.05 for c in drawn])
        < 0.05
    )
    assert np.mean([distance.lower_bound(c, distribution, 0.05) > 0.05 for c in drawn]) < 0.05


def test_a_bias_persists_and_noise_does_not():
    rng, distribution = np.random.default_rng(0), np.full(4, 0.25)

    def p_value(truth):
        return distance.persistence_p_value(*rng.multinomial(4000, truth, size=2), distribution, 0)

    assert p_value([0.3, 0.3, 0.2, 0.2]) < 1e-20
    assert (
        np.mean([p_value(distribution) <= 0.1 for _ in range(1000)]) < 0.13
    )  # three standard errors


def test_dependence_is_fishers_exact_test():
    x, y = np.arange(40) < 20, np.arange(40) % 34 < 16
    table = [[(x & y).sum(), (x & ~y).sum()], [(~x & y).sum(), (~x & ~y).sum()]]
    one_sided = min(stats.fisher_exact(table, side).pvalue for side in ("less", "greater"))
    assert pairs.dependence(x[:, None], y[:, None])[0] == pytest.approx(2 * one_sided)


def test_places_on_a_ruler_are_uniform_whatever_the_rows():
    rng = np.random.default_rng(0)
    p = special.softmax(3 * rng.standard_normal((5, 7)), -1)
    rows = rng.integers(5, size=5000)
    ruler, jitter = Ruler(p, p), rng.random(5000)
    honest = (p[rows] / rng.exponential(size=(5000, 7))).argmax(-1)
    assert stats.kstest(ruler.place(rows, honest, jitter), "uniform").pvalue > 1e-3
    assert stats.kstest(ruler.place(rows, p[rows].argmax(-1), jitter), "uniform").pvalue < 1e-9


@pytest.mark.parametrize(
    ("shift", "verdict", "most"), [(0, "pass", 6000), (0.3, "fail", 500), (0.051, "fail", 30_000)]
)
def test_sampling_stops_once_the_answer_is_known(shift, verdict, most):
    rng, distribution = np.random.default_rng(0), np.full(2, 0.5)
    for _ in range(200):
        total = np.zeros(2, int)

        def tallies_at(size, total=total):
            total += rng.multinomial(size - total.sum(), distribution + np.array([shift, -shift]))
            return {"distribution": [Tally("cells", total.copy(), distribution, 0.0, bounds=True)]}

        assert decide(tallies_at, look_sizes(2500, None), 2500, 1e-8, 0.05).verdict == verdict
        assert total.sum() <= most


def test_a_tally_that_appears_between_looks_is_not_compared_with_another():
    def tally(name, counts):
        return Tally(
            name, np.array(counts), np.full(len(counts), 1 / len(counts)), 0.0, bounds=True
        )

    earlier = [tally("old", [260, 240])]
    now = [tally("rare", [1, 1, 0]), tally("old", [500, 500])]
    assert look_at(now, earlier, 1000).p_value > 0.01


def test_a_token_has_one_place_whether_or_not_its_row_is_used_again():
    p = np.array([[0.25, 0.125, 0.25, 0.375], [0.5, 0.0, 0.25, 0.25]])
    rows, tokens = np.repeat([0, 1], 4), np.tile(np.arange(4), 2)
    together = Ruler(p, p).place(rows, tokens, np.zeros(8))
    alone = [Ruler(p, p).place(rows[[i]], tokens[[i]], np.zeros(1))[0] for i in range(8)]
    assert together.tolist() == alone == [0.125, 0, 0.375, 0.625, 0.5, 0, 0, 0.25]
