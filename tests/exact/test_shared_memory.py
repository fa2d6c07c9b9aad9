"""Noise that torch and numpy share may be read from either side, and changed from neither."""

import numpy as np
import pytest
import torch

from losscheck.exact import NotEnumerable, enumerate_distribution


def torch_changes_its_numpy_view(change):
    u = torch.rand(2)
    view = u.detach().numpy()
    change(u)
    return bool(view[0] < 0.5)


def torch_changes_numpy_noise():
    noise = np.random.rand(1)
    torch.as_tensor(noise).mul_(0.95)
    return bool(noise[0] < 0.5)


@pytest.mark.parametrize(
    "f",
    [
        lambda: torch_changes_its_numpy_view(lambda u: u.mul_(0.95)),
        lambda: torch_changes_its_numpy_view(lambda u: u.uniform_()),
        lambda: torch_changes_its_numpy_view(lambda u: u[:1].clamp_(max=0.4)),
        lambda: torch_changes_its_numpy_view(lambda u: u.__setitem__(0, 0.1)),
        torch_changes_numpy_noise,
    ],
)
def test_a_write_to_noise_that_numpy_shares_is_refused(f):
    with pytest.raises(NotEnumerable, match="shares with numpy"):
        enumerate_distribution(f)


def test_noise_that_numpy_shares_may_be_read():
    distribution = enumerate_distribution(
        lambda: torch_changes_its_numpy_view(lambda u: u * 0.95)
    ).distribution
    assert distribution[True] == pytest.approx(0.5, abs=1e-6)
