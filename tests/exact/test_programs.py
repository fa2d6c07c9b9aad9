"""Random small programs: the enumerated distribution agrees with a large sample, or is refused.

Each program works on a batch of independent rows. One row is enumerated, and 200,000 are sampled
in a single call. Programs reuse their noise freely, so many of them must be refused.
"""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from losscheck.exact import NotEnumerable, enumerate_distribution
from losscheck.stats.counts import fit_p_value

WIDTH = 3
SAMPLES = 200_000
PROGRAMS = 150

SOURCES = [
    lambda b, w: torch.rand(b, WIDTH),
    lambda b, w: torch.rand(b, WIDTH, dtype=torch.float64),
    lambda b, w: torch.rand(b, 1).expand(b, WIDTH),
    lambda b, w: torch.empty(b, WIDTH).uniform_(-1, 2),
    lambda b, w: torch.empty(b, WIDTH).exponential_(2.0),
    lambda b, w: w / torch.empty(b, WIDTH).exponential_(),
    lambda b, w: w.log() - (-torch.rand(b, WIDTH).log()).log(),
]
TRANSFORMS = [
    lambda x, y, w: x * w,
    lambda x, y, w: x / w,
    lambda x, y, w: w / x,
    lambda x, y, w: w - x,
    lambda x, y, w: -x,
    lambda x, y, w: x + 0.5,
    lambda x, y, w: x.log(),
    lambda x, y, w: x.exp(),
    lambda x, y, w: x**w,
    lambda x, y, w: x.clamp(0.2, 0.9),
    lambda x, y, w: x.flip(1),
    lambda x, y, w: x[:, [0, 0, 2]],
    lambda x, y, w: x.float().clone().mul_(w).sub_(0.1),
    lambda x, y, w: x.masked_fill(w < 0.4, 0.5),
    lambda x, y, w: torch.where(y < w, x, y),
    lambda x, y, w: torch.cat([x[:, :1], y[:, 1:]], 1),
    lambda x, y, w: (x + 1e7).float() - 1e7,
    lambda x, y, w: x.bfloat16().float(),
    lambda x, y, w: x * y,
    lambda x, y, w: x.abs().nan_to_num(),
    lambda x, y, w: x.softmax(1),
]
LOOKS = [
    lambda x, y, w: (x < w).cumprod(1).sum(1),
    lambda x, y, w: ((x >= w).cumsum(1) < 1).sum(1),
    lambda x, y, w: (x > w).any(1) ^ (y[:, 0] <= 0.4),
    lambda x, y, w: ((x < w) & ~(y < 0.3)).int().argmax(1),
    lambda x, y, w: (2 * (x < w) - (y > w).long()).max(1).values,
    lambda x, y, w: torch.where(x[:, 0] < 0.5, (y < w).sum(1), -1).clamp(max=2),
    lambda x, y, w: (x < w).long().masked_fill(y < w, 2).sum(1),
    lambda x, y, w: x.argmax(1),
    lambda x, y, w: x.argmin(1),
    lambda x, y, w: x.argsort(dim=1, descending=True, stable=True)[:, 1],
    lambda x, y, w: x[:, 0] < y[:, 1],
    lambda x, y, w: (x[:, 0] > x[:, 1]).long() + 2 * (x[:, 0] > x[:, 2]),
    lambda x, y, w: x[:, 1] == 0.5,
    lambda x, y, w: (x[:, 2].clamp(-1, 1) * 2).long(),
    lambda x, y, w: torch.searchsorted(w.cumsum(0), x[:, 0].contiguous(), right=True),
    lambda x, y, w: torch.multinomial(w * (1 + (x < w)), 2)[:, 1],
    lambda x, y, w: torch.bernoulli(w * (x < 0.6)).sum(1),
    lambda x, y, w: x.gather(1, torch.randint(WIDTH, (len(x), 1)))[:, 0] < 0.4,
]


def make_program(seed):
    rng = random.Random(seed)

    def steps(choices, count):
        weights = [torch.tensor([rng.uniform(0.1, 1) for _ in range(WIDTH)]) for _ in range(count)]
        return [(rng.choice(choices), rng.randrange(2), rng.randrange(2), w) for w in weights]

    sources, transforms = steps(SOURCES, 2), steps(TRANSFORMS, rng.randrange(4))
    looks = steps(LOOKS, rng.randint(1, 2))

    def program(batch):
        values = [source(batch, w) for source, _, _, w in sources]
        for transform, i, j, w in transforms:
            values[i] = transform(values[i], values[j], w)
        return torch.stack([look(values[i], values[j], w).long() for look, i, j, w in looks], 1)

    return program


def settles(seed):
    """Whether the program was enumerated. If so, its distribution is tested."""
    program = make_program(seed)
    try:
        distribution = enumerate_distribution(
            lambda: tuple(program(1)[0].tolist()), max_paths=300
        ).distribution
    except NotEnumerable:
        return False
    torch.manual_seed(seed)
    rows = program(SAMPLES)
    codes, counts = ((rows + 8) @ 16 ** torch.arange(rows.shape[1])).unique(return_counts=True)
    seen = Counter(dict(zip(codes.tolist(), counts.tolist(), strict=True)))
    observed = [
        seen[sum((x + 8) * 16**i for i, x in enumerate(outcome))] for outcome in distribution
    ]
    # The end points of a float32 coin are left to `forced`, and this sample may hold one or two.
    assert sum(observed) >= SAMPLES - 2, f"program {seed} gives an outcome that was not enumerated"
    p_value = fit_p_value(np.array(observed), np.array(list(distribution.values())), tolerance=1e-5)
    assert p_value > 1e-7, f"program {seed}: {distribution} against {observed}"
    return True


@pytest.mark.parametrize("start", range(0, PROGRAMS, 50))
def test_the_distribution_agrees_with_a_large_sample_or_is_refused(start):
    # Refusing everything would be sound too, so require that it answers often.
    assert sum(settles(seed) for seed in range(start, start + 50)) >= 20
