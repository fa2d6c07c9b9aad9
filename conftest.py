"""What tests/, suites/ and engines/ share."""

import signal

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


@pytest.fixture
def ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
