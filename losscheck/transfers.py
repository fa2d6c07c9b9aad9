"""Putting small inputs on a device without waiting for it.

A plain copy to a CUDA device, as in `torch.tensor(ids, device=...)`, first waits for all the work
that is queued there. In a loop over a tiny model, that waiting is most of the time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """A host `tensor` on `device`. CUDA takes its bytes at once, and Apple's GPUs do not."""
    return tensor.to(device, non_blocking=device.type != "mps")


def ids_on(device: torch.device, ids: Sequence[Any]) -> Tensor:
    tensor = torch.tensor(ids, dtype=torch.long, device="cpu")
    return tensor if device.type == "cpu" else sent_to(device, tensor)
