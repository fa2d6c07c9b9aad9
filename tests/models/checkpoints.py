"""Tiny real checkpoints of the kinds that people serve."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from losscheck.models.loading import quiet_transformers
from losscheck.models.scoring import score
from tests.diagnose import lab

SEQUENCES = [(row[:3], row[3:]) for row in lab.prompts(3, 12)] + [([5], [6, 7])]
TEXT = lab.SIZES["llama"] | {
    "vocab_size": lab.VOCABULARY,
    "initializer_range": 0.12,
    "head_dim": 16,
}


def logits(model):
    return torch.cat([chunk.logits for chunk in score(model, SEQUENCES)])


@torch.no_grad()
def own_logits(model):
    """By the model's own forward pass, with no code of losscheck."""
    rows = (model(input_ids=torch.tensor([a + b])).logits[0, len(a) - 1 : -1] for a, b in SEQUENCES)
    return torch.cat(list(rows)).float()


def assert_same(model, expected):
    """To within the order of float32 sums. Rounding one weight to bfloat16 is 100 times that."""
    torch.testing.assert_close(logits(model), own_logits(expected), atol=1e-4, rtol=0)


def build(kind, loader="AutoModelForCausalLM", **fields):
    """In float32, with weights that bfloat16 holds exactly."""
    with torch.random.fork_rng(), quiet_transformers():
        torch.manual_seed(0)
        if kind in lab.SIZES:
            model = lab.build(kind)
        else:
            config = transformers.AutoConfig.for_model(kind, **fields)
            model = getattr(transformers, loader).from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    return model


def save(model, folder, change=lambda name, weight: {name: weight.bfloat16()}, **fields):
    """`change` gives what is stored for each weight, and `fields` go into the config."""
    lab.save(model, folder)
    stored = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        stored |= {key: value.contiguous().clone() for key, value in change(name, weight).items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, dtype="bfloat16", **fields)
    return str(folder)


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
