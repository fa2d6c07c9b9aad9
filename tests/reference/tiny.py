"""Tiny random models of several architectures, and what they give without any cache."""

import functools

import torch
import transformers

from losscheck.settings import probabilities

CONTEXT = 24
_ROTARY = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
ARCHITECTURES = {
    "absolute": ("gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "rotary": ("llama", _ROTARY),
    "sliding": ("mistral", _ROTARY | {"sliding_window": 4}),
    "alibi": ("bloom", {"hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "cacheless": ("openai-gpt", {"n_embd": 16, "n_layer": 1, "n_head": 2}),
    "unpaddable": ("bart", {"d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 16}),
    "recurrent": ("mamba", {"hidden_size": 8, "num_hidden_layers": 1, "state_size": 2}),
}


@functools.cache
def tiny(architecture, vocabulary=7, *, noise=0.0, context=CONTEXT):
    """`noise` makes a draft for the model without it."""
    kind, sizes = ARCHITECTURES[architecture]
    special = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=vocabulary, max_position_embeddings=context, **sizes, **special
    )
    with torch.random.fork_rng():
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for index, weight in enumerate(model.requires_grad_(False).parameters()):
        if weight.ndim == 2:
            generator = torch.Generator().manual_seed(index)
            base, shift = torch.randn(2, 64, 64, generator=generator)
            weight.copy_((0.4 * (base + noise * shift))[: len(weight), : weight.shape[-1]])
    return model


def uncached_logits(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def next_probs(model, prompt, output, settings):
    return probabilities(uncached_logits(model, prompt + output)[-1], settings, [(prompt, output)])


def distribution_of(model, prompt, settings, budget, output=()):
    """The probability of every whole output."""
    if len(output) == budget or settings.ends(output):
        return {output: 1.0}
    return {
        whole: p * rest
        for token, p in enumerate(next_probs(model, prompt, list(output), settings).tolist())
        if p > 0
        for whole, rest in distribution_of(
            model, prompt, settings, budget, (*output, token)
        ).items()
    }


def greedy_output(model, prompt, settings, budget):
    (output,) = distribution_of(model, prompt, settings, budget)
    return list(output)
