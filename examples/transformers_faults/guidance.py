"""`guidance_scale` with an assistant or prompt lookup does not match plain decoding.

The guidance processor keeps an unconditional context of its own, and appends one token to it on
each call. Speculation also calls it for drafts, and nothing removes those tokens again. The same
processor with its context rebuilt on each call cures the fault, which confirms the cause.
"""

from functools import partial

import torch
from transformers import UnbatchedClassifierFreeGuidanceLogitsProcessor as Guidance

import losscheck
from losscheck.subjects.transformers_generate import assisted, plain, prompt_lookup

SCALE = 2.0


def rebuilt_guidance(target, prompt):
    def processor(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        unconditional = input_ids[:, len(prompt) - 1 :]
        return Guidance(SCALE, target, unconditional)(input_ids, scores)

    return [processor]


faulty = partial(assisted, guidance_scale=SCALE)
faulty_lookup = partial(prompt_lookup, guidance_scale=SCALE)


def cured(target, draft, prompt, max_new_tokens, temperature):
    options = {"temperature": temperature, "logits_processor": rebuilt_guidance(target, prompt)}
    return assisted(target, draft, prompt, max_new_tokens, **options)


def cured_lookup(target, prompt, max_new_tokens, temperature):
    options = {"temperature": temperature, "logits_processor": rebuilt_guidance(target, prompt)}
    return prompt_lookup(target, prompt, max_new_tokens, **options)


def check(subject, only="distribution[plain]"):
    """losscheck does not know this processor, so it judges against plain guided decoding."""
    baseline = partial(plain, guidance_scale=SCALE)
    return losscheck.check_decoder(subject, baseline=baseline, only=only)


if __name__ == "__main__":
    print(*map(check, (faulty, faulty_lookup, cured, cured_lookup)), sep="\n\n")
