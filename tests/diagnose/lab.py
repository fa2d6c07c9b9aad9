"""Small random models, decoders that share no code with losscheck, and the command line."""

import functools
import json

import torch
import transformers
from typer.testing import CliRunner

from losscheck.cli.main import app
from losscheck.models.loading import quiet_transformers

VOCABULARY, EOS = 200, 0
_ROTARY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SIZES = {
    "llama": _ROTARY,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
    "gemma2": _ROTARY | {"head_dim": 16, "final_logit_softcapping": 6.0},
    "cohere": _ROTARY | {"logit_scale": 0.3},
    "mixtral": _ROTARY | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _ROTARY
    | {"num_hidden_layers": 4, "head_dim": 16, "moe_intermediate_size": 32}
    | {"num_experts": 16, "num_experts_per_tok": 2, "norm_topk_prob": True},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 2},
}


def build(kind="llama", *, vocabulary=VOCABULARY, spread=0.12, noise=0.0, seed=0):
    """A model whose logits have a deviation of about 3. `noise` makes a draft for it."""
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=vocabulary,
        max_position_embeddings=256,
        initializer_range=spread,
        tie_word_embeddings=False,
        **{"bos_token_id": None, "eos_token_id": EOS, "pad_token_id": None} | SIZES[kind],
    )
    with torch.random.fork_rng(), quiet_transformers():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        head = model.get_output_embeddings().weight
        head.copy_(3 * (head + noise * spread * torch.randn_like(head)))
    return model


def save(model, folder):
    with quiet_transformers():
        model.save_pretrained(folder)
    return str(folder)


@functools.cache
def target():
    return build()


def prompts(count, length=5):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(1, VOCABULARY, (count, length), generator=generator).tolist()


def decode(model, rows, budget, choose=lambda logits, index, so_far: logits.argmax(1)):
    """Transcript lines, made with no cache. `choose` picks each row's token."""
    ids = torch.tensor(rows)
    for index in range(budget):
        logits = model(input_ids=ids, use_cache=False).logits[:, -1].float()
        ids = torch.cat([ids, choose(logits, index, ids)[:, None]], 1)
    settings = {"temperature": 0, "max_new_tokens": budget}
    return [
        {"prompt_token_ids": prompt, "token_ids": whole[len(prompt) :], "settings": dict(settings)}
        for prompt, whole in zip(rows, ids.tolist(), strict=True)
    ]


def straying(gaps):
    """A `choose` that at each index given takes the best token that is at least that far down."""

    def choose(logits, index, so_far):
        low = logits.amax(1, keepdim=True) - logits >= gaps.get(index, 0)
        return logits.masked_fill(~low, -torch.inf).argmax(1)

    return choose


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def run(*words):
    """The result of `losscheck diagnose`, with the JSON report as `.report` if there is one."""
    result = CliRunner().invoke(app, ["diagnose", *map(str, words), "--json", "-"])
    result.report = json.loads(result.stdout) if result.stdout.strip() else None
    return result


def verdicts(report):
    return {f"{one['check']}[{one['scenario']}]": one["verdict"] for one in report["findings"]}


def causes(report):
    return [(one["index"], one["cause"], one["side_at_fault"]) for one in report["divergences"]]


def assert_refused(result, *phrases):
    assert result.exit_code == 2, result.stderr
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert "unexpected" not in line
    assert all(phrase in line for phrase in phrases), line
