"""Making lines with transformers, and auditing them."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import losscheck
from losscheck.transcript import Generation, write_transcript


def audit_lines(lines: Iterable[Generation], **options: Any) -> losscheck.Report:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "lines.jsonl")
        write_transcript(path, lines)
        return losscheck.audit(path, **options)


def generated(
    engine: Any, prompts: torch.Tensor, settings: dict[str, Any], length: int, **more: Any
) -> list[Generation]:
    """One batch of `generate`, with no EOS, and with each token's raw logprob."""
    result = engine.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=length,
        eos_token_id=None,
        return_dict_in_generate=True,
        output_logits=True,
        **({"do_sample": True, "top_k": 0} | settings if settings["temperature"] else {}),
        **more,
    )
    tokens = result.sequences[:, prompts.shape[1] :]
    logprobs = [
        logits.float().log_softmax(-1).gather(-1, chosen[:, None])
        for logits, chosen in zip(result.logits, tokens.T, strict=True)
    ]
    return [
        Generation(
            prompt_token_ids=prompt.tolist(),
            token_ids=new.tolist(),
            logprobs=listed.tolist(),
            settings=settings | {"eos_token_ids": [], "max_new_tokens": length},
        )
        for prompt, new, listed in zip(prompts, tokens, torch.cat(logprobs, 1), strict=True)
    ]
