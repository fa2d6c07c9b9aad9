"""Lossless verifiers for a chain of drafts.

Each takes `draft_tokens [B,K]`, the target's rows p as `target_probs [B,K+1,V]`, and the rows q
that the drafts were drawn from as `draft_probs [B,K,V]`, or None if they were chosen without
chance. Row b holds `draft_lengths[b]` drafts; whatever follows them is ignored. Each returns
`[B,K+1]`: the accepted drafts, one more token, then -1. None of them waits for the device.
"""

import torch
from torch import Generator, Tensor

from losscheck.errors import UsageError
from losscheck.reference.sampling import NO_TOKEN, best, draw


def verify(
    draft_tokens: Tensor,
    target_probs: Tensor,
    draft_probs: Tensor | None = None,
    draft_lengths: Tensor | None = None,
    generator: Generator | None = None,
    greedy: bool = False,
) -> Tensor:
    """Speculative sampling (Leviathan et al., arXiv 2211.17192; Chen et al., arXiv 2302.01318)."""
    if greedy or draft_tokens.shape[-1] == 0:
        return verify_sample_and_match(
            draft_tokens, target_probs, draft_probs, draft_lengths, generator, greedy
        )
    x, p, q = prepare(draft_tokens, target_probs, draft_probs, draft_lengths)

    # Accept each draft with probability min(1, p(x) / q(x)), up to the first rejection.
    u = torch.rand(x.shape, generator=generator, dtype=p.dtype, device=p.device)
    accepted = u < chance(p, x) if q is None else u * chance(q, x) < chance(p, x)
    n = leading(accepted, draft_lengths)

    # Draw one more from max(p - q, 0). Past the last draft q is 0, which leaves p itself.
    p_n, q_n = _rows_after(n, x, p, q, draft_lengths)
    return assemble(x, n, draw(residual(p_n, q_n, out=q_n), generator))


def verify_sample_and_match(
    draft_tokens: Tensor,
    target_probs: Tensor,
    draft_probs: Tensor | None = None,
    draft_lengths: Tensor | None = None,
    generator: Generator | None = None,
    greedy: bool = False,
) -> Tensor:
    """Let the target choose at every position, and go on while the draft chose the same."""
    require_shapes(draft_tokens, target_probs, draft_probs, draft_lengths)
    chosen = best(target_probs) if greedy else draw(target_probs, generator)
    if draft_tokens.shape[1] == 0:
        return chosen
    n = leading((chosen[:, :-1] == draft_tokens) & (draft_tokens >= 0), draft_lengths)
    return chosen.where(torch.arange(chosen.shape[1], device=n.device) <= n[:, None], NO_TOKEN)


def verify_block(
    draft_tokens: Tensor,
    target_probs: Tensor,
    draft_probs: Tensor | None = None,
    draft_lengths: Tensor | None = None,
    generator: Generator | None = None,
    greedy: bool = False,
) -> Tensor:
    """Block verification (Sun et al., arXiv 2403.10444): a later draft can save an earlier."""
    if greedy:
        return verify(draft_tokens, target_probs, draft_probs, draft_lengths, generator, greedy)
    x, p, q = prepare(draft_tokens, target_probs, draft_probs, draft_lengths)
    q = point_mass(x, like=p) if q is None else q
    slots = torch.arange(p.shape[1], device=p.device)
    lengths = x.shape[1] if draft_lengths is None else draft_lengths[:, None]

    # b_i = min(1, b_(i-1) p(x_i) / q(x_i)) is the chance that the first i drafts are kept.
    kept = [p.new_ones(len(p))]
    for ratio in (chance(p, x) / chance(q, x)).unbind(1):
        kept.append((kept[-1] * ratio).clamp(max=1))
    b = torch.stack(kept, 1)

    # Prefix i passes with probability r / (r + 1 - b_i), where r is the mass of max(b_i p - q, 0)
    # and q is 0 past the last draft. The longest prefix that passes is kept.
    q = torch.nn.functional.pad(q, (0, 0, 0, 1)).where((slots < lengths)[..., None], 0)
    r = (b[..., None] * p - q).clamp(min=0).sum(-1).where(slots <= lengths, 0)
    u = torch.rand(x.shape, generator=generator, dtype=p.dtype, device=p.device)
    passed = u * (r + (1 - b))[:, 1:] < r[:, 1:]
    n = torch.nn.functional.pad(passed * slots[1:], (1, 0)).amax(1)

    last = draw(residual(row_at(b, n)[:, None] * row_at(p, n), row_at(q, n)), generator)
    return assemble(x, n, last).masked_fill(r.isnan().any(1, keepdim=True), NO_TOKEN)


def residual(p: Tensor, q: Tensor, *, out: Tensor | None = None) -> Tensor:
    """max(p - q, 0), not normalised; p itself where rounding has left nothing."""
    excess = torch.sub(p, q, out=out).clamp_(min=0)
    return excess.addcmul_(p, excess.sum(-1, keepdim=True) == 0)


def chance(rows: Tensor, tokens: Tensor) -> Tensor:
    """The probability of each of `tokens [B,K]` in the first K of `rows [B,>=K,V]`."""
    return rows.gather(-1, tokens.unsqueeze(-1)).squeeze(-1)


def leading(accepted: Tensor, draft_lengths: Tensor | None = None) -> Tensor:
    """How many drafts of each row come before its first rejection."""
    count = accepted.cumprod(-1).sum(-1)
    return count if draft_lengths is None else count.minimum(draft_lengths)


def row_at(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[b, index[b]]` for each b."""
    return rows[torch.arange(len(rows), device=rows.device), index]


def point_mass(tokens: Tensor, *, like: Tensor) -> Tensor:
    """The distribution of a token that was chosen without chance."""
    return (torch.arange(like.shape[-1], device=like.device) == tokens[..., None]).to(like.dtype)


def assemble(draft_tokens: Tensor, count: Tensor, last: Tensor) -> Tensor:
    """The first `count` drafts of each row, then `last`, then -1."""
    tokens = torch.nn.functional.pad(draft_tokens, (0, 1))
    slots, count = torch.arange(tokens.shape[1], device=tokens.device), count.unsqueeze(1)
    return tokens.where(slots < count, NO_TOKEN).scatter(1, count, last.unsqueeze(1))


def prepare(
    draft_tokens: Tensor,
    target_probs: Tensor,
    draft_probs: Tensor | None = None,
    draft_lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The drafts with a valid id in place of their padding, and p and q in float32 or wider."""
    require_shapes(draft_tokens, target_probs, draft_probs, draft_lengths)
    x = draft_tokens.long()
    if draft_lengths is not None:
        x = x.where(torch.arange(x.shape[1], device=x.device) < draft_lengths[:, None], 0)
    return x, _widened(target_probs), None if draft_probs is None else _widened(draft_probs)


def require_shapes(x: Tensor, p: Tensor, q: Tensor | None, lengths: Tensor | None) -> None:
    if x.ndim != 2 or p.ndim != 3:
        raise UsageError(
            "expected draft_tokens [B,K] and target_probs [B,K+1,V], "
            f"not {list(x.shape)} and {list(p.shape)}"
        )
    (rows, drafts), vocabulary = x.shape, p.shape[2]
    for name, given, shape in (
        ("target_probs", p, (rows, drafts + 1, vocabulary)),
        ("draft_probs", q, (rows, drafts, vocabulary)),
        ("draft_lengths", lengths, (rows,)),
    ):
        if given is not None and given.shape != shape:
            raise UsageError(f"{name} must have the shape {list(shape)}, not {list(given.shape)}")


def _rows_after(
    n: Tensor, x: Tensor, p: Tensor, q: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Copies of p and q `[B,V]` after `n` drafts, where q is 0 if those were all the drafts.

    They share one allocation: at a real vocabulary, fresh memory costs more than the arithmetic.
    """
    p_n, q_n = p.new_empty(2, p.shape[0], p.shape[2]).unbind()
    rejected = (n < (x.shape[1] if lengths is None else lengths)).unsqueeze(1)
    at = n.clamp(max=x.shape[1] - 1)
    _copy_rows(p, n, p_n)
    if q is None:
        return p_n, q_n.zero_().scatter_(1, x.gather(1, at.unsqueeze(1)), rejected.to(p.dtype))
    _copy_rows(q, at, q_n)
    # A product is ten times faster than a mask. One of the bits also clears NaN from padding.
    q_n.view(torch.int32).mul_(rejected)
    return p_n, q_n


def _copy_rows(rows: Tensor, index: Tensor, out: Tensor) -> None:
    rows = rows if rows.dtype == out.dtype else rows.to(out.dtype)
    if rows.is_cpu and rows.is_contiguous():  # three times faster there, but three kernels for one
        first = torch.arange(0, rows.shape[:2].numel(), rows.shape[1], device=rows.device)
        torch.index_select(rows.flatten(0, 1), 0, first + index, out=out)
    else:
        index = index.view(-1, 1, 1).expand(-1, 1, rows.shape[2])
        torch.gather(rows, 1, index, out=out.unsqueeze(1))


def _widened(probs: Tensor) -> Tensor:
    if probs.dtype.itemsize >= 4:
        return probs.detach() if probs.requires_grad else probs
    wide = probs.detach().float()
    return wide / wide.sum(-1, keepdim=True)  # rounded rows miss 1 by up to 0.4%
