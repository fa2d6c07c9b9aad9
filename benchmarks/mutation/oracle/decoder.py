"""Inputs for a batched decoder, on small random models of transformers' own, not on the toys."""

import random
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.mutation.mutants import Copy
from benchmarks.mutation.oracle.cases import Case, as_table

_VOCABULARY = 12
_GREEDY = {
    "plain": {},
    "bias": {"logit_bias": {0: 0.7, 5: -1.0, 11: 0.4}},
    "repetition": {"repetition_penalty": 1.6},
    "repetition under 1": {"repetition_penalty": 0.7},
    "presence": {"presence_penalty": 0.8},
    "frequency": {"frequency_penalty": 0.5},
    "penalties": {"repetition_penalty": 2.0, "presence_penalty": -0.5, "frequency_penalty": 0.4},
    "eos": {"eos_token_ids": [1, 3, 7, 8], "min_new_tokens": 2},
    "stops": {"stop_sequences": [[a, (5 * a + b) % 12] for a in range(12) for b in range(4)]},
}
_SAMPLED = (
    *({}, {"temperature": 0.5}, {"top_k": 1}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3}),
    {"temperature": 1.5, "top_k": 11, "eos_token_ids": [2, 4], "min_new_tokens": 1},
)


def cases() -> list[Case]:
    target, draft, short = _model(0.0), _model(0.5), _model(0.5, positions=6)
    rng = random.Random(0)

    def prompts(*lengths: int) -> list[list[int]]:
        return [rng.choices(range(_VOCABULARY), k=length) for length in lengths]

    def greedy(
        name: str, given: list[list[int]], budget: int, drafts: int, **settings: Any
    ) -> Case:
        run = partial(_decode, target, draft, given, budget, drafts, settings | {"temperature": 0})
        return Case(f"greedy, {name}", run)

    ragged = prompts(*[1, 2, 3, 5, 9] * 8)
    sampled = partial(_sample, target, draft)
    return [
        greedy("one row", prompts(1), 12, 2),
        greedy("two rows", prompts(2, 6), 14, 4),
        greedy("equal rows", prompts(3, 3, 3), 8, 1),
        greedy("no drafts", prompts(2, 4), 3, 0),
        greedy("one token", prompts(1, 4), 1, 3),
        greedy("long", prompts(270, 40), 6, 2),
        *(greedy(name, ragged, 5, 1, **settings) for name, settings in _GREEDY.items()),
        *(Case(f"sampled {s}", partial(sampled, 3, 1, s), (100, 2000)) for s in _SAMPLED),
        Case("sampled, three drafts", partial(sampled, 6, 3, {}), (100, 2000)),
        Case("a draft's context ends", partial(_sample, target, short, 5, 2, {}), (100, 2000)),
        Case("seeds", partial(_seeds, target, draft)),
    ]


def _model(noise: float, positions: int = 300) -> Any:
    """With `noise`, a draft for the one without."""
    size = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": positions}
    plain = {"tie_word_embeddings": False, "bos_token_id": None, "eos_token_id": None}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=_VOCABULARY, **size, **plain))
    for index, (name, weight) in enumerate(model.named_parameters()):
        if weight.ndim == 2:
            first, second = np.random.default_rng(index).normal(0, 0.35, (2, 300, weight.shape[1]))
            values = first + noise * second * ("lm_head" in name)
            weight.data = torch.tensor(values[: len(weight)], dtype=torch.float32)
    return model.eval().requires_grad_(False)


def _decode(
    target: Any,
    draft: Any,
    prompts: list[list[int]],
    budget: int,
    drafts: int,
    settings: dict[str, Any],
    copy: Copy,
    _: int = 1,
) -> np.ndarray:
    torch.manual_seed(0)
    decode = copy("reference.decoders").decode_batch
    return as_table(
        decode(target, draft, prompts, budget, drafts, **{"seed": 4} | settings), budget
    )


def _sample(
    target: Any, draft: Any, budget: int, drafts: int, settings: Any, copy: Copy, rows: int
) -> np.ndarray:
    prompts = [[3, 1], [7, 7, 0, 9]] * (rows // 2)
    tokens = _decode(target, draft, prompts, budget, drafts, settings, copy)
    before = np.column_stack([np.arange(len(tokens)) % 2, tokens[:, :-1]])
    return np.hstack([tokens, before * 100 + tokens])


def _seeds(target: Any, draft: Any, copy: Copy, _: int) -> np.ndarray:
    """Which calls repeat each other."""
    torch.manual_seed(0)
    decode = partial(copy("reference.decoders").decode_batch, target, draft, [[1]] * 32, 1)
    outputs = [decode(seed=seed) for seed in (0, 0, 1, 2, 3, 67, 129, 2**31 - 2, None, None)]
    return np.array([outputs.index(each) for each in outputs])
