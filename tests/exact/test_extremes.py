import random

import numpy as np
import pytest
import torch

from losscheck.errors import UsageError
from losscheck.exact import forced

module_rng = np.random.default_rng(0)


def test_zero_coins_in_every_library():
    with forced("zero_coin") as record:
        values = [
            *torch.rand(2).tolist(),
            torch.empty(()).uniform_().item(),
            random.random(),
            random.Random(1).uniform(0, 1),
            np.random.rand(),
            *np.random.default_rng(1).random(2),
        ]
    assert values == [0.0] * 8
    assert (record.count, record.rate, record.dtype) == (8, 2**-24, "float32")
    assert torch.rand(4).any() and random.random() > 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_the_top_coin_is_the_last_value_below_one(dtype):
    one = torch.ones(1, dtype=dtype)
    with forced("top_coin") as record:
        coin = torch.rand_like(one)
    assert coin == torch.nextafter(one, 0 * one)
    assert record.rate == 1 - coin.item()


def test_zero_noise_in_one_column_lets_a_masked_token_win():
    probs = torch.tensor([[0.5, 0.0, 0.5]] * 3, dtype=torch.float16)
    with forced("zero_noise", column=1) as record:
        assert torch.rand(3).all()
        tokens = probs.div(torch.empty_like(probs).exponential_()).argmax(-1)
    assert tokens.tolist() == [1, 1, 1]
    assert (record.count, record.rate) == (3, 2**-25)


def test_one_call_can_be_chosen():
    with forced("zero_coin", call=1) as record:
        zeros = [bool(torch.rand(1) == 0) for _ in range(3)]
    assert zeros == [False, True, False]
    assert record.count == 1


def test_a_subjects_own_generator_is_reached():
    def subject():
        return module_rng.random()

    with forced("zero_coin", subject=subject):
        assert subject() == 0
    assert subject() > 0


def test_a_subject_that_redraws_zeros_finishes():
    with forced("zero_coin"):
        assert next(u for u in iter(random.random, None) if u > 0) > 0


def test_an_unknown_extreme_is_named():
    with pytest.raises(UsageError, match="zero_coin"), forced("nan"):
        pass
