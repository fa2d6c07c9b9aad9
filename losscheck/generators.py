"""The global random generators of Python, numpy and torch, which subjects draw from."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(seed: int | Sequence[int]) -> None:
    # Different values, because all three are Mersenne Twisters and would share a stream.
    first, second, third = map(int, np.random.SeedSequence(seed).generate_state(3))
    random.seed(first)
    np.random.seed(second)
    torch.default_generator.manual_seed(third)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(third)


@contextmanager
def preserved_generators() -> Iterator[None]:
    """Put them back as they were."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
        torch.cuda.set_rng_state_all(cuda)
