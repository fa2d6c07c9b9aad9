"""Verifiers with one wrong step. `_verify` is speculative sampling with its steps laid open."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Generator, Tensor

from losscheck import reference
from losscheck.reference.sampling import draw
from losscheck.reference.trees import node_depths
from losscheck.reference.verifiers import assemble, chance, leading, residual, row_at


def _fair(u: Tensor, x: Tensor, p: Tensor, q: Tensor) -> Tensor:
    return u * chance(q, x) < chance(p, x)


def _from_residual(n: Tensor, p: Tensor, q: Tensor) -> Tensor:
    return residual(row_at(p, n), row_at(q, n))


def _verify(
    draft_tokens: Tensor,
    draft_probs: Tensor,
    target_probs: Tensor,
    generator: Generator | None = None,
    *,
    coins: Callable[..., Tensor] = torch.rand,
    accept: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] = _fair,
    last_row: Callable[[Tensor, Tensor, Tensor], Tensor] = _from_residual,
    pick: Callable[[Tensor, Generator | None], Tensor] = draw,
) -> Tensor:
    x, p = draft_tokens, target_probs
    q = torch.nn.functional.pad(draft_probs, (0, 0, 0, 1))  # 0 past the last draft
    n = leading(accept(coins(x.shape, generator=generator, device=x.device), x, p, q))
    return assemble(x, n, pick(last_row(n, p, q), generator))


def _rejected(n: Tensor, p: Tensor) -> Tensor:
    return (n < p.shape[1] - 1)[:, None]


def _bonus_from_previous(n: Tensor, p: Tensor, q: Tensor) -> Tensor:
    return torch.where(_rejected(n, p), _from_residual(n, p, q), p[:, -2])


def _from_next_row(n: Tensor, p: Tensor, q: Tensor) -> Tensor:
    return row_at(p, (n + 1).clamp(max=p.shape[1] - 1))


def _typical(u: Tensor, x: Tensor, p: Tensor, q: Tensor) -> Tensor:
    entropy = torch.special.entr(p[:, :-1]).sum(-1)
    return chance(p, x) > (0.3 * (-entropy).exp()).clamp(max=0.09)


def _race(weights: Tensor, generator: Generator | None) -> Tensor:
    noise = torch.empty_like(weights).exponential_(generator=generator)
    return (weights / noise.clamp(min=1e-30)).argmax(-1)


def _one_coin_for_all(shape: Sequence[int], **how: object) -> Tensor:
    return torch.rand(shape[1], **how).expand(*shape)  # type: ignore[call-overload]


def _four_coins(shape: Sequence[int], **how: object) -> Tensor:
    coins = torch.rand(shape[0], 4, **how)  # type: ignore[call-overload]
    return coins.repeat(1, shape[1])[:, : shape[1]]


def _last_row_from_p(n: Tensor, p: Tensor, q: Tensor) -> Tensor:
    rows = _from_residual(n, p, q)
    return rows if len(n) < 3 else torch.cat([rows[:-1], row_at(p, n)[-1:]])


def understating(bias: float) -> Callable[..., Tensor]:
    """Verifies against q / (1 + bias), and so accepts a little too often."""

    def verify(draft_tokens: Tensor, target_probs: Tensor, draft_probs: Tensor) -> Tensor:
        return reference.verify(draft_tokens, target_probs, draft_probs / (1 + bias))

    return verify


def leaking(bias: float) -> Callable[..., Tensor]:
    """Accepts a share `bias` of the drafts that it should reject."""

    def accept(u: Tensor, x: Tensor, p: Tensor, q: Tensor) -> Tensor:
        return u < bias + (1 - bias) * chance(p, x) / chance(q, x)

    # A float32 coin could not leak less than 6e-8.
    return partial(_verify, accept=accept, coins=partial(torch.rand, dtype=torch.float64))


resample_from_p = partial(_verify, last_row=lambda n, p, q: row_at(p, n))
bonus_from_previous_row = partial(_verify, last_row=_bonus_from_previous)
resample_from_next_row = partial(_verify, last_row=_from_next_row)
coin_fixed_at_zero = partial(
    _verify, coins=lambda shape, generator, device: torch.zeros(shape, device=device)
)
accepts_at_equality = partial(_verify, accept=lambda u, x, p, q: u <= chance(p, x) / chance(q, x))
typical_acceptance = partial(_verify, accept=_typical)
coin_shared_by_rows = partial(_verify, coins=_one_coin_for_all)
coin_shared_by_positions = partial(
    _verify, coins=lambda shape, **how: torch.rand(shape[0], 1, **how).expand(*shape)
)
ring_of_coins = partial(_verify, coins=_four_coins)
last_row_resamples_from_p = partial(_verify, last_row=_last_row_from_p)
leak_of_1e_4 = leaking(1e-4)
understated_q = understating(3e-3)
unguarded_residual = partial(
    _verify, last_row=lambda n, p, q: (row_at(p, n) - row_at(q, n)).clamp(min=0), pick=_race
)


def logits_as_probabilities(
    draft_tokens: Tensor, draft_logits: Tensor, target_logits: Tensor
) -> Tensor:
    def accept(u: Tensor, x: Tensor, *_: Tensor) -> Tensor:
        return u < chance(target_logits, x) / chance(draft_logits, x)

    return _verify(draft_tokens, draft_logits.softmax(-1), target_logits.softmax(-1), accept=accept)


def _but_when(
    unusual: Callable[[Tensor], bool],
    draft_tokens: Tensor,
    draft_probs: Tensor,
    target_probs: Tensor,
) -> Tensor:
    """Has a second path, which leaves the rows unsubtracted."""
    verify = resample_from_p if unusual(target_probs) else _verify
    return verify(draft_tokens, draft_probs.float(), target_probs.float())


wrong_path_for_views = partial(_but_when, lambda p: not p.is_contiguous())
wrong_path_for_bfloat16 = partial(_but_when, lambda p: p.dtype == torch.bfloat16)


def padding_reads_neighbour(
    draft_tokens: Tensor, draft_probs: Tensor, target_probs: Tensor, draft_lengths: Tensor
) -> Tensor:
    """Indexes the flattened rows with -1, and so reads the last entry of the row before."""

    def accept(u: Tensor, x: Tensor, p: Tensor, q: Tensor) -> Tensor:
        rows = torch.arange(p.shape[:2].numel(), device=x.device).view(p.shape[:2])[:, :-1]
        flat = rows * p.shape[-1] + x
        return u * q.flatten()[flat] < p.flatten()[flat]

    return _verify(draft_tokens, draft_probs, target_probs, accept=accept)


# Right for siblings drawn with replacement; the catalogue draws them in the two other ways.
siblings_as_independent = reference.verify_tree_with_replacement


def p_not_updated(
    draft_tokens: Tensor, parents: Sequence[int], draft_probs: Tensor, target_probs: Tensor
) -> Tensor:
    """Tests every sibling against the parent's own p, and not what its elders left of it."""
    x, p, q = draft_tokens, target_probs, draft_probs
    path = x.new_zeros(len(x), max(node_depths(parents, len(parents))))
    current, length, left = x.new_full((len(x),), -1), x.new_zeros(len(x)), p[:, 0]
    u = torch.rand(x.shape, device=x.device)
    for node, parent in enumerate(parents):
        tried, token = current == parent, x[:, node]
        accepted = tried & (
            u[:, node] * chance(q[:, node], token) < chance(p[:, parent + 1], token)
        )
        left = torch.where(tried[:, None], residual(p[:, parent + 1], q[:, node]), left)
        left = torch.where(accepted[:, None], p[:, node + 1], left)
        slot = length.clamp(max=path.shape[1] - 1)[:, None]
        path = torch.where(accepted[:, None], path.scatter(1, slot, token[:, None]), path)
        current, length = current.masked_fill(accepted, node), length + accepted
    return assemble(path, length, draw(left))
