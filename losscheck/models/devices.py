"""Devices and dtypes, from the names that users give them."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from threadpoolctl import threadpool_limits

from losscheck.errors import UsageError

_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


def resolve_dtype(name: str | torch.dtype) -> torch.dtype:
    key = dtype_name(name) if isinstance(name, torch.dtype) else str(name).strip().lower()
    if key not in _DTYPES:
        raise UsageError(f"unknown dtype {name!r}; known: {', '.join(_DTYPES)}")
    return _DTYPES[key]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """The device called `name`, once it is known to work. "auto" takes CUDA if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).strip().splitlines()[0][:200]
        if "device string" in reason:  # torch lists two dozen kinds, most of them defunct
            reason = "expected auto, cpu, cuda, cuda:1, mps or the like"
        raise UsageError(f"device {str(name)!r} is not available: {reason}") from error


@functools.cache
def keep_freed_memory() -> None:
    """Spare work on wide rows the page faults of fresh memory, which can be a third of its time.

    glibc holds on to twice the largest block that it has seen freed, for blocks under 32 MiB.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """For toy models, whose operations take less time than handing them to a second thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"):  # numpy's idle threads spin, on a core that others need
            yield
    finally:
        torch.set_num_threads(threads)
