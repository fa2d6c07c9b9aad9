"""Reading a checkpoint's weights once, and building a model around them in any precision."""

import copy
import tempfile
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from losscheck.errors import UsageError
from losscheck.models import compat
from losscheck.models.checkpoints import Checkpoint
from losscheck.models.dispatched import read_as_stored, weights_of
from losscheck.models.placement import Memory
from losscheck.models.weights import in_memory, read_as

_DEQUANTISED = ("fp8", "mxfp4", "compressed-tensors")
_ADAPTER_WEIGHTS = "adapter_model.safetensors"


def read_weights(
    checkpoint: Checkpoint, config: Any, memory: Memory, device: torch.device, exact: bool = False
) -> dict[str, Tensor]:
    """Every weight under the model's name for it, in its stored precision, wherever it fits.

    Quantised weights become bfloat16, which holds MXFP4 exactly and rounds FP8 times its scale.
    With `exact` they become float32.
    """
    name, method = checkpoint.name, quantisation_of(config)
    if method not in (None, *_DEQUANTISED):
        raise UsageError(
            f"model {name!r} is quantised with {method}, and only {', '.join(_DEQUANTISED)} can be "
            "read. Give the model that it was made from, with --logit-tolerance"
        )
    skeleton = _skeleton(checkpoint, config, torch.bfloat16, constants=False)
    memory.require_a_fit(skeleton, device, name)  # before anything large is downloaded
    floats = checkpoint.floats()
    dtype = _commonest(floats)
    if method:
        dtype = torch.float32 if exact and method != "mxfp4" else torch.bfloat16
    others = [key for key, (own, _) in floats.items() if own != dtype]
    if others and not method and not compat.LOADS_MIXED_DTYPES:
        dtype = torch.float32
    rewritten = bool(method) or compat.has_router(config)  # experts are joined as they load
    places = memory.place(skeleton.to(dtype), device, name, rewritten)
    folder = tempfile.TemporaryDirectory(prefix="losscheck-") if "disk" in places.values() else None
    with compat.loading_in_float32(type(skeleton), others):
        model, loaded = checkpoint.load(
            _auto_class(config),
            config=_dequantising(config),
            use_safetensors=True,
            output_loading_info=True,
            device_map=places,
            offload_folder=folder and folder.name,
            **compat.loading_keywords(dtype, method),
        )
    if missing := sorted(loaded["missing_keys"]):
        raise UsageError(f"model {name!r} lacks {len(missing)} weights, such as {missing[0]}")
    read_as_stored(model, folder)
    # transformers applies an adapter that it finds beside the weights, which renames them.
    weights = {key.replace(".base_layer", ""): each for key, each in weights_of(model).items()}
    unused = (key for key in loaded["unexpected_keys"] if key.rpartition("_scale")[0] in weights)
    if scale := min(unused, default=None):
        raise UsageError(f"model {name!r} is quantised in a way that cannot be undone: see {scale}")
    return weights


def assemble(
    checkpoint: Checkpoint,
    config: Any,
    weights: dict[str, Tensor],
    dtype: torch.dtype,
    device: torch.device,
) -> Any:
    """The model as it would load in `dtype`, reading `weights` as it goes.

    It is built anew because some constants, such as Gemma's scale, are rounded as it is built.
    """
    model = _skeleton(checkpoint, config, dtype)
    state = {}
    for name, empty in model.state_dict(keep_vars=True).items():
        if name not in weights:
            raise UsageError(f"model {checkpoint.name!r} lacks the weight {name}")
        own = torch.float32 if compat.stays_in_float32(model, name, dtype) else empty.dtype
        state[name] = read_as(weights[name], own, device)
        if not isinstance(empty, nn.Parameter):
            state[name] = in_memory(state[name])
    model.load_state_dict(state, assign=True)
    return model.to(device)


def add_adapter(model: Any, adapter: Checkpoint) -> None:
    """Add a LoRA adapter beside the weights, as engines do. Merging it would round it away."""
    if not (path := adapter.file(_ADAPTER_WEIGHTS)):
        raise UsageError(
            f"the adapter {adapter.name} has no {_ADAPTER_WEIGHTS}, and only safetensors are read"
        )
    try:
        import peft  # noqa: F401
    except ImportError as error:
        raise UsageError("an adapter needs peft: pip install 'losscheck[adapters]'") from error
    with adapter.explaining():
        loaded = model.load_adapter(str(path.parent))
    if strays := compat.unmatched_weights(loaded):
        raise UsageError(f"the adapter {adapter.name} is not for this model: see {strays[0]}")
    model.eval().requires_grad_(False)


def quantisation_of(config: Any) -> str | None:
    stated = _quantisation(config)
    return str(stated.get("quant_method", "an unnamed method")) if stated else None


def _quantisation(config: Any) -> dict[str, Any]:
    parts = (config, vars(config).get("text_config"))
    return next(filter(None, (getattr(each, "quantization_config", None) for each in parts)), {})


def _dequantising(config: Any) -> Any:
    config = copy.deepcopy(config)
    if stated := _quantisation(config):
        stated["dequantize"] = True
    return config


def _skeleton(
    checkpoint: Checkpoint, config: Any, dtype: torch.dtype, constants: bool = True
) -> Any:
    """The model with weights that take no memory."""
    import transformers
    from accelerate import init_empty_weights

    config = copy.deepcopy(config)
    for part in filter(None, (config, vars(config).get("text_config"))):
        vars(part).pop("quantization_config", None)
    options = {"trust_remote_code": checkpoint.trust_remote_code, **compat.dtype_keyword(dtype)}
    with checkpoint.explaining():
        with init_empty_weights(include_buffers=not constants), torch.random.fork_rng(devices=()):
            model = getattr(transformers, _auto_class(config)).from_config(config, **options)
        model.tie_weights()
    return model.eval().requires_grad_(False)


def _auto_class(config: Any) -> str:
    """A vision-language wrapper, given only text, is its language model."""
    import transformers

    causal, wrapper = "AutoModelForCausalLM", "AutoModelForImageTextToText"
    own = getattr(config, "auto_map", None) or {}
    if causal in own or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return causal
    wrappers = getattr(transformers, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", ())
    return wrapper if wrapper in own or type(config) in wrappers else causal


def _commonest(floats: dict[str, tuple[torch.dtype, int]]) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter()
    for dtype, size in floats.values():
        counts[dtype] += size
    return max(counts, key=counts.__getitem__, default=torch.float32)
