"""Counting, without a GPU, the operations that would wait for one."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__index__", "__float__"}


class Reads(TorchFunctionMode):
    """The number of values in each tensor that is read back."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in _READS:
            self.sizes.append(args[0].numel())
        return func(*args, **kwargs or {})


class Waits(TorchFunctionMode):
    """With "meta" standing for a GPU: the reads from it, and the blocking copies to it.

    A list that is read holds zeros. Any other way to learn a value, or a shape from one, raises.
    """

    reads = copies = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.__name__ == "tolist" and args[0].is_meta:
            self.reads += 1
            return torch.zeros_like(args[0], device="cpu").tolist()
        result = func(*args, **kwargs)
        if torch.is_tensor(result) and result.is_meta and result.numel():
            moved = func.__name__ == "to" and args[0].is_cpu and not kwargs.get("non_blocking")
            self.copies += moved or func.__name__ in {"tensor", "as_tensor", "new_tensor"}
        return result


class Operations(TorchDispatchMode):
    """Those that compute, each of which is at least one kernel to launch."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not (func.is_view or "empty" in func.__name__)
        return func(*args, **kwargs or {})
