"""The rows that a verifier is tried on, and how drafts are drawn from them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from losscheck.models.real_rows import real_rows

CHILDREN = ("with_replacement", "without_replacement", "top_k")

Pair = Callable[[np.random.Generator, int], tuple[NDArray, NDArray]]
"""Makes one row of p and one of q, of a given length, as weights."""


@dataclass(frozen=True)
class VerifierCase:
    """A target and a draft as tables, with a few rows for each depth, and a tree of drafts.

    After `token` in context `row`, the next context is `(row * V + token)` modulo the rows of
    the next depth. So every row depends on the drafts before it. A chain is a tree too.
    """

    p: Sequence[NDArray]  # for each depth, [rows, V]
    q: Sequence[NDArray]  # for each depth but the last, [draft models, rows, V]
    parents: tuple[int, ...]  # of each node; -1 is the root
    inputs: str
    ragged: bool = False

    @property
    def vocabulary(self) -> int:
        return self.p[0].shape[-1]

    @functools.cached_property
    def depths(self) -> list[int]:
        """The position in the output that each node stands for."""
        depths: list[int] = []
        for parent in self.parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        return depths

    def elders(self, node: int) -> list[int]:
        return [other for other in range(node) if self.parents[other] == self.parents[node]]

    def model_of(self, node: int) -> int:
        """Which draft model proposes `node`: siblings take turns."""
        return len(self.elders(node)) % len(self.q[0])

    def after(self, depth: int, rows: NDArray, tokens: NDArray) -> NDArray:
        return (rows * self.vocabulary + tokens) % len(self.p[depth + 1])


@dataclass(frozen=True)
class Batch:
    contexts: NDArray  # [B, N+1]: the row at the root, and after each node
    drafts: NDArray  # [B, N]
    lengths: NDArray  # [B]: the nodes that are not padding

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        columns = zip(*((b.contexts, b.drafts, b.lengths) for b in batches), strict=True)
        return cls(*map(np.concatenate, columns))

    def rows(self, index: Sequence[int] | NDArray) -> "Batch":
        return Batch(self.contexts[index], self.drafts[index], self.lengths[index])


@dataclass(frozen=True)
class Drafter:
    case: VerifierCase
    q: Sequence[NDArray]  # the case's, as the subject sees it in its dtype
    children: str

    @functools.cached_property
    def _cumulative(self) -> list[NDArray]:
        """For each draft model, its rows' cumulative sums end to end, so one search serves all."""
        sums = [q.cumsum(-1) for q in self.q]
        return [
            (s / s[..., -1:] + np.arange(s.shape[1])[:, None]).reshape(len(s), -1) for s in sums
        ]

    @functools.cached_property
    def ranked(self) -> list[NDArray]:
        return [
            np.argsort(-q[0], axis=-1, kind="stable")[:, : len(self.case.parents)] for q in self.q
        ]

    def draw(self, rng: np.random.Generator, count: int) -> Batch:
        case, nodes = self.case, len(self.case.parents)
        contexts, drafts = np.zeros((count, nodes + 1), int), np.zeros((count, nodes), int)
        contexts[:, 0] = rng.integers(len(case.p[0]), size=count)
        for node, (parent, depth) in enumerate(zip(case.parents, case.depths, strict=True)):
            rows, elders = contexts[:, parent + 1], case.elders(node)
            pending = np.arange(count)
            if self.children == "top_k":
                drafts[:, node], pending = self.ranked[depth][rows, len(elders)], pending[:0]
            while len(pending):  # without replacement, draw again until the token is new
                cumulative = self._cumulative[depth][case.model_of(node)]
                points = rows[pending] + rng.random(len(pending)) * (1 - 1e-12)
                drafts[pending, node] = cumulative.searchsorted(points, "right") % case.vocabulary
                repeated = (drafts[pending][:, elders] == drafts[pending, node, None]).any(-1)
                pending = pending[repeated & (self.children == "without_replacement")]
            contexts[:, node + 1] = case.after(depth, rows, drafts[:, node])
        lengths = rng.integers(nodes + 1, size=count) if case.ragged else np.full(count, nodes)
        return Batch(contexts, drafts, lengths)

    def every_draft(self) -> list[tuple[float, Batch]]:
        """Each batch of one row that `draw` can give from the first context, with its chance."""
        case, nodes = self.case, len(self.case.parents)
        drafts = np.array(list(itertools.product(range(case.vocabulary), repeat=nodes)))
        contexts, chances = np.zeros((len(drafts), nodes + 1), int), np.ones(len(drafts))
        for node, (parent, depth) in enumerate(zip(case.parents, case.depths, strict=True)):
            rows, elders, tokens = contexts[:, parent + 1], case.elders(node), drafts[:, node]
            if self.children == "top_k":
                chances *= tokens == self.ranked[depth][rows, len(elders)]
            else:
                q = self.q[depth][case.model_of(node), rows]
                if self.children == "without_replacement":
                    np.put_along_axis(q, drafts[:, elders], 0, -1)
                chances *= q[np.arange(len(q)), tokens] / q.sum(-1)
            contexts[:, node + 1] = case.after(depth, rows, tokens)
        lengths = range(nodes + 1) if case.ragged else [nodes]
        return [
            (chances[i] / len(lengths), Batch(contexts[[i]], drafts[[i]], np.array([length])))
            for i in np.flatnonzero(chances)
            for length in lengths
        ]


def chain(drafts: int) -> tuple[int, ...]:
    return tuple(range(-1, drafts - 1))


def synthetic(
    pair: Pair,
    vocabulary: int,
    parents: tuple[int, ...],
    *,
    rows: int | None = None,
    ragged: bool = False,
    models: int = 1,
) -> VerifierCase:
    """A case of `rows` rows a depth; by default, of one row for every prefix."""
    rng = np.random.default_rng([vocabulary, len(parents)])
    depth = max(VerifierCase([], [], parents, "").depths) + 1
    p, q = [], []
    for level in range(depth + 1):
        pairs = np.array([pair(rng, vocabulary) for _ in range(rows or vocabulary**level)], float)
        pairs /= pairs.sum(-1, keepdims=True)
        p.append(pairs[:, 0])
        q.append(np.stack([np.roll(pairs[:, 1], shift, -1) for shift in range(models)]))
    shape = f"K={depth}" if parents == chain(depth) else f"parents={list(parents)}"
    return VerifierCase(
        p, q[:-1], parents, f"{pair.__name__} rows, V={vocabulary:,}, {shape}", ragged
    )


def real(name: str) -> VerifierCase:
    rows = np.exp(real_rows(name))
    rows /= rows.sum(-1, keepdims=True)
    inputs = f"rows of {name} and its draft, V={rows.shape[-1]:,}, K=1"
    return VerifierCase([rows[:1], rows[1:2]], [rows[None, 2:]], chain(1), inputs)


def by_position(p: NDArray, q: NDArray) -> VerifierCase:
    """A case whose rows `[K+1, V]` and `[K, V]` depend on the position alone."""
    size = p.shape[-1]
    return VerifierCase(
        [np.tile(row, (size**depth, 1)) for depth, row in enumerate(p)],
        [np.tile(row, (1, size**depth, 1)) for depth, row in enumerate(q)],
        chain(len(q)),
        f"p={p.round(4).tolist()}, q={q.round(4).tolist()}",
    )


def faint_residual(chance: float) -> VerifierCase:
    """Two drafts, each sure of a token that the target must reject with only this `chance`.

    Accepting too often by as much leaves no rejection at all. That shows in some 30 / `chance`
    samples, where the same bias among common tokens takes 10 / `chance` squared.
    """
    p = np.array([[1 - chance, chance], [chance, 1 - chance], [0.5, 0.5]])
    inputs = f"V=2, K=2, and sure drafts that must each be rejected with probability {chance:.3g}"
    return replace(by_position(p, np.eye(2)), inputs=inputs)


def varied(rng: np.random.Generator, size: int) -> tuple[NDArray, NDArray]:
    """q leans on one token, so that about a third of drafts are rejected."""
    p = rng.uniform(1, 4, size)
    q = p * rng.uniform(0.3, 1, size)
    q[rng.integers(size)] += p.sum() / 2
    return p, q


def uniform(rng: np.random.Generator, size: int) -> tuple[NDArray, NDArray]:
    return np.ones(size), varied(rng, size)[1]


def zipf(rng: np.random.Generator, size: int) -> tuple[NDArray, NDArray]:
    """The last id is the target's best, so a kernel that drops its last block shows."""
    p = 1 / np.append(rng.permutation(size - 1) + 2, 1)
    q = p * np.exp(rng.standard_normal(size))
    q[-1] = p[-1] / 4
    return p, q


def peaked(rng: np.random.Generator, size: int) -> tuple[NDArray, NDArray]:
    """Each has one token at about 0.99 and one at about 1e-6, and half the time they agree."""
    p = rng.permutation(np.geomspace(1, 1e-6, size))
    return p, p * rng.uniform(0.2, 5, size) if rng.random() < 0.5 else np.roll(p, 1)


def close(rng: np.random.Generator, size: int) -> tuple[NDArray, NDArray]:
    """So close that the residual is small, and whatever is added to it shows."""
    p = rng.uniform(1, 4, size)
    return p, p * rng.uniform(0.99, 1.01, size)


def good(rng: np.random.Generator, size: int) -> tuple[NDArray, NDArray]:
    """Most drafts are accepted, but each row's draft likes one token that the target rules out."""
    p = np.exp(rng.standard_normal(size))
    q = p * np.exp(0.3 * rng.standard_normal(size))
    ruled_out = rng.integers(size)
    p[ruled_out], q[ruled_out] = 0, q.sum() / 16
    return p, q


def certain(rng: np.random.Generator, size: int) -> tuple[NDArray, NDArray]:
    """q is sure of a token that p mostly accepts, so that even a long draft has few paths."""
    q = np.eye(size)[rng.integers(size)]
    return rng.uniform(1, 2, size) + 8 * q, q


def equal(rng: np.random.Generator, size: int) -> tuple[NDArray, NDArray]:
    p = rng.uniform(1, 4, size)
    return p, p


def disjoint(rng: np.random.Generator, size: int) -> tuple[NDArray, NDArray]:
    half = rng.permutation(size) % 2
    return rng.uniform(1, 4, size) * half, rng.uniform(1, 4, size) * (1 - half)


def sparse(rng: np.random.Generator, size: int) -> tuple[NDArray, NDArray]:
    """A quarter of the tokens are 0 in p, and another quarter in q."""
    quarter = rng.permutation(size) % 4
    return rng.uniform(1, 4, size) * (quarter != 0), rng.uniform(1, 4, size) * (quarter != 1)


def tied(rng: np.random.Generator, size: int) -> tuple[NDArray, NDArray]:
    """Both have two best tokens, and they share one of them."""
    p = rng.permutation(size)
    return np.where(p < 2, 3.0, 1.0), np.where((p == 1) | (p == 2), 3.0, 1.0)
