"""A small mixture of experts whose routing is fragile, and a bfloat16 engine that serves it."""

import copy
import functools

import torch

from losscheck.models.loading import ModelCopies
from losscheck.transcript import Generation
from tests.diagnose import lab


@functools.cache
def copies(seed=0):
    return ModelCopies.of(lab.build("qwen3_moe", seed=seed))


@functools.cache
def served(seed=0, rows=100, budget=40, wrong=0.0, window=0.0):
    """Greedy lines with top logprobs, from eager attention and a cache.

    A share `wrong` of the tokens are unverified drafts, and a runner-up within `window` is taken.
    """
    engine = copy.deepcopy(copies(seed).precise).to(torch.bfloat16)
    engine.config._attn_implementation = "eager"
    generator = torch.Generator().manual_seed(seed)
    prompts = lab.prompts(rows)
    ids, cache, steps = torch.tensor(prompts), {}, []
    for _ in range(budget):
        output = engine(input_ids=ids, use_cache=True, **cache)
        cache = {name: value for name, value in output.items() if name != "logits"}
        logprobs = output.logits[:, -1].float().log_softmax(-1)
        values, best = logprobs.topk(5)
        place = (values[:, 0] - values[:, 1] < window).long()
        place[torch.rand(rows, generator=generator) < wrong] = 4
        ids = best.gather(1, place[:, None])
        steps.append((ids[:, 0].tolist(), best.tolist(), values.tolist()))
    lines = []
    for row, prompt in enumerate(prompts):
        tokens = [chosen[row] for chosen, _, _ in steps]
        lists = [dict(zip(best[row], values[row], strict=True)) for _, best, values in steps]
        lines.append(
            Generation(
                prompt_token_ids=prompt,
                token_ids=tokens,
                logprobs=[listed[token] for listed, token in zip(lists, tokens, strict=True)],
                top_logprobs=lists,
                settings={"temperature": 0},
            )
        )
    return lines
