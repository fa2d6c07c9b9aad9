"""Writing a checkpoint in one of the probes' architectures as a float32 GGUF file."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from losscheck.probes.circuits import Weights
from losscheck.probes.layout import Checkpoint, norm_offset

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
# llama.cpp's name for each field of a config that it reads as it is.
_INTEGERS = {
    "mtp_num_hidden_layers": "nextn_predict_layers",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "vocab_size": "vocab_size",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
# llama.cpp keeps an MTP head as one more layer.
_MTP_NAMES = {
    "mtp.layers.0": "model.layers.{}",
    "mtp.fc": "blk.{}.nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "blk.{}.nextn.enorm",
    "mtp.pre_fc_norm_hidden": "blk.{}.nextn.hnorm",
    "mtp.norm": "blk.{}.nextn.shared_head_norm",
}


def write_gguf(
    path: Path,
    checkpoint: Checkpoint,
    tokenizer: dict[str, Any],
    chat_template: str,
    pre_tokenizer: str = "gpt-2",
) -> None:
    """`tokenizer` is the tokenizer.json of a byte-level BPE."""
    config = checkpoint.config
    architecture = _ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _describe_model(writer, config)
    _describe_tokenizer(writer, tokenizer, config)
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_chat_template(chat_template)
    layers = config["num_hidden_layers"]
    blocks = layers + config.get("mtp_num_hidden_layers", 0)
    writer.add_block_count(blocks)
    names = gguf.get_tensor_name_map(architecture, blocks)
    for name, weight in _converted(checkpoint).items():
        for ours, theirs in _MTP_NAMES.items():
            name = name.replace(ours, theirs.format(layers))
        writer.add_tensor(names.get_name(name, (".weight", ".bias")) or name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _converted(checkpoint: Checkpoint) -> Weights:
    config, result = checkpoint.config, {}
    for name, weight in checkpoint.weights.items():
        if config["model_type"] == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head, and llama.cpp adjacent pairs.
            halves = weight.reshape(-1, 2, _head_size(config) // 2, weight.shape[-1])
            result[name] = halves.swapaxes(1, 2).reshape(weight.shape)
        elif ".experts.0." in name:
            experts = (name.replace("ts.0.", f"ts.{i}.") for i in range(config["num_experts"]))
            result[name.replace("ts.0.", "ts.")] = np.stack(
                [checkpoint.weights[e] for e in experts]
            )
        elif name.endswith("A_log"):
            result[name] = -np.exp(weight)
        elif name.endswith("dt_bias"):
            result[name.replace("dt_bias", "dt_proj.bias")] = weight
        elif name.endswith("conv1d.weight"):
            result[name] = weight[:, 0]
        elif ".experts." not in name:
            result[name] = weight + norm_offset(name, config)
    return result


def _head_size(config: dict[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _describe_model(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    for field, key in _INTEGERS.items():
        if field in config:
            writer.add_uint32(f"{writer.arch}.{key}", config[field])
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if heads := config.get("linear_num_value_heads"):
        writer.add_ssm_inner_size(heads * config["linear_value_head_dim"])
        writer.add_rope_dimension_sections([11, 11, 10, 0])  # text has one position in all three


def _describe_tokenizer(
    writer: gguf.GGUFWriter, tokenizer: dict[str, Any], config: dict[str, Any]
) -> None:
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
