"""What cannot be modelled is refused, never idealised; and nothing is left patched."""

import concurrent.futures
import contextlib
import itertools
import math
import os
import random
import secrets
import threading
import time
import types

import numpy as np
import pytest
import torch
from numpy.random import default_rng

from losscheck.errors import UsageError
from losscheck.exact import NotEnumerable, enumerate_distribution, exact_distribution

P = torch.tensor([0.2, 0.5, 0.3])
Q = torch.tensor([0.6, 0.1, 0.3])
seeds = itertools.count(1000, 7919)


def coin(generator=None):
    return bool(torch.rand(1, generator=generator) < 0.3)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def exponential(dtype=torch.float32):
    return torch.empty(3, dtype=dtype).exponential_()


def seeds_everything(seed):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    return coin(), random.random() < 0.3


def forks_and_seeds(seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return coin(), coin()


SEEDED_ONCE = {
    "manual_seed": lambda s: (torch.manual_seed(s), coin(), coin())[1:],
    "Generator": lambda s: (coin(g := seeded(s)), coin(g)),
    "a generator a row": lambda s: (coin(seeded(s)), coin(seeded(s + 1))),
    "random.seed": lambda s: (random.seed(s), random.random() < 0.3, random.random() < 0.3)[1:],
    "Random": lambda s: ((r := random.Random(s)).random() < 0.3, r.random() < 0.3),
    "np.random.seed": lambda s: (np.random.seed(s), *(np.random.rand(2) < 0.3))[1:],
    "RandomState": lambda s: tuple(np.random.RandomState(s).rand(2) < 0.3),
    "default_rng": lambda s: tuple(np.random.default_rng(s).random(2) < 0.3),
    "imported default_rng": lambda s: tuple(default_rng(s).random(2) < 0.3),
    "unrelated streams": lambda s: (coin(seeded(s)), np.random.default_rng(s).random() < 0.3),
    "everything": seeds_everything,
    "fork_rng": forks_and_seeds,
}


@pytest.mark.parametrize("name", SEEDED_ONCE)
def test_seeding_once_with_a_fresh_seed_is_enumerable(name):
    subject = SEEDED_ONCE[name]
    expected = {(1, 1): 0.09, (1, 0): 0.21, (0, 1): 0.21, (0, 0): 0.49}
    assert enumerate_distribution(lambda: subject(next(seeds))).distribution == pytest.approx(
        expected, abs=2e-7
    )


def rewinds(seed):
    state = torch.get_rng_state()
    first = coin()
    torch.set_rng_state(state)
    return first, coin()


def forks(seed):
    with torch.random.fork_rng(devices=[]):
        return coin()


def clones(seed):
    first = seeded(seed)
    coin(first)
    return coin(first.clone_state()), coin(first)


def rewinds_python(seed):
    state = random.getstate()
    first = random.random() < 0.3
    random.setstate(state)
    return first, random.random() < 0.3


SHARED_STREAMS = {
    "fixed seed": lambda s: (torch.manual_seed(0), coin())[1],
    "default generator seed": lambda s: coin(torch.Generator()),
    "fixed Random": lambda s: random.Random(1).random() < 0.3,
    "fixed default_rng": lambda s: np.random.default_rng(1).random() < 0.3,
    "few seeds": lambda s: coin(seeded(s % 4)),
    "seed above 32 bits": lambda s: coin(seeded(s << 32)),
    "reseeds": lambda s: tuple((torch.manual_seed(s), coin())[1] for _ in range(2)),
    "reseeds on exit": lambda s: (coin(), torch.manual_seed(3))[0],
    "one seed twice": lambda s: (coin(seeded(s)), coin(seeded(s))),
    "low-precision copy of the global": lambda s: (torch.manual_seed(s), coin(), coin(seeded(s)))[
        1:
    ],
    "torch and numpy": lambda s: (coin(seeded(s)), np.random.RandomState(s).rand() < 0.3),
    "Python and numpy": lambda s: (
        random.Random(s).random() < 0.3,
        np.random.RandomState([s]).rand() < 0.3,
    ),
    "one numpy seed twice": lambda s: tuple(
        np.random.default_rng(s).random() < 0.3 for _ in range(2)
    ),
    "rewinds": rewinds,
    "rewinds Python": rewinds_python,
    "forks": forks,
    "clones": clones,
}


@pytest.mark.parametrize("name", SHARED_STREAMS)
def test_a_repeated_stream_is_refused(name):
    subject = SHARED_STREAMS[name]
    with pytest.raises(NotEnumerable, match=r"repeats a stream|reseeded or rewound"):
        enumerate_distribution(lambda: subject(next(seeds)))


def shares_noise():
    noise = exponential()
    return int((Q / noise).argmax()), int((P / noise).argmax())


def peeks_then_races():
    noise = exponential()
    return bool(noise[0] < 1), int((P / noise).argmax())


def races_then_peeks():
    noise = exponential()
    return int((P / noise).argmax()), bool(noise[0] < 1)


def in_a_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(random.Random().random() < 1e-9))
    thread.start(), thread.join()
    return results[0]


def in_a_pool():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(coin).result()


def swallows():
    try:
        return bool(torch.randn(1) > 0)
    except BaseException:
        return False


def retries_for_ever():
    while True:
        with contextlib.suppress(BaseException):
            return bool(torch.rand(1).sin() < 0.3)


def writes_through_numpy():
    array = np.zeros(1, np.float32)
    torch.from_numpy(array).uniform_()
    return bool(array[0] < 1e-6)


def geometric():
    return next(n for n in itertools.count() if coin())


hidden = types.SimpleNamespace(draws=[random.Random().random], rngs=[np.random.default_rng()])

# Rare events, where they are used, show that the refusal does not rest on luck.
UNMODELLED = {
    "shared noise": (shares_noise, "reused"),
    "look, then race": (peeks_then_races, "reused"),
    "race, then look": (races_then_peeks, "reused"),
    "broadcast noise": (lambda: int((P / exponential()[:1]).argmax()), "shared"),
    "half coin": (lambda: bool(torch.rand(1, dtype=torch.bfloat16) < 0.3), "half precision"),
    "half cast": (lambda: bool(torch.rand(1).half().float() < 0.3), "half precision"),
    "half by promotion": (lambda: bool((torch.rand(()) < P.bfloat16())[0]), "half precision"),
    "half noise": (lambda: int((P / exponential(torch.half)).argmax()), "half precision"),
    "half weights": (lambda: int(torch.multinomial(P.bfloat16(), 1)), "half precision"),
    "half array": (lambda: np.random.rand(1).astype(np.float16)[0] < 0.3, "half"),
    "wrong race": (lambda: int((P * exponential()).argmax()), "not a Gumbel"),
    "uniform race": (lambda: int((P / torch.rand(3)).argmax()), "not a Gumbel"),
    "wrong sign": (lambda: int((P.log() + exponential().log()).argmax()), "not a Gumbel"),
    "unequal scales": (lambda: int((P.log() - Q * exponential().log()).argmax()), "not a Gumbel"),
    "large guard": (lambda: int((P / (exponential() + 1e-3)).argmax()), "distort"),
    "large clamp": (lambda: int((P / exponential().clamp(min=1e-3)).argmax()), "distort"),
    "absorbed noise": (lambda: int((1e6 + P - exponential().log()).argmax()), "distort"),
    "winning value": (lambda: bool((P / exponential()).max() < 1), "winning value"),
    "sum of coins": (lambda: bool(torch.rand(2).sum() < 0.3), "not modelled"),
    "not monotone": (lambda: bool((torch.rand(1) - 0.5) ** 2 < 0.1), "not monotone"),
    "across a pole": (lambda: 1 / (random.random() - 0.5) < 3, "not monotone"),
    "continuous outcome": (lambda: torch.rand(1).item(), "not modelled"),
    "tensor outcome": (lambda: torch.multinomial(P, 1), "holds a tensor"),
    "math.sin": (lambda: math.sin(random.random()) < 1e-9, "plain float"),
    "text": (lambda: f"{random.random():.0f}", "not modelled"),
    "normal": (lambda: bool(torch.randn(1) > 9), "not modelled"),
    "gauss": (lambda: random.Random().gauss() > 9, "not modelled"),
    "np.normal": (lambda: np.random.normal() > 9, "not modelled"),
    "rng.normal": (lambda: np.random.default_rng().normal() > 9, "not modelled"),
    "dropout": (lambda: bool(torch.nn.functional.dropout(P, 1e-6)[0] == 0), "not modelled"),
    "bound method": (lambda: hidden.draws[0]() < 1e-9, "not modelled"),
    "generator in a list": (lambda: hidden.rngs[0].random() < 1e-9, "not modelled"),
    "raw bits": (lambda: np.random.PCG64().random_raw() < 5, "out of sight"),
    "urandom": (lambda: os.urandom(4) == b"0000", "out of sight"),
    "secrets": (lambda: secrets.randbelow(10**9) == 0, "out of sight"),
    "thread": (in_a_thread, "out of sight"),
    "pool": (in_a_pool, "out of sight"),
    "clock": (lambda: time.perf_counter_ns(), "replays"),
    "shared with numpy": (writes_through_numpy, "numpy"),
    "vmap": (lambda: bool(torch.vmap(lambda u: u < 1e-6)(torch.rand(2))[0]), "vmap"),
    "swallowed": (swallows, "not modelled"),
    "swallowed for ever": (retries_for_ever, "not modelled"),
    "unbounded": (geometric, "unbounded"),
    "wide": (lambda: int(torch.randint(2**40, ())), "budget"),
    "deep": (lambda: tuple((torch.rand(40) < 0.5).tolist()), "budget"),
}


@pytest.mark.parametrize("name", UNMODELLED)
def test_what_is_not_modelled_is_refused(name):
    subject, reason = UNMODELLED[name]
    with pytest.raises(NotEnumerable, match=reason):
        enumerate_distribution(subject)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_sees_decided_values_and_cannot_draw():
    @torch.jit.script
    def rarely(u: torch.Tensor) -> bool:
        return bool(u < 1e-6)

    @torch.jit.script
    def draws() -> bool:
        return bool(torch.rand(1) < 1e-6)

    assert enumerate_distribution(lambda: rarely(torch.multinomial(P, 1))).distribution[
        True
    ] == pytest.approx(0.2)
    for subject in (lambda: rarely(torch.rand(1)), lambda: draws()):
        with pytest.raises(NotEnumerable):
            enumerate_distribution(subject)


def test_state_kept_between_calls_is_refused():
    calls = itertools.count(1)
    with pytest.raises(NotEnumerable, match="keeps state"):
        enumerate_distribution(lambda: random.random() < 1 / (1 + next(calls)))


@pytest.mark.parametrize("draw", [lambda: torch.rand(1), lambda: random.random()])
def test_noise_drawn_for_the_next_call_is_refused_and_stays_usable(draw):
    kept = [draw()]

    def prefetches():
        kept.append(draw())
        return bool(kept.pop(0) < 1e-6)

    with pytest.raises(NotEnumerable, match="earlier call"):
        enumerate_distribution(prefetches)
    assert 0 <= float(kept[-1]) < 1


def test_the_sample_catches_a_function_that_differs_when_watched():
    def subject():
        return coin() if type(random.random()) is not float else not coin()

    with pytest.raises(NotEnumerable, match="untouched function disagree"):
        exact_distribution(subject)


def test_a_hopeless_tree_is_refused_after_few_runs():
    runs = itertools.count()

    def subject():
        next(runs)
        return tuple(torch.multinomial(torch.tensor([0.7, 0.1, 0.1, 0.1]), 14, True).tolist())

    with pytest.raises(NotEnumerable, match="budget"):
        enumerate_distribution(subject)
    assert next(runs) < 400


def test_the_budget_is_met_exactly():
    def subject():
        return tuple((torch.rand(4) < 0.5).tolist())

    assert enumerate_distribution(subject, max_paths=16).paths == 16
    with pytest.raises(NotEnumerable, match="budget of 15"):
        enumerate_distribution(subject, max_paths=15)


def test_the_functions_own_errors_pass_through():
    def raises():
        if random.random() < 0.01:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        enumerate_distribution(raises)
    with pytest.raises(RuntimeError, match="invalid multinomial"):
        enumerate_distribution(lambda: int(torch.multinomial(P * coin(), 1)))
    with pytest.raises(UsageError, match="hashable"):
        enumerate_distribution(lambda: [coin()])


def test_an_error_that_a_proxy_caused_is_a_refusal():
    with pytest.raises(NotEnumerable, match="TypeError"):
        enumerate_distribution(lambda: float.is_integer(random.random()))


def test_a_crash_on_a_rounding_sliver_is_set_aside():
    cdf = torch.tensor([0.5, 1 - 2**-22])
    result = enumerate_distribution(lambda: "ab"[torch.searchsorted(cdf, torch.rand(()))])
    assert result.distribution == pytest.approx({"a": 0.5, "b": 0.5}, abs=1e-6)
    assert 0 < result.crashed < 1e-6


def snapshot():
    owners = (random, random.Random, np.random, math, os, threading.Thread)
    names = [dict(vars(owner)) for owner in owners] + [dict(globals())]
    states = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    ids = [{name: id(value) for name, value in space.items()} for space in names]
    return ids, states, torch._C._len_torch_function_stack()


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, ZeroDivisionError, NotEnumerable])
def test_everything_is_put_back(ending):
    def subject():
        outcome = float(torch.rand(())) < 0.5, default_rng().random() < 0.5, random.random() < 0.5
        if ending is NotEnumerable:
            torch.randn(1)
        elif ending is not None:
            raise ending
        return outcome

    before = snapshot()
    with pytest.raises(ending) if ending else contextlib.nullcontext():
        exact_distribution(subject)
    assert snapshot() == before


def walks_past_the_end():
    cdf, u, index = [0.3, 0.9999999], random.random(), 0
    while u > cdf[index]:
        index = 1
    return index


def redraws_from_nothing():
    if random.random() < 0.9999999:
        return 0
    while random.random() >= 0.0:
        pass


@pytest.mark.parametrize("f", [walks_past_the_end, redraws_from_nothing])
def test_a_loop_that_never_ends_on_a_sliver_is_refused(f):
    with pytest.raises(NotEnumerable, match="unbounded loop"):
        enumerate_distribution(f)
