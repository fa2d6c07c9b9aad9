"""Where a model's weights are kept: on the GPUs, in the CPU's memory, or on the disk."""

import re
import shutil
import tempfile
from collections import Counter
from typing import Any

import torch

from losscheck.errors import UsageError

Place = int | str  # as accelerate names it: the index of a GPU, "cpu" or "disk"

_WEIGHTS_SHARE = 0.8  # of the free memory; the rest is for activations and logits
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(i?)B?|B)?", re.IGNORECASE)


def parse_size(size: int | float | str) -> int:
    """The bytes in a size such as 1.5GB, 800MiB or 1000000."""
    text = f"{size:.0f}" if isinstance(size, float) else str(size).strip()
    if match := _SIZE.fullmatch(text):
        number, prefix, binary = match.groups()
        power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
        if count := int(float(number) * (1024 if binary else 1000) ** power):
            return count
    raise UsageError(f"--max-memory takes a size such as 40GB or 800MiB, not {size!r}")


def describe_size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


class Memory:
    """The room for weights on each device, which a target and its draft share."""

    def __init__(self, cap: int | float | str | None = None, every_gpu: bool = True) -> None:
        self.cap = None if cap is None else parse_size(cap)
        self.every_gpu = every_gpu
        self._taken: Counter[Place] = Counter()

    def room(self, place: Place) -> int:
        free = int(_WEIGHTS_SHARE * free_memory(place))
        return free if self.cap is None else max(0, min(free, self.cap - self._taken[place]))

    def require_a_fit(self, skeleton: Any, device: torch.device, name: str) -> None:
        """Refuse a model that cannot be read even one weight at a time."""
        weight_name, weight = max(skeleton.named_parameters(), key=lambda each: each[1].nbytes)
        most, limit = free_memory(place_of(device)), f"the free memory of {device}"
        if self.cap is not None and self.cap < most:
            most, limit = self.cap, "--max-memory"
        if weight.nbytes > most:
            raise UsageError(
                f"model {name!r} cannot fit in {limit}, {describe_size(most)}: its largest "
                f"layer, {weight_name}, alone takes {describe_size(weight.nbytes)}"
            )

    def place(
        self, skeleton: Any, device: torch.device, name: str, rewritten: bool
    ) -> dict[str, Any]:
        """A device map for `from_pretrained`. It may reorder the skeleton's modules.

        With `rewritten`, weights that stay on the disk are first converted and saved again.
        """
        from accelerate import infer_auto_device_map
        from accelerate.utils import compute_module_sizes

        self.require_a_fit(skeleton, device, name)
        sizes, first = compute_module_sizes(skeleton), place_of(device)
        if sizes[""] <= self.room(first):
            self._taken[first] += sizes[""]
            return {"": device}
        gpus = range(torch.cuda.device_count()) if first != "cpu" and self.every_gpu else ()
        _put_head_first(skeleton)
        places = infer_auto_device_map(
            skeleton,
            {place: self.room(place) for place in (first, *gpus, "cpu")},
            no_split_module_classes=list(skeleton._no_split_modules or ()),
            clean_result=False,
            offload_buffers=True,
        )
        taken: Counter[Place] = Counter()
        for module, place in places.items():
            taken[place] += sizes[module]
        if rewritten:
            require_disk(taken["disk"], tempfile.gettempdir(), "TMPDIR", name)
        self._taken += taken
        if set(taken) == {"disk"}:  # accelerate refuses a map that names nothing else
            places["no module"] = "cpu"
        return dict(places)


def place_of(device: torch.device) -> Place:
    """Other accelerators, such as Apple's, use the CPU's memory."""
    return device.index or 0 if device.type == "cuda" else "cpu"


def free_memory(place: Place) -> int:
    if isinstance(place, int):
        unused = torch.cuda.memory_reserved(place) - torch.cuda.memory_allocated(place)
        return torch.cuda.mem_get_info(place)[0] + unused
    import psutil

    return psutil.virtual_memory().available


def require_disk(needed: float, folder: str, variable: str, name: str) -> None:
    """`variable` is the one in the environment that moves `folder`."""
    if needed > (free := shutil.disk_usage(folder).free):
        raise UsageError(
            f"model {name!r} cannot fit on the disk: it needs {describe_size(needed)} in {folder}, "
            f"which has {describe_size(free)} free. Set {variable} to a folder on a larger one"
        )


def _put_head_first(skeleton: Any) -> None:
    """Modules are placed in order. A layer is read once in a pass, and the head for each chunk."""
    head = skeleton.get_output_embeddings()
    for name, child in list(skeleton.named_children()):
        if child is not head:
            delattr(skeleton, name)
            skeleton.add_module(name, child)
