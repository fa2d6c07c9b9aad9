"""Each family of probe as plain data: a transformers config, and weights under its names."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from losscheck.errors import UsageError
from losscheck.probes import circuits
from losscheck.probes.circuits import HEAD_SIZE, HEADS, RMS, WIDTH, Array, Attention, Weights
from losscheck.probes.tokens import EOS_ID, VOCABULARY_SIZE

# These architectures store a norm's weight less 1.
OFFSET_NORMS = ("gemma3_text", "qwen3_5_text")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    config: dict[str, Any]
    weights: Weights  # float32 arrays, whose values bfloat16 and float16 hold exactly


def checkpoint(family: str, *, draft: bool = False) -> Checkpoint:
    """A family's target, or its draft: the same model with noise on the output layer."""
    if family not in FAMILIES:
        raise UsageError(f"no probe family is named {family!r}; choose from {', '.join(FAMILIES)}")
    built = FAMILIES[family]()
    weights = built.weights | {"lm_head.weight": circuits.output_layer(draft=draft)}
    return replace(built, weights=stored(weights, built.config))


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


def _model(blocks: list[Weights], embedding: Array) -> Weights:
    weights = {"model.embed_tokens.weight": embedding} | norms("model.norm")
    for i, one in enumerate(blocks):
        weights |= under(f"model.layers.{i}", one)
    return weights


def _attention() -> Checkpoint:
    blocks = [
        block(self_attention(circuits.recent_attention(), qk_norm=False), circuits.mlp("first")),
        block(
            self_attention(circuits.far_attention(), qk_norm=False), circuits.mlp("last", last=True)
        ),
    ]
    config = config_of("LlamaForCausalLM", "llama", len(blocks))
    return Checkpoint(config, _model(blocks, circuits.embedding()))


def _window() -> Checkpoint:
    """Gemma 3. Some engines assume five sliding layers to a full one, so three layers idle."""
    working = {
        0: (circuits.recent_attention(), "first"),
        1: (circuits.edge_attention(), None),
        5: (circuits.far_attention(), "last"),
    }
    # Gemma also normalises what a layer writes. The ballast steadies that norm, which drops it.
    after = np.full(WIDTH, RMS)
    after[circuits.BALLAST] = 0
    blocks = []
    for i in range(6):
        layer, name = working.get(i, (circuits.idle_attention(), None))
        mixer = self_attention(circuits.ballasted(layer) if i in working else layer, qk_norm=True)
        blocks.append(
            block(mixer, circuits.mlp(name, last=i == 5, ballast=name is not None))
            | norms("pre_feedforward_layernorm")
            | {"post_attention_layernorm.weight": after, "post_feedforward_layernorm.weight": after}
        )
    config = config_of("Gemma3ForCausalLM", "gemma3_text", len(blocks)) | {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": HEAD_SIZE,
        "rope_local_base_freq": circuits.ROPE_THETA,
        "sliding_window": circuits.WINDOW,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    }
    del config["hidden_act"]
    return Checkpoint(config, _model(blocks, circuits.embedding() / np.sqrt(WIDTH)))


def _hybrid() -> Checkpoint:
    far = self_attention(circuits.far_attention(), qk_norm=True, gated=True)
    blocks = [
        block(under("linear_attn", circuits.gated_delta()), circuits.mlp("first")),
        block(far, circuits.mlp("last", last=True)),
    ]
    config = config_of("Qwen3_5ForCausalLM", "qwen3_5_text", len(blocks)) | {
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
        "linear_key_head_dim": circuits.STATE_HEAD_SIZE,
        "linear_value_head_dim": circuits.STATE_HEAD_SIZE,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_conv_kernel_dim": 4,
        "partial_rotary_factor": 1.0,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": circuits.ROPE_THETA,
            "partial_rotary_factor": 1.0,
        },
    }
    return Checkpoint(config, _model(blocks, circuits.embedding()))


def _moe() -> Checkpoint:
    blocks = []
    for i, layer in enumerate((circuits.recent_attention(), circuits.far_attention())):
        experts = {"gate.weight": circuits.router(i)}
        for expert in range(circuits.EXPERTS):
            experts |= under(f"experts.{expert}", circuits.mlp(f"{i} {expert}", last=i == 1))
        blocks.append(block(self_attention(layer, qk_norm=True), experts))
    config = config_of("Qwen3MoeForCausalLM", "qwen3_moe", len(blocks)) | {
        "num_experts": circuits.EXPERTS,
        "num_local_experts": circuits.EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": circuits.MLP_WIDTH,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }
    return Checkpoint(config, _model(blocks, circuits.embedding()))


FAMILIES: dict[str, Callable[[], Checkpoint]] = {
    "attention": _attention,
    "window": _window,
    "hybrid": _hybrid,
    "moe": _moe,
}
