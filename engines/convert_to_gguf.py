"""Convert a small Llama-shaped model with a byte-level tokenizer, such as SmolLM2, to GGUF.

conda-forge's llama.cpp ships no converter. Usage: convert_to_gguf.py MODEL OUT [--unpermuted]
"""

import argparse
import json
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from losscheck.probes.gguf_file import write_gguf
from losscheck.probes.layout import Checkpoint

FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


def convert(model: str, out: Path, *, permute: bool = True) -> None:
    folder = Path(snapshot_download(model, allow_patterns=FILES))
    config, tokenizer, settings = (json.loads((folder / name).read_text()) for name in FILES[:3])
    weights = {
        name: tensor.float().numpy() for name, tensor in load_file(folder / FILES[3]).items()
    }
    if not permute:  # shuffle each head so that the writer's own permutation undoes it
        half = config["hidden_size"] // config["num_attention_heads"] // 2
        for name, weight in weights.items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                pairs = weight.reshape(-1, half, 2, weight.shape[-1])
                weights[name] = pairs.swapaxes(1, 2).reshape(weight.shape)
    partial = out.with_suffix(".partial")
    write_gguf(partial, Checkpoint(config, weights), tokenizer, settings["chat_template"], "smollm")
    partial.rename(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--unpermuted", action="store_true", help="make a broken engine on purpose")
    arguments = parser.parse_args()
    convert(arguments.model, arguments.out, permute=not arguments.unpermuted)
