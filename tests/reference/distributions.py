"""Exact distributions of verifiers, on a target and a draft that depend on the whole prefix."""

import functools
import itertools
from collections import Counter

import torch

from losscheck.exact import enumerate_distribution

V = 3


@functools.cache
def row(model, prefix):
    """The next-token distribution of "target" or of a draft. About one in three has a zero."""
    generator = torch.Generator().manual_seed(hash((sum(model.encode()), *prefix)) % 2**32)
    weights = torch.rand(V, generator=generator) + 0.05
    weights[torch.randint(3 * V, (1,), generator=generator) == torch.arange(V)] = 0
    return weights / weights.sum()


def outcomes(verifier, *arguments, **options):
    """The exact distribution of the first row that `verifier` returns, without its padding."""

    def run():
        return tuple(t for t in verifier(*arguments, **options)[0].tolist() if t != -1)

    return enumerate_distribution(run).distribution


def completed(blocks, length):
    """The distribution of `length` tokens, when the target itself goes on after each block."""
    distribution = Counter()
    for block, mass in blocks.items():
        for rest in itertools.product(range(V), repeat=length - len(block)):
            whole, weight = block + rest, mass
            for index in range(len(block), length):
                weight *= float(row("target", whole[:index])[whole[index]])
            distribution[whole] += weight
    return distribution


def distance(first, second):
    return sum(abs(first.get(key, 0) - second.get(key, 0)) for key in {*first, *second}) / 2


def distance_from_target(blocks, length):
    return distance(completed(blocks, length), completed({(): 1.0}, length))
