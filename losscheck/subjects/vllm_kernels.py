"""vLLM's own rejection and rank kernels, as subjects for `check_verifier` and `check_ranks`.

They run on a GPU as they are. Without one, set TRITON_INTERPRET=1 and an empty
CUDA_VISIBLE_DEVICES before vLLM is imported. Bind the keyword-only options with
`functools.partial`.
"""

import importlib
import os
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Generator, Tensor

from losscheck.errors import UsageError
from losscheck.reference.sampling import draw

_REJECTION = "v1.worker.gpu.spec_decode.rejection_sampler_utils"  # from release 0.33
_LEGACY_REJECTION = "v1.sample.rejection_sampler"  # up to release 0.33


def vllm_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"vllm.{name}")
    except ImportError as error:
        raise UsageError(f"this needs a release of vLLM that has vllm.{name}: {error}") from error


def verify(
    draft_tokens: Tensor,
    draft_logits: Tensor | None,
    target_logits: Tensor,
    draft_lengths: Tensor,
    generator: Generator,
    device: torch.device,
    *,
    greedy: bool = False,
    block: bool = False,
    synthetic_rate: float | None = None,
) -> Tensor:
    """The kernel that hashes a seed for each row. Bind `draft_logits=None` for fixed drafts.

    `greedy` runs it at temperature 0. `block` is block verification. `synthetic_rate` accepts
    drafts at that rate whatever they are, which is lossy by design.
    """
    kernels = vllm_module(_REJECTION)
    rows, steps = draft_tokens.shape
    slots = torch.arange(steps + 1, device=device)
    used = slots <= draft_lengths[:, None]
    owners, places = (part.int().contiguous() for part in used.nonzero().unbind(-1))
    # Each row of logits is paired with the token that was fed in, so drafts sit one slot late.
    fed = torch.nn.functional.pad(draft_tokens, (1, 0))[used]
    drafts: Any = None if draft_logits is None else draft_logits.contiguous()
    if drafts is not None and hasattr(kernels, "DraftLogitsCache"):
        drafts = SimpleNamespace(values=drafts, row_mapping=None)
    if os.environ.get("TRITON_INTERPRET") == "1":
        _give_the_interpreter_log1p(kernels)
    sampled, counts = kernels.rejection_sample(
        target_logits[used],
        drafts,
        fed,
        torch.nn.functional.pad(used.sum(-1).cumsum(0), (1, 0)).int(),
        places.long(),
        torch.arange(rows, dtype=torch.int32, device=device),
        owners,
        places,
        torch.full((rows,), 0.0 if greedy else 1.0, device=device),
        torch.randint(2**62, (rows,), generator=generator, device=device),
        steps,
        synthetic_conditional_rates=_rates(synthetic_rate, steps, device),
        use_block_verification=block,
    )
    return sampled.masked_fill(slots >= counts[:, None], -1)  # the rest was never written


def verify_legacy(
    draft_tokens: Tensor,
    draft_probs: Tensor | None,
    target_logits: Tensor,
    draft_lengths: Tensor,
    generator: Generator,
    device: torch.device,
    *,
    greedy: bool = False,
    synthetic_rate: float | None = None,
) -> Tensor:
    """The kernel that draws from torch's global generator, and is handed its bonus token."""
    rows, steps = draft_tokens.shape
    used = torch.arange(steps, device=device) < draft_lengths[:, None]
    last = target_logits[torch.arange(rows, device=device), draft_lengths]
    bonus = last.argmax(-1) if greedy else draw(last.float().softmax(-1), generator)
    sampling = SimpleNamespace(
        all_greedy=greedy,
        all_random=not greedy,
        temperature=torch.full((rows,), 0.0 if greedy else 1.0, device=device),
        generators={},
    )
    return vllm_module(_LEGACY_REJECTION).rejection_sample(
        draft_tokens[used].int(),
        draft_lengths.tolist(),
        steps,
        draft_lengths.cumsum(0).int(),
        None if draft_probs is None else draft_probs[used],
        target_logits[:, :steps][used],
        bonus.int().view(rows, 1),
        sampling,
        synthetic_mode=synthetic_rate is not None,
        synthetic_conditional_rates=_rates(synthetic_rate, steps, device),
    )


def rank(logprobs: Tensor, token_ids: Tensor, device: torch.device) -> Tensor:
    """The rank as the kernel counts it."""
    return _scores(logprobs.to(device), token_ids, 0).selected_token_ranks


def reported_rank(
    logprobs: Tensor, token_ids: Tensor, device: torch.device, *, alternatives: int = 5
) -> list[int]:
    """The rank as a caller sees it, who asked for this many alternatives."""
    count = min(alternatives, logprobs.shape[-1])
    scores = _scores(logprobs.to(device), token_ids, count)
    parts = scores.logprob_token_ids, scores.logprobs, scores.selected_token_ranks
    entries: list[dict[int, Any]] = []
    for ids, values, counted in zip(*(part.tolist() for part in parts), strict=True):
        append = vllm_module("logprobs").append_logprobs_for_next_position
        append(entries, ids, values, [None] * len(ids), counted, count)
    return [entry[token].rank for entry, token in zip(entries, token_ids.tolist(), strict=True)]


def _scores(logprobs: Tensor, token_ids: Tensor, alternatives: int) -> Any:
    kernels = vllm_module("v1.worker.gpu.sample.logprob")
    return kernels.compute_topk_scores(logprobs, alternatives, token_ids, logits_mode=True)


def _rates(rate: float | None, steps: int, device: torch.device) -> Tensor | None:
    return None if rate is None else torch.full((steps,), rate, device=device)


def _give_the_interpreter_log1p(kernels: Any) -> None:
    """The interpreter has no libdevice, whose log1p the residual needs."""
    kernels.tldevice = SimpleNamespace(log1p=lambda x: kernels.tl.log(1 + x))
