"""Everything that differs between the releases of transformers that we support (4.44 to 5.27)."""

import functools
import inspect
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor

from losscheck.errors import UsageError

# The layers whose whole state is one key and one value for each token.
_ATTENTION_LAYERS = frozenset({"full_attention", "sliding_attention", "chunked_attention"})
_ALWAYS_FLOAT32 = "_keep_in_fp32_modules_strict"
_POSITIONS_FROM_MASK = frozenset({"bloom", "mpt", "opt"})


@functools.cache
def transformers_version() -> tuple[int, int]:
    major, minor = metadata.version("transformers").split(".")[:2]  # an import takes seconds
    return int(major), int(minor)


# Older releases of GPT-2 return their cache as tuples, and the oldest accept nothing else.
GPT2_TAKES_CACHE_OBJECTS = transformers_version() >= (4, 57)
# Older releases round every weight to the one dtype that they are asked for.
LOADS_MIXED_DTYPES = transformers_version() >= (5, 0)


def dtype_keyword(dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The keyword that makes `from_pretrained` or `from_config` use `dtype`."""
    return {"dtype" if transformers_version() >= (4, 56) else "torch_dtype": dtype}


def loading_keywords(dtype: torch.dtype, quantisation: str | None) -> dict[str, Any]:
    """Those that make `from_pretrained` use `dtype`, fetch no kernels, and find every scale."""
    keywords: dict[str, Any] = dict(dtype_keyword(dtype))
    if transformers_version() >= (5, 0):
        keywords["use_kernels"] = False
        if quantisation == "fp8":  # with one scale for a whole weight, it has this other name
            keywords["key_mapping"] = {r"\.weight_scale$": ".weight_scale_inv"}
    return keywords


@contextmanager
def loading_in_float32(kind: type, names: Sequence[str]) -> Iterator[None]:
    """Keep `from_pretrained` from rounding the weights that end as these `names` do."""
    from unittest.mock import patch

    # A name's start changes as it loads, so only its last module is kept.
    endings = {re.sub(r".*\.(?=\D\w*(\.\d+)*\.\w+$)", "", name) for name in names}
    kept = [*endings, *(getattr(kind, _ALWAYS_FLOAT32, None) or ())]
    with patch.object(kind, _ALWAYS_FLOAT32, kept, create=True):
        yield


def stays_in_float32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether `from_pretrained` would leave this weight in float32, when asked for `dtype`."""
    lists = [_ALWAYS_FLOAT32, *(["_keep_in_fp32_modules"] if dtype == torch.float16 else [])]
    patterns = (pattern for each in lists for pattern in getattr(model, each, None) or ())
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def unmatched_weights(loaded: Any) -> list[str]:
    """What `load_adapter` found no place for, or lacked. Before release 5 it does not tell."""
    return sorted({*loaded.missing_keys, *loaded.unexpected_keys}) if loaded else []


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back the progress bars, advice and warnings of transformers and accelerate."""
    from transformers.utils import logging as theirs

    loggers = [theirs.get_logger(), logging.getLogger("accelerate")]
    levels, bars = [logger.level for logger in loggers], theirs.is_progress_bar_enabled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        theirs.disable_progress_bar()
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
            if bars:
                theirs.enable_progress_bar()


@functools.cache
def cache_keyword() -> str:
    """What this release calls the cache, both as an argument and as a field of the output."""
    from transformers.modeling_outputs import CausalLMOutputWithPast

    return "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


def logits_to_keep(model: Any, count: int) -> dict[str, int]:
    """The keyword that spares `model` all but its last `count` rows of logits, if it has one.

    Older models compute every row, so slice the result in any case.
    """
    named = _parameters(model.__class__.forward)
    return {name: count for name in ("logits_to_keep", "num_logits_to_keep") if name in named}


def takes_positions(model: Any) -> bool:
    """Whether to pass `position_ids`."""
    named = _parameters(model.__class__.forward)
    passes_everything_on = named.isdisjoint({"cache", "past_key_values"})
    return "position_ids" in named or passes_everything_on


def takes_padding(model: Any) -> bool:
    """Whether rows that are padded on the left can be given their own positions."""
    return takes_positions(model) or model.config.model_type in _POSITIONS_FROM_MASK


def context_length(model: Any) -> int | None:
    """How many positions `model` can read, if it has a limit."""
    return getattr(_text_config(model), "max_position_embeddings", None)


def vocabulary_size(model: Any) -> int:
    return _text_config(model).vocab_size


def has_router(model: Any) -> bool:
    """Whether it is a mixture of experts, where rounding can swap experts and make logits jump."""
    config = _text_config(model)
    sizes = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return any(np.max(getattr(config, name, None) or 0) > 1 for name in sizes)


def layer_types(model: Any) -> list[str]:
    config = _text_config(model)
    return getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers


def sliding_window(model: Any) -> int | None:
    """How many tokens the layers that `layer_types` calls sliding can see."""
    sliding = "sliding_attention" in layer_types(model)
    return _text_config(model).sliding_window if sliding else None


def is_hybrid(model: Any) -> bool:
    """Whether it has recurrent layers among those of attention, and one cache for both."""
    kinds = set(getattr(_text_config(model), "layer_types", None) or ())
    if kinds != {"linear_attention", "full_attention"}:
        return False
    from transformers import cache_utils

    return hasattr(cache_utils, "LinearAttentionLayer")


def states_of(cache: Any) -> list[tuple[Tensor, Tensor]]:
    """For each layer its keys and values, or the states of its convolution and its recurrence."""
    if not hasattr(cache, "layers"):
        return list(cache_to_tuples(cache))
    return [
        (_only(layer.conv_states), _only(layer.recurrent_states))
        if hasattr(layer, "conv_states")
        else (layer.keys, layer.values)
        for layer in cache.layers
    ]


def set_recurrent_states(cache: Any, layer: int, convolution: Tensor, recurrent: Tensor) -> None:
    cache.update_conv_state(convolution, layer)
    cache.update_recurrent_state(recurrent, layer)


def _only(states: Any) -> Tensor:
    return states[0] if isinstance(states, dict) else states


def new_cache(model: Any, rolls_back: bool = True) -> Any:
    """An empty cache; None for a model that makes its own tuples.

    It keeps every token even in sliding-window layers, where the mask alone applies the window.
    """
    config = _text_config(model)
    if not rolls_back and is_hybrid(model):
        return _dynamic_cache()(config=config)
    layers = getattr(config, "layer_types", None)
    # Before `layer_types`, a "hybrid" model's window was right only with its own static cache.
    fixed = layers is None and getattr(config, "cache_implementation", None) == "hybrid"
    if (
        fixed
        or getattr(type(model), "_is_stateful", False)
        or set(layers or ()) - _ATTENTION_LAYERS
    ):
        raise UsageError(
            f"{type(model).__name__} keeps a recurrent, compressed or fixed-size state, which "
            "cannot be rolled back; decode with your own function, or give a transcript"
        )
    return _dynamic_cache()() if getattr(type(model), "_supports_cache_class", True) else None


def crop_cache(cache: Any, count: int) -> Any:
    """The cache without its last `count` tokens. It may be changed in place."""
    if count == 0:  # older releases read crop(0) as "keep nothing"
        return cache
    if isinstance(cache, tuple | list):
        return map_cache(cache, lambda states: states[..., :-count, :])
    cache.crop(-count)
    return cache


def map_cache(cache: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The cache with `change` applied to its keys and values, each `[B, heads, T, width]`."""
    if isinstance(cache, tuple | list):
        return tuple(tuple(map(change, layer)) for layer in cache)
    if hasattr(cache, "layers"):
        for layer in cache.layers:
            if layer.keys is not None:
                layer.keys, layer.values = change(layer.keys), change(layer.values)
    else:
        cache.key_cache = list(map(change, cache.key_cache))
        cache.value_cache = list(map(change, cache.value_cache))
    return cache


def cache_from_tuples(model: Any, layers: Sequence[Sequence[Tensor]]) -> Any:
    """A cache of the model's own kind, from a (keys, values) pair for each layer."""
    if (cache := new_cache(model)) is None:
        return tuple(map(tuple, layers)) or None
    for index, (keys, values) in enumerate(layers):
        cache.update(keys, values, index)
    return cache


def cache_to_tuples(cache: Any) -> tuple[tuple[Tensor, Tensor], ...]:
    if hasattr(cache, "layers"):
        return tuple((layer.keys, layer.values) for layer in cache.layers)
    return tuple((keys, values) for keys, values in cache)


@functools.cache
def _dynamic_cache() -> Any:
    from transformers import DynamicCache

    return DynamicCache


@functools.cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _text_config(model: Any) -> Any:
    """The language model's part of a config, given a model or the config itself."""
    config = getattr(model, "config", model)
    return vars(config).get("text_config") or config
