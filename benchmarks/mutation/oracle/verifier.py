"""Inputs for a verifier. What it returns is completed from p, since it may accept fewer drafts."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.mutation.mutants import Copy
from benchmarks.mutation.oracle.cases import Case


@dataclass(frozen=True)
class _Input:
    """p and q depend on the depth and on the token before."""

    parents: tuple[int, ...]
    vocabulary: int = 4
    gap: float = 1.0  # between the logits of p and q
    zeros: bool = False
    ragged: bool = False
    greedy: bool = False
    without_q: bool = False
    strided: bool = False
    dtype: torch.dtype = torch.float32


def _chain(drafts: int) -> tuple[int, ...]:
    return tuple(range(-1, drafts - 1))


_CHAINS = {
    "one draft": _Input(_chain(1), 6),
    "three drafts": _Input(_chain(3)),
    "seven drafts": _Input(_chain(7), 3, gap=0.3),
    "p equals q": _Input(_chain(2), gap=0.0),
    "zeros": _Input(_chain(2), 5, zeros=True),
    "ragged": _Input(_chain(3), gap=0.5, ragged=True),
    "no drafts": _Input(()),
    "no q": _Input(_chain(2), 3, without_q=True),
    "no q, ragged": _Input(_chain(3), 3, without_q=True, ragged=True),
    "greedy": _Input(_chain(3), 3, gap=0.3, greedy=True),
    "greedy, ragged": _Input(_chain(3), 3, gap=0.3, greedy=True, ragged=True),
    "strided": _Input(_chain(2), strided=True),
    "bfloat16": _Input(_chain(2), dtype=torch.bfloat16),
}
_TREES = {
    "chain": _Input(_chain(3)),
    "four siblings": _Input((-1,) * 4, 6, gap=2.0),
    "three levels": _Input((-1, -1, 0, 0, 1, 2, 2, 4)),
    "depth first": _Input((-1, 0, 0, -1, 3, 3)),
    "zeros": _Input((-1, -1, 0), 5, zeros=True),
}


def cases(subject: str) -> list[Case]:
    return [
        Case(name, partial(_run, subject, each), (300,) if each.greedy else (2000, 40_000))
        for name, each in (_TREES if "tree" in subject else _CHAINS).items()
    ]


def _run(subject: str, case: _Input, copy: Copy, rows: int) -> np.ndarray:
    stream, nodes = torch.Generator().manual_seed(2), len(case.parents)
    depths = [0]  # of the root, then of each node
    for parent in case.parents:
        depths.append(depths[parent + 1] + 1)
    p, q = _tables(case, max(depths) + 1, stream)
    x = torch.zeros(rows, nodes + 1, dtype=torch.long)  # the root's token is 0
    above = [parent + 1 for parent in case.parents]
    for node, parent in enumerate(above, 1):
        left = q[depths[parent], x[:, parent]]
        if "without" in subject:
            left = left.scatter(1, x[:, [i for i in range(1, node) if above[i - 1] == parent]], 0)
        x[:, node] = left.argmax(-1) if case.without_q else _draw(left, stream)
    target, draft = p[depths, x].to(case.dtype), q[depths, x][:, above].to(case.dtype)
    if case.strided:
        target, draft = (t.transpose(0, 1).contiguous().transpose(0, 1) for t in (target, draft))
    drafts, own = x[:, 1:].contiguous(), torch.Generator().manual_seed(3)
    if "tree" in subject:
        blocks = getattr(copy("reference.trees"), subject)(drafts, case.parents, draft, target, own)
    else:
        lengths = torch.randint(nodes + 1, (rows,), generator=stream) if case.ragged else None
        if case.ragged:
            drafts = drafts.where(torch.arange(nodes) < lengths[:, None], -1)
        verify = getattr(copy("reference.verifiers"), subject)
        blocks = verify(
            drafts, target, None if case.without_q else draft, lengths, own, case.greedy
        )
    return _completed(blocks.long(), p, case.greedy, stream)


def _tables(case: _Input, depths: int, stream: torch.Generator) -> tuple[Tensor, Tensor]:
    logits, noise = torch.randn(2, depths, case.vocabulary, case.vocabulary, generator=stream)
    p, q = logits.clone(), logits + case.gap * noise
    if case.zeros:
        p[..., 0] = p[..., -1] = q[..., 1] = -torch.inf
    return p.softmax(-1), q.softmax(-1)


def _draw(weights: Tensor, stream: torch.Generator) -> Tensor:
    mass = weights.double().cumsum(-1)
    level = torch.rand(len(mass), 1, generator=stream, dtype=mass.dtype) * mass[:, -1:]
    return (mass <= level).sum(-1)


def _completed(blocks: Tensor, p: Tensor, greedy: bool, stream: torch.Generator) -> np.ndarray:
    """Whether each row is malformed, then each token alone and with the one before it."""
    depths, vocabulary = p.shape[:2]
    if blocks.shape[1:] != (depths,):
        return blocks.numpy()
    given = blocks != -1
    columns, last = [~given[:, 0] | (given[:, 1:] & ~given[:, :-1]).any(1)], 0 * blocks[:, 0]
    for depth in range(depths):
        row = p[depth, last % vocabulary]
        filled = row.argmax(-1) if greedy else _draw(row, stream)
        token = blocks[:, depth].where(given[:, depth], filled)
        columns += [token, last * vocabulary + token]
        last = token
    return torch.stack(columns, 1).numpy()
