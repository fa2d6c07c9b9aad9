"""LongRoPE, whose rotary factors are short or long by a rule that each engine sets for itself."""

from typing import Any

from losscheck.models.loading import ModelCopies
from losscheck.models.precision import light_copy


def short_length(config: Any) -> int | None:
    """The most tokens that transformers reads with the short factors. None if there is one set."""
    config = vars(config).get("text_config") or config
    rope = _parameters(config)
    if "long_factor" not in rope or rope["long_factor"] == rope.get("short_factor"):
        return None
    name = "original_max_position_embeddings"
    return rope.get(name) or getattr(config, name, None) or config.max_position_embeddings


def with_long_factors(model: ModelCopies) -> ModelCopies:
    """Copies that use the long factors at every length. They share the weights of `model`."""
    pinned = light_copy(model.precise)
    for config in (pinned.config, vars(pinned.config).get("text_config")):
        if "long_factor" in (rope := _parameters(config)):
            rope["short_factor"] = rope["long_factor"]
            if "long_mscale" in rope:
                rope["short_mscale"] = rope["long_mscale"]
            _rebuild_rotary_layers(pinned, config)
    copies = ModelCopies.of(pinned, model.tokenizer, model.name, model.loading)
    vars(copies).update(eos_token_ids=model.eos_token_ids)
    return copies


def _rebuild_rotary_layers(model: Any, config: Any) -> None:
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if hasattr(layer, "inv_freq") and getattr(layer, "config", None) is config:
                setattr(parent, name, type(layer)(config=config).to(model.device))
            elif hasattr(layer, "short_factor"):  # older releases of Phi-3 keep the factors here
                layer.short_factor = layer.long_factor


def _parameters(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
