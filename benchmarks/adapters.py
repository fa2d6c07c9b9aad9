"""Subjects of each kind, in the two shapes that the baselines call: a verifier and a decoder."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.baselines import Decoder, Verifier
from losscheck import reference
from losscheck.checks.kinds import kind_of
from losscheck.reference.verifiers import point_mass
from losscheck.subjects.function import parameters_of

_DRAFTS, _BATCH = 3, 250


def as_verifier(subject: Callable[..., Any]) -> Verifier | None:
    """A sampler becomes the draw inside sample-and-match. Trees and loops have no such shape."""

    def verifier(x: Tensor, p: Tensor, q: Tensor) -> Tensor:
        given = {"draft_tokens": x, "target_probs": p, "draft_probs": q}
        if "target_logits" in names:
            given |= {"target_logits": p.log(), "draft_logits": q.log()}
        return _call(subject, names, given | {"draft_lengths": x.new_full(x.shape[:1], x.shape[1])})

    def matcher(x: Tensor, p: Tensor, q: Tensor) -> Tensor:
        chosen = x.new_full(p.shape[:2], -1)
        rows = torch.arange(len(x))
        for position in range(p.shape[1]):
            given = {"logits": p[rows, position].log(), "seeds": [None] * len(rows)}
            chosen[rows, position] = _call(subject, names, given)
            if position < x.shape[1]:
                rows = rows[chosen[rows, position] == x[rows, position]]
            if not len(rows):
                break
        return chosen

    names = parameters_of(subject)
    return {"verifier": verifier, "sampler": matcher}.get(kind_of(subject))


def as_decoder(subject: Callable[..., Any]) -> Decoder | None:
    """A verifier or a sampler is put inside the reference loop."""
    if kind_of(subject) != "decoder":
        if (verifier := as_verifier(subject)) is None:
            return None
        subject = partial(reference.decode_batch, steps=reference.Steps(verify=_in_loop(verifier)))
    names = parameters_of(subject)

    def decoder(target: Any, draft: Any, prompts: Any, budget: int, temperature: float) -> Any:
        given = {"target": target, "draft": draft, "num_draft_tokens": _DRAFTS, "seed": None}
        given |= {"max_new_tokens": budget, "temperature": temperature, "top_k": 0}
        if "prompts" not in names:
            return [_call(subject, names, given | {"prompt": prompt}) for prompt in prompts]
        batches = (prompts[start : start + _BATCH] for start in range(0, len(prompts), _BATCH))
        return [row for b in batches for row in _call(subject, names, given | {"prompts": b})]

    return decoder


def _in_loop(verifier: Verifier) -> Callable[..., Tensor]:
    """Rows are verified in groups of one draft length. Greedy rows become point masses."""

    def verify(x: Tensor, p: Tensor, q: Any, lengths: Any, generator: Any, greedy: bool) -> Tensor:
        if greedy:
            p, q = point_mass(p.argmax(-1), like=p), point_mass(x, like=p)
        lengths = x.new_full(x.shape[:1], x.shape[1]) if lengths is None else lengths
        blocks = x.new_full(p.shape[:2], -1)
        for k in lengths.unique().tolist():
            rows = lengths == k
            if k == 0:
                blocks[rows, 0] = reference.draw(p[rows, 0])
            else:
                blocks[rows, : k + 1] = verifier(x[rows, :k], p[rows, : k + 1], q[rows, :k])
        return blocks

    return verify


def _call(subject: Callable[..., Any], names: Any, given: dict[str, Any]) -> Any:
    return subject(**{name: value for name, value in given.items() if name in names})
