import math

import pytest
import torch
from scipy import stats

from losscheck import reference
from losscheck.settings import Settings, probabilities

LARGE = 262_144


def seeded():
    return torch.Generator().manual_seed(0)


def many(weights, draws):
    return reference.draw_many(weights[None], draws, seeded())[0]


def single(weights, draws):
    return reference.draw(weights.expand(draws, -1), seeded())


def assert_drawn_from(tokens, distribution):
    """Each count is within its exact binomial interval, at 1e-6 for all of them together."""
    counts = torch.bincount(tokens, minlength=len(distribution)).numpy()
    low, high = stats.binom.interval(
        1 - 1e-6 / len(distribution), len(tokens), distribution.double().numpy()
    )
    assert ((low <= counts) & (counts <= high)).all(), (counts, low, high)


@pytest.mark.parametrize("draw", [many, single])
@pytest.mark.parametrize("vocabulary", [5, 4_999, 8_192])
def test_weights_need_not_be_normalised(draw, vocabulary):
    weights = torch.zeros(vocabulary)
    weights[[0, 2, vocabulary // 2 + 1, -1]] = torch.tensor([1.0, 2.0, 3.0, 4.0])
    assert_drawn_from(draw(weights, 4_000), weights / 10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("draw", "draws"), [(many, 200_000), (single, 1_000)])
def test_the_tail_of_a_large_vocabulary_keeps_its_mass(draw, draws, dtype):
    weights = torch.full((LARGE,), 2.0**-20, dtype=dtype)
    weights[0] = 0.75
    tokens = draw(weights, draws)
    parts = torch.where(tokens == 0, 0, 1 + tokens // (LARGE // 4))
    assert_drawn_from(parts, torch.tensor([0.75, *[0.0625] * 4]))


def test_tokens_lighter_than_a_step_of_float32_are_drawn_evenly():
    """Each weighs a quarter of a step, so a float32 CDF would only ever give one in four."""
    weights = torch.full((LARGE,), 2.0**-25)
    weights[0] = 1
    tokens = many(weights, 400_000)
    assert_drawn_from(tokens[tokens > 0] % 4, torch.full((4,), 0.25))


@pytest.mark.parametrize("draw", [many, single])
@pytest.mark.parametrize("vocabulary", [7, 50_257])
def test_an_extreme_coin_never_gives_a_token_without_mass(draw, vocabulary, extreme_coins):
    weights = torch.zeros(vocabulary)
    weights[[2, -3]] = torch.tensor([0.3, 0.4])
    assert set(draw(weights, 3).tolist()) <= {2, vocabulary - 3}


@pytest.mark.parametrize("vocabulary", [7, 50_257])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_without_a_distribution_gives_no_token(vocabulary, temperature):
    logits = torch.full((4, vocabulary), -math.inf)
    logits[1], logits[2:, 3], logits[2, 5] = math.nan, 0, math.nan
    assert reference.sample(logits, temperature).tolist() == [-1, -1, -1, 3]
    assert reference.draw(torch.zeros(1, vocabulary)).tolist() == [-1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_sample_applies_its_settings(dtype):
    logits = torch.tensor([0.0, 2, 1, -1, 0.5, 1.5], dtype=dtype)
    options = {"temperature": 2.0, "top_k": 5, "top_p": 0.8, "min_p": 0.5}
    tokens = reference.sample(logits.expand(20_000, -1), **options, generator=seeded())
    assert_drawn_from(tokens, probabilities(logits, Settings(**options)))
