"""The families of probe: the same circuits, in each architecture."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from losscheck.errors import UsageError
from losscheck.probes import circuits
from losscheck.probes.circuits import HEAD_SIZE, RMS, WIDTH, Array, Weights
from losscheck.probes.heads import mtp_head
from losscheck.probes.layout import (
    Checkpoint,
    block,
    config_of,
    norms,
    self_attention,
    stored,
    under,
)


def checkpoint(family: str, *, draft: bool = False, window: int = circuits.WINDOW) -> Checkpoint:
    """A family's target, or its draft: the same model with noise on the output layer."""
    if family not in FAMILIES:
        raise UsageError(f"no probe family is named {family!r}; choose from {', '.join(FAMILIES)}")
    built = _window(window) if family == "window" else FAMILIES[family]()
    weights = built.weights | {"lm_head.weight": circuits.output_layer(draft=draft)}
    return replace(built, weights=stored(weights, built.config))


def _model(blocks: list[Weights], embedding: Array) -> Weights:
    weights = {"model.embed_tokens.weight": embedding} | norms("model.norm")
    for i, one in enumerate(blocks):
        weights |= under(f"model.layers.{i}", one)
    return weights


def _attention(layers: int = 2) -> Checkpoint:
    blocks = [
        block(self_attention(circuits.recent_attention(), qk_norm=False), circuits.mlp("first")),
        block(
            self_attention(circuits.far_attention(), qk_norm=False), circuits.mlp("last", last=True)
        ),
    ]
    idle = block(self_attention(circuits.idle_attention(), qk_norm=False), circuits.mlp())
    blocks += [idle] * (layers - len(blocks))
    config = config_of("LlamaForCausalLM", "llama", len(blocks))
    return Checkpoint(config, _model(blocks, circuits.embedding()))


def _window(window: int = circuits.WINDOW) -> Checkpoint:
    """Gemma 3. Some engines assume five sliding layers to a full one, so three layers idle."""
    working = {
        0: (circuits.recent_attention(), ["first"]),
        1: (circuits.edge_attention(window), []),
        5: (circuits.far_attention(), ["last"]),
    }
    # Gemma also normalises what a layer writes. The ballast steadies that norm, which drops it.
    after = np.full(WIDTH, RMS)
    after[circuits.BALLAST] = 0
    blocks = []
    for i in range(6):
        layer, names = working.get(i, (circuits.idle_attention(), []))
        mixer = self_attention(circuits.ballasted(layer) if i in working else layer, qk_norm=True)
        blocks.append(
            block(mixer, circuits.mlp(*names, last=i == 5, ballast=bool(names)))
            | norms("pre_feedforward_layernorm")
            | {"post_attention_layernorm.weight": after, "post_feedforward_layernorm.weight": after}
        )
    config = config_of("Gemma3ForCausalLM", "gemma3_text", len(blocks)) | {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": HEAD_SIZE,
        "rope_local_base_freq": circuits.ROPE_THETA,
        "sliding_window": window,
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
        "mtp_num_hidden_layers": 1,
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
    return Checkpoint(config, _model(blocks, circuits.embedding()) | mtp_head())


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
    # Engines feed an EAGLE-3 head from layers 2, L/2 and L-3 of L, which needs 8 to be in order.
    "eagle3": lambda: _attention(layers=8),
}
