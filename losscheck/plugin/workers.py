"""Sharing each host's cores and GPUs between the xdist workers that run on it."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import pytest

_SEAT = "losscheck_seat"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Seating:
    """On the controller: tells each worker its index among those of its host, and their number."""

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        self.specs = specs

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        spec = node.gateway.spec  # a worker that replaces a crashed one has the same spec
        neighbours = [other for other in self.specs if _host(other) == _host(spec)]
        index = next((n for n, other in enumerate(neighbours) if other is spec), 0)
        node.workerinput[_SEAT] = (index, len(neighbours))


def take_seat(config: pytest.Config) -> None:
    """On a worker: keep to its share of the cores, and make one GPU the current one."""
    index, count = getattr(config, "workerinput", {}).get(_SEAT, (0, 1))
    if count <= 1:
        return
    if "OMP_NUM_THREADS" not in os.environ:  # the user's own choice stands
        threads = max(1, _cores() // count)
        for name in _THREAD_VARIABLES:
            os.environ.setdefault(name, str(threads))
        if "torch" in sys.modules:  # too late for the variables
            sys.modules["torch"].set_num_threads(threads)
    if config.getoption("losscheck_device") in ("auto", "cuda"):
        import torch

        if torch.cuda.is_available() and torch.cuda.device_count() > 1:
            torch.cuda.set_device(index % torch.cuda.device_count())


def _host(spec: Any) -> str:
    if spec.socket:
        name = spec.socket.rpartition(":")[0]
    elif spec.ssh:
        name = spec.ssh.split()[-1].rpartition("@")[2]
    else:
        name = spec.via or "localhost"
    return "localhost" if name == "127.0.0.1" else name


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
