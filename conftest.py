"""What tests/, suites/ and engines/ share."""

import pytest

from losscheck.plugin.workers import take_seat

pytest_plugins = ["pytester"]


def pytest_configure(config):
    # The plugin does this only for runs that use its fixtures. Nearly every test here uses torch.
    take_seat(config)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
