"""Lossless verifiers for a tree of drafts.

`draft_tokens [B,N]` holds a token for each node. `parents[i]` is an earlier node, or -1 for the
root, and siblings were drawn in index order. `draft_probs [B,N,V]` is the distribution that each
node was drawn from, before its elder siblings were removed. `target_probs [B,N+1,V]` has row 0 at
the root and row i+1 after node i. Each verifier returns `[B,depth+1]`: the accepted path, one
more token, then -1.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor

from losscheck.errors import UsageError
from losscheck.reference.sampling import best, draw
from losscheck.reference.verifiers import assemble, chance, point_mass, prepare, residual


def verify_tree_with_replacement(
    draft_tokens: Tensor,
    parents: Sequence[int],
    draft_probs: Tensor,
    target_probs: Tensor,
    generator: Generator | None = None,
) -> Tensor:
    """Siblings are independent draws, perhaps from several models (SpecInfer, arXiv 2305.09781)."""
    x, p, q = prepare(draft_tokens, target_probs, draft_probs)
    assert q is not None
    return walk(x, parents, p, lambda node: q[:, node], generator)


def verify_tree_without_replacement(
    draft_tokens: Tensor,
    parents: Sequence[int],
    draft_probs: Tensor,
    target_probs: Tensor,
    generator: Generator | None = None,
) -> Tensor:
    """Each node was drawn from what its elder siblings left (Sequoia, arXiv 2402.12374)."""
    x, p, q = prepare(draft_tokens, target_probs, draft_probs)
    assert q is not None

    def proposal(node: int) -> Tensor:
        left = q[:, node]
        for elder in range(node):
            if parents[elder] == parents[node]:
                left = left.scatter(1, x[:, elder, None], 0)
        mass = left.sum(-1, keepdim=True)
        # Once q is used up, a point mass is lossless however the node was chosen.
        return torch.where(mass == 0, point_mass(x[:, node], like=p), left / mass)

    return walk(x, parents, p, proposal, generator)


def verify_tree_deterministic(
    draft_tokens: Tensor,
    parents: Sequence[int],
    target_probs: Tensor,
    generator: Generator | None = None,
) -> Tensor:
    """The nodes were chosen without chance, say as the draft's top k (EAGLE, arXiv 2401.15077)."""
    x, p, _ = prepare(draft_tokens, target_probs)
    return walk(x, parents, p, lambda node: point_mass(x[:, node], like=p), generator)


def verify_tree_greedy(
    draft_tokens: Tensor,
    parents: Sequence[int],
    target_probs: Tensor,
    generator: Generator | None = None,
) -> Tensor:
    """Follow the target's best token for as long as the tree holds it."""
    certain = point_mass(best(target_probs), like=target_probs)
    return verify_tree_deterministic(draft_tokens, parents, certain, generator)


def walk(
    x: Tensor,
    parents: Sequence[int],
    target_probs: Tensor,
    proposal: Callable[[int], Tensor],
    generator: Generator | None = None,
) -> Tensor:
    """Multi-step speculative sampling, where `proposal(node)` is that node's `[B,V]` row.

    Try each child of the current node in turn. Accept it with probability min(1, p(x) / q(x))
    and move there; otherwise p becomes the residual. When no child is left, draw from p.
    """
    depths = node_depths(parents, x.shape[1])
    p = target_probs[:, 0]
    u = torch.rand(x.shape, generator=generator, dtype=p.dtype, device=p.device)
    current, length = x.new_full((len(x),), -1), x.new_zeros(len(x))
    path = x.new_zeros(len(x), max(depths, default=0))
    for node, parent in enumerate(parents):
        token, q, tried = x[:, node], proposal(node), current == parent
        accepted = tried & (u[:, node] * chance(q, token) < chance(p, token))
        left = residual(p, q)
        p = torch.where(tried[:, None], left / left.sum(-1, keepdim=True), p)
        p = torch.where(accepted[:, None], target_probs[:, node + 1], p)
        path[:, depths[node] - 1] = token.where(accepted, path[:, depths[node] - 1])
        current, length = current.masked_fill(accepted, node), length + accepted
    return assemble(path, length, draw(p, generator))


def node_depths(parents: Sequence[int], nodes: int) -> list[int]:
    if len(parents) != nodes:
        raise UsageError(f"{nodes} nodes need as many parents, not {len(parents)}")
    depths: list[int] = []
    for node, parent in enumerate(parents):
        if not -1 <= parent < node:
            raise UsageError(f"the parent of node {node} must be -1 or an earlier node: {parent}")
        depths.append(1 if parent == -1 else depths[parent] + 1)
    return depths
