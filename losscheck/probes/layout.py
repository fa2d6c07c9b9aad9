"""A checkpoint as plain data: a transformers config, and weights under its names."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from losscheck.probes import circuits
from losscheck.probes.circuits import HEAD_SIZE, HEADS, RMS, WIDTH, Attention, Weights
from losscheck.probes.tokens import EOS_ID, VOCABULARY_SIZE

# These architectures store a norm's weight less 1.
OFFSET_NORMS = ("gemma3_text", "qwen3_5_text")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    config: dict[str, Any]
    weights: Weights


def stored(weights: Weights, config: dict[str, Any]) -> Weights:
    """As the architecture keeps them, rounded to bfloat16's 8 bits on a grid that float16 has."""
    result = {}
    for name, weight in weights.items():
        fraction, exponent = np.frexp(weight - norm_offset(name, config))
        rounded = np.round(np.ldexp(np.round(fraction * 256) / 256, exponent) * 2**14) / 2**14
        result[name] = np.ascontiguousarray(rounded + 0.0, dtype=np.float32)  # no negative zero
    return result


def norm_offset(name: str, config: dict[str, Any]) -> int:
    """What the architecture adds to the stored tensor before it uses it."""
    return int(config["model_type"] in OFFSET_NORMS and "norm" in name and "linear_" not in name)


def config_of(architecture: str, model_type: str, layers: int) -> dict[str, Any]:
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": WIDTH,
        "intermediate_size": circuits.MLP_WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 1,
        "head_dim": HEAD_SIZE,
        "hidden_act": "silu",
        "max_position_embeddings": circuits.CONTEXT_LENGTH,
        "rms_norm_eps": 1e-6,
        "rope_theta": circuits.ROPE_THETA,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "bos_token_id": EOS_ID,
        "eos_token_id": EOS_ID,
        "pad_token_id": None,
        "torch_dtype": "float32",
    }


def under(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}


def norms(*names: str) -> Weights:
    return {f"{name}.weight": np.full(WIDTH, RMS) for name in names}


def self_attention(layer: Attention, *, qk_norm: bool, gated: bool = False) -> Weights:
    """Without norms on queries and keys, the projections hold the gains."""
    query, key, output, gains = layer.query, layer.key, layer.output, {}
    if qk_norm:
        gains = {"q_norm": layer.query_gain, "k_norm": layer.key_gain}
    else:
        query, key = query * layer.query_gain[:, None], key * layer.key_gain[:, None]
    if gated:  # each head's query is followed by its gate, and sigmoid(0) halves the output
        query, output = np.concatenate([query, np.zeros_like(query)], 1), 2 * output
    tensors = {
        "q_proj": query.reshape(-1, WIDTH),
        "k_proj": key,
        "v_proj": layer.value,
        "o_proj": output.reshape(WIDTH, -1),
    }
    return {f"self_attn.{name}.weight": tensor for name, tensor in (tensors | gains).items()}


def block(mixer: Weights, mlp: Weights) -> Weights:
    return mixer | under("mlp", mlp) | norms("input_layernorm", "post_attention_layernorm")
