"""Every common way to write a coin or a categorical draw gives its exact distribution."""

import bisect
import itertools
import math
import random
from math import log
from random import random as early_random

import numpy as np
import pytest
import torch
from torch import distributions

from losscheck.exact import enumerate_distribution, exact_distribution

P = torch.tensor([0.2, 0.0, 0.5, 0.3])
CDF = P.cumsum(0)
WEIGHTS = [0.2, 0.0, 0.5, 0.3]
LOGITS = np.array([math.log(w) if w else -math.inf for w in WEIGHTS])
p, q = torch.tensor(0.15), torch.tensor(0.5)
module_rng = np.random.default_rng(0)


def rand(*shape):
    return torch.rand(shape)


def exponential():
    return torch.empty_like(P).exponential_()


COINS = {
    "ratio": lambda: rand() < p / q,
    "mirrored": lambda: p / q > rand(1),
    "rejects": lambda: not rand() >= p / q,
    "item": lambda: rand(1).item() < (p / q).item(),
    "item against tensor": lambda: rand(1).item() < p / q,
    "tensor against item": lambda: p / q >= rand(1).item(),
    "float": lambda: float(rand()) < float(p / q),
    "float of item": lambda: float(rand(2)[1].item()) * 0.5 < 0.15,
    "tolist": lambda: rand(2, 2).tolist()[1][0] < 0.3,
    "scaled": lambda: rand() * q <= p,
    "logs": lambda: rand().log() < p.log() - q.log(),
    "math.log": lambda: math.log(rand().item()) < math.log(0.3),
    "math.log of tensor": lambda: math.log(rand()) < math.log(0.3),
    "imported log": lambda: log(random.random()) < log(0.3),
    "min": lambda: rand() < min(1, p / q),
    "clamp": lambda: rand() < (p / q).clamp(max=1),
    "one minus": lambda: 1 - rand() > 0.7,
    "difference": lambda: p / q - rand() > 0,
    "divided": lambda: p / rand() > q,
    "double": lambda: rand().double() < 0.3,
    "float64": lambda: torch.rand(1, dtype=torch.float64).float() < 0.3,
    "rand_like": lambda: torch.rand_like(P)[2] < 0.3,
    "uniform_": lambda: torch.empty(3).uniform_(2, 4)[1] < 2.6,
    "gathered": lambda: rand(2, 3).gather(1, torch.tensor([[2], [0]]))[1] < 0.3,
    "stacked": lambda: torch.stack([rand(), p])[0] < 0.3,
    "beside vmap": lambda: rand(4)[1] < 0.3 + torch.vmap(torch.sin)(P)[1],
    "where": lambda: torch.where(rand(2) < 0.3, 1, 0)[0],
    "exponential": lambda: torch.empty(()).exponential_() > -math.log(0.3),
    "bernoulli": lambda: torch.bernoulli(p / q),
    "bernoulli_": lambda: torch.empty(5).bernoulli_(0.3)[4],
    "Bernoulli": lambda: distributions.Bernoulli(p / q).sample(),
    "Uniform": lambda: distributions.Uniform(0.0, 2.0).sample() < 0.6,
    "randint": lambda: torch.randint(10, (1,)) < 3,
    "randint range": lambda: torch.randint(5, 15, ()) < 8,
    "generator": lambda: torch.rand(1, generator=torch.default_generator) < 0.3,
    "to numpy": lambda: rand(3).numpy()[0] < 0.3,
    "random": lambda: random.random() < 0.3,
    "random against tensor": lambda: random.random() * q < p,
    "random into tensor": lambda: torch.tensor([random.random()]) < 0.3,
    "random.uniform": lambda: random.uniform(0, 10) < 3,
    "random.randrange": lambda: random.randrange(10) < 3,
    "expovariate": lambda: random.expovariate(2.0) > -math.log(0.3) / 2,
    "int": lambda: int(random.random() * 10) < 3,
    "long": lambda: (rand() * 10).long() < 3,
    "bound early": lambda: early_random() < 0.3,
    "unseeded Random": lambda: random.Random().random() < 0.3,
    "np.random.rand": lambda: np.random.rand() < 0.3,
    "np.random.uniform": lambda: np.float32(0.3) > np.random.uniform(),
    "np array": lambda: np.log(np.random.random(3))[1] < np.log(0.3),
    "np against tensor": lambda: np.random.random() < p / q,
    "np into tensor": lambda: torch.as_tensor(np.random.random(2))[0] < 0.3,
    "np.binomial": lambda: np.random.binomial(1, 0.3),
    "default_rng": lambda: np.random.default_rng().random() < 0.3,
    "Generator": lambda: np.random.Generator(np.random.PCG64()).integers(10) < 3,
    "module-level rng": lambda: module_rng.random() < 0.3,
}


def accumulating_loop():
    u, total = random.random(), 0.0
    for token, weight in enumerate(WEIGHTS):
        total += weight
        if u < total:
            return token
    return 3


def subtracting_loop():
    u = torch.rand(1)
    for token, weight in enumerate(P):
        u -= weight
        if u < 0:
            return token
    return 3


def rows_with_their_own_noise():
    noise = torch.empty(2, 4)
    for row in noise:
        row.exponential_()
    return (P / noise).argmax(dim=-1)[1]


def two_levels():
    block = torch.searchsorted(
        torch.tensor([0.2, 1.0]).double(), torch.rand(1).double(), right=True
    )
    cdf = P.view(2, 2)[block[0]].double().cumsum(0)
    return 2 * block + torch.searchsorted(cdf, torch.rand(1, dtype=cdf.dtype) * cdf[-1])


CATEGORICALS = {
    "multinomial": lambda: torch.multinomial(P, 1),
    "unnormalised": lambda: (7 * P).multinomial(num_samples=1),
    "batched": lambda: torch.multinomial(P.expand(9, 4), 1)[5],
    "with replacement": lambda: torch.multinomial(P, 9, replacement=True)[5],
    "first without replacement": lambda: torch.multinomial(P, 3)[0],
    "Categorical": lambda: distributions.Categorical(logits=P.log()).sample(),
    "OneHotCategorical": lambda: distributions.OneHotCategorical(P).sample().argmax(),
    "race": lambda: P.clone().div_(exponential()).argmax(-1),
    "race by argmin": lambda: (exponential() / P).argmin(),
    "race with a guard": lambda: torch.argmax(P / (exponential() + 1e-10), dim=-1, keepdim=True),
    "race without NaN": lambda: (P / exponential()).nan_to_num(nan=0.0).argmax(),
    "race by abs": lambda: (P / rand(4).log().abs()).argmax(),
    "race by max": lambda: (P / exponential()).max(0).indices,
    "race by rows": rows_with_their_own_noise,
    "race from uniforms": lambda: (rand(4).log() / P).argmax(),
    "keys": lambda: (rand(4).double() ** (1 / P)).argmax(),
    "gumbel": lambda: (P.log() - torch.log(-torch.log(rand(4)))).argmax(),
    "gumbel with eps": lambda: (P.log() - (-(rand(4) + 1e-20).log() + 1e-20).log()).argmax(),
    "gumbel clamped": lambda: (P.log() - (-rand(4).clamp(1e-10, 1 - 1e-7).log()).log()).argmax(),
    "gumbel from exponential": lambda: (P.log() - exponential().log()).argmax(),
    "gumbel scaled": lambda: (0.5 * P.log() - 0.5 * exponential().log()).topk(1).indices,
    "gumbel log1p": lambda: (P.log() - (-torch.log1p(-rand(4))).log()).argsort(descending=True)[0],
    "gumbel softmax": lambda: (P.log() - exponential().log()).softmax(-1).argmax(),
    "gumbel_softmax": lambda: torch.nn.functional.gumbel_softmax(P.log(), tau=0.5).argmax(),
    "hard gumbel_softmax": lambda: torch.nn.functional.gumbel_softmax(P.log(), hard=True).argmax(),
    "gumbel in place": lambda: torch.from_numpy(LOGITS.copy()).sub_(exponential().log()).argmax(),
    "Gumbel": lambda: (P.log() + distributions.Gumbel(0.0, 1.0).sample((4,))).argmax(),
    "Exponential": lambda: (P / distributions.Exponential(torch.ones(4)).sample()).argmax(),
    "searchsorted": lambda: torch.searchsorted(CDF, rand(1) * CDF[-1]),
    "searchsorted rows": lambda: torch.searchsorted(CDF.repeat(3, 1), rand(3, 1), right=True)[2],
    "searchsorted float": lambda: torch.searchsorted(CDF, random.random()),
    "bucketize": lambda: torch.bucketize(rand(), CDF),
    "two levels": two_levels,
    "count": lambda: (rand() > CDF).sum(),
    "first above": lambda: (rand(1) < CDF).int().argmax(),
    "nonzero": lambda: (rand(1) < CDF).nonzero()[0],
    "accumulating loop": accumulating_loop,
    "subtracting loop": subtracting_loop,
    "bisect": lambda: bisect.bisect(list(itertools.accumulate(WEIGHTS)), random.random()),
    "choices": lambda: random.choices(range(4), WEIGHTS)[0],
    "choice": lambda: random.choice([0, 0, 2, 2, 2, 2, 2, 3, 3, 3]),
    "python max": lambda: max(range(4), key=lambda i: LOGITS[i] - log(-log(random.random()))),
    "np.choice": lambda: np.random.choice(4, p=WEIGHTS),
    "np.choice of tensor": lambda: np.random.choice(np.arange(4), size=1, p=P.numpy())[0],
    "rng.choice": lambda: np.random.default_rng().choice(4, p=WEIGHTS),
    "np.multinomial": lambda: np.random.multinomial(1, WEIGHTS).argmax(),
    "np.gumbel": lambda: np.argmax(LOGITS + np.random.default_rng().gumbel(size=4)),
    "np race": lambda: (np.array(WEIGHTS) / np.random.exponential(size=4)).argmax(),
    "np.searchsorted": lambda: np.searchsorted(np.cumsum(WEIGHTS), np.random.rand(), side="right"),
    "np count": lambda: (np.cumsum(WEIGHTS) < np.random.rand()).sum(),
}


@pytest.mark.parametrize("name", COINS)
def test_coin(name):
    distribution = exact_distribution(lambda coin=COINS[name]: bool(coin()), samples=50)
    assert distribution == pytest.approx({True: 0.3, False: 0.7}, abs=2e-7)


@pytest.mark.parametrize("name", CATEGORICALS)
def test_categorical(name):
    distribution = exact_distribution(lambda draw=CATEGORICALS[name]: int(draw()), samples=50)
    assert distribution == pytest.approx({0: 0.2, 2: 0.5, 3: 0.3}, abs=2e-7)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.multinomial(P, 2).tolist(),
        lambda: (P.log() - exponential().log()).topk(2).indices.tolist(),
        lambda: (exponential() / P).sort().indices[:2].tolist(),
        lambda: np.random.choice(4, 2, replace=False, p=WEIGHTS).tolist(),
        lambda: np.argsort(-(LOGITS + np.random.gumbel(size=4)))[:2].tolist(),
    ],
)
def test_two_draws_without_replacement(draw):
    pairs = itertools.permutations([0, 2, 3], 2)
    expected = {(i, j): WEIGHTS[i] * WEIGHTS[j] / (1 - WEIGHTS[i]) for i, j in pairs}
    assert exact_distribution(lambda: tuple(draw())) == pytest.approx(expected, abs=2e-7)


@pytest.mark.parametrize(
    "shuffle",
    [
        lambda: torch.randperm(3).tolist(),
        lambda: rand(3).argsort().tolist(),
        lambda: random.sample(range(3), 3),
        lambda: np.random.permutation(3).tolist(),
    ],
)
def test_permutation(shuffle):
    expected = dict.fromkeys(itertools.permutations(range(3)), 1 / 6)
    assert exact_distribution(lambda: tuple(shuffle())) == pytest.approx(expected)


def test_a_coin_used_twice_stays_correlated():
    def twice():
        u = torch.rand(1)
        return bool(u < 0.25), bool(u.clone().log().item() < math.log(0.75))

    expected = {(True, True): 0.25, (False, True): 0.5, (False, False): 0.25}
    assert exact_distribution(twice) == pytest.approx(expected, abs=2e-7)


def test_a_broadcast_coin_is_one_coin():
    distribution = exact_distribution(lambda: tuple((rand(1).expand(3) < 0.5).tolist()))
    assert distribution == {(True,) * 3: 0.5, (False,) * 3: 0.5}


def test_rounding_of_a_coin_is_modelled():
    # At 2^22, float32 counts in halves, so only u < 0.25 rounds down to 2^22.
    distribution = exact_distribution(lambda: bool(rand() + 2.0**22 < 2.0**22 + 0.5))
    assert distribution[True] == pytest.approx(0.25, abs=2e-7)


def test_a_tiny_probability_is_seen():
    assert exact_distribution(lambda: random.random() < 1e-12)[True] == pytest.approx(1e-12, 1e-3)


@pytest.mark.parametrize(
    "accepted",
    [
        lambda ok: ok.cumprod(-1).sum(),
        lambda ok: ok.float().cumprod(dim=0).sum().long(),
        lambda ok: ((~ok).cumsum(dim=-1) < 1).sum(),
        lambda ok: torch.cat([~ok, torch.tensor([True])]).int().argmax(),
        lambda ok: torch.where(ok.all(), 12, ok.long().argmin()),
        lambda ok: next((i for i in range(12) if not ok[i]), 12),
    ],
)
def test_coins_after_the_first_rejection_cost_nothing(accepted):
    result = enumerate_distribution(lambda: int(accepted(rand(12) < 0.5)))
    assert result.paths == 13
    assert result.distribution == {n: 0.5 ** min(n + 1, 12) for n in range(13)}


def test_discarded_draws_cost_nothing():
    def keeps_one():
        output = torch.full((1, 30), -1)
        output[0, :20] = torch.multinomial(P.expand(20, 4), 1).squeeze(1)
        return output[:, 7].item()

    assert enumerate_distribution(keeps_one).paths == 3


def test_masking_keeps_values_lazy():
    def pads_after_a_mismatch():
        tokens = torch.multinomial(P, 9, replacement=True)
        tokens = tokens.masked_fill(tokens == 3, 0)
        kept = torch.nn.functional.pad((tokens[:-1] == 2).cumprod(0), (1, 0), value=1)
        tokens[kept == 0] = -1
        return tuple(tokens.tolist())

    result = enumerate_distribution(pads_after_a_mismatch)
    assert result.paths == 19
    assert result.distribution[(2, 0) + (-1,) * 7] == pytest.approx(0.25)


def test_lazy_values_work_as_indices_and_slice_ends():
    def indexes():
        n = torch.multinomial(P, 1)[0]
        return len(torch.arange(9)[: n + 1]), torch.arange(9)[n].item(), [5, 6, 7, 8][n]

    expected = {(1, 0, 5): 0.2, (3, 2, 7): 0.5, (4, 3, 8): 0.3}
    assert exact_distribution(indexes) == pytest.approx(expected)


def test_inference_mode():
    with torch.inference_mode():
        assert enumerate_distribution(lambda: int(torch.multinomial(P, 1))).paths == 3
    assert (
        enumerate_distribution(torch.inference_mode()(lambda: int((rand(2) < 0.5).sum()))).paths
        == 4
    )
