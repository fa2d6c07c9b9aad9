"""Reading the weights of a model that accelerate has spread, without running its hooks.

Those hooks load a weight only around its own module's call, and only in one precision.
"""

from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from losscheck.models.weights import StoredWeight


def is_dispatched(model: nn.Module) -> bool:
    return any(map(_hooks, model.modules()))


def execution_device(model: Any) -> torch.device:
    """Where the model takes its inputs. `model.device` may be the meta device."""
    devices = (getattr(hook, "execution_device", None) for hook in _hooks(model))
    return next((torch.device(each) for each in devices if each is not None), model.device)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers. One that is offloaded is read, as float32, at each use."""
    named = (model.named_parameters, model.named_buffers)
    weights: dict[str, Tensor] = dict(chain(*(each(remove_duplicate=False) for each in named)))
    for name, weight in weights.items():
        path, _, own_name = name.rpartition(".")
        if weight.is_meta and (offloaded := _offloaded(model.get_submodule(path))) is not None:
            dtype = torch.float32 if weight.is_floating_point() else weight.dtype
            reader = partial(offloaded.__getitem__, own_name)
            weights[name] = StoredWeight(reader, weight.shape, dtype, torch.device("cpu"))
    return weights


def read_as_stored(model: nn.Module, folder: Any) -> None:
    """Stop the disk's weights from being rounded to the model's dtype as they are read.

    `folder` then lasts for as long as any of them can be read.
    """
    maps: list[Any] = [each for each in map(_offloaded, model.modules()) if each is not None]
    for loader in {id(each.dataset): each.dataset for each in maps}.values():
        loader.folder = folder
        for entry in loader.index.values():
            if "safetensors_file" in entry:
                entry.pop("dtype", None)


def idle_hooks(model: nn.Module) -> dict[int, Any]:
    """A memo for `deepcopy`, which gives the copy hooks that do nothing."""
    if not is_dispatched(model):
        return {}
    from accelerate.hooks import ModelHook

    return {id(module._hf_hook): ModelHook() for module in model.modules() if _hooks(module)}


def _hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def _offloaded(module: nn.Module) -> Mapping[str, Tensor] | None:
    maps = (hook.weights_map for hook in _hooks(module) if getattr(hook, "offload", False))
    return next(maps, None)
