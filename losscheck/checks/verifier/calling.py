"""Calling a verifier on a batch of drafts, and reading what it returns."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.checks.harness.arrays import Answer, ask, generator_for, rows_per_call
from losscheck.checks.harness.calls import Input
from losscheck.checks.harness.outputs import Violation
from losscheck.checks.harness.run import Run
from losscheck.checks.verifier.cases import Batch, Drafter, VerifierCase
from losscheck.settings import Settings
from losscheck.subjects.function import Subject

ARGUMENTS = (
    "draft_tokens",
    "draft_probs",
    "draft_logits",
    "target_probs",
    "target_logits",
    "generator",
    "seed",
    "greedy",
    "device",
)
_SAMPLED, _GREEDY = Settings(), Settings(temperature=0.0)


@dataclass(frozen=True)
class RowTable:
    """All the rows of one model, in the forms that the subject names."""

    tensors: dict[str, Tensor]
    distributions: list[NDArray]  # for each depth, what those tensors mean, in float64
    starts: NDArray  # where each depth's rows begin
    excess: float  # how far rounding has moved a row's sum from 1

    @classmethod
    def of(cls, role: str, depths: Any, subject: Subject, run: Run) -> "RowTable":
        flat = torch.from_numpy(np.concatenate([d.reshape(-1, d.shape[-1]) for d in depths]))
        dtype, tensors, excess = run.options.precision, {}, 0.0
        if f"{role}_logits" in subject.names:
            # Shifted, as real logits are, so that they cannot pass for log-probabilities.
            logits = flat.log()
            tensors[f"{role}_logits"] = (logits - logits.amax(-1, keepdim=True) + 3).to(dtype)
            flat = tensors[f"{role}_logits"].double().softmax(-1)
        if f"{role}_probs" in subject.names:
            tensors[f"{role}_probs"] = flat.to(dtype)
            sums = flat.to(dtype).double().sum(-1, keepdim=True)
            flat, excess = flat.to(dtype).double() / sums, float((sums - 1).abs().max())
        starts = np.cumsum([0, *(d.size // d.shape[-1] for d in depths)])
        distributions = [
            flat[a:b].numpy().reshape(d.shape)
            for a, b, d in zip(starts, starts[1:], depths, strict=False)
        ]
        return cls(
            {name: t.to(run.device) for name, t in tensors.items()}, distributions, starts, excess
        )

    def gather(self, rows: NDArray) -> dict[str, Tensor]:
        index = torch.from_numpy(rows.ravel())
        return {
            name: table.index_select(0, index.to(table.device)).view(*rows.shape, -1)
            for name, table in self.tensors.items()
        }


@dataclass
class Verifier:
    """The subject on one case."""

    subject: Subject
    run: Run
    case: VerifierCase
    children: str
    calls: int = 0

    @functools.cached_property
    def target(self) -> RowTable:
        return RowTable.of("target", self.case.p, self.subject, self.run)

    @functools.cached_property
    def draft(self) -> RowTable:
        return RowTable.of("draft", self.case.q, self.subject, self.run)

    @functools.cached_property
    def drafter(self) -> Drafter:
        return Drafter(self.case, self.draft.distributions, self.children)

    @property
    def elements_per_row(self) -> int:
        return (len(self.case.parents) + 1) * self.case.vocabulary

    @property
    def rows_per_call(self) -> int:
        return rows_per_call(self.run, self.elements_per_row)

    @property
    def ids(self) -> range:
        return range(-1, self.case.vocabulary)

    @property
    def rounding(self) -> float:
        """The TV that rounding causes at one token.

        The ratio, the coin and the residual are each rounded by half an epsilon at most, and by
        a quarter on average. The rows themselves may miss a sum of 1.
        """
        return torch.finfo(self.run.options.precision).eps + self.target.excess + self.draft.excess

    def __call__(self, batch: Batch, seed: int | None = None) -> NDArray:
        """The subject's output `[B, depth+1]`."""
        if not self.run.options.batched and len(batch.drafts) > 1:
            rows = range(len(batch.drafts))
            return np.concatenate([self(batch.rows([i]), seed and seed + i) for i in rows])
        shape, batched = (len(batch.drafts), len(self.case.p)), self.run.options.batched
        answer = self.ask(lambda: self.tensors(batch), shape[0], int(batch.lengths.min()), seed)
        output = answer.on_host(shape if batched else shape[1:], self.ids, ragged=not batched)
        self.reached(output)
        return output.reshape(shape)

    def ask(
        self,
        tensors: Callable[[], dict[str, Tensor]],
        rows: int,
        shortest: int,
        seed: int | None = None,
    ) -> Answer:
        """One call, on fresh `tensors` whose shortest draft has this length."""
        run, case = self.run, self.case
        others = {"greedy": run.options.greedy, "device": run.device}
        random: dict[str, Any] = {"generator": generator_for(run, self.subject, seed)}
        if "seed" in self.subject.names:
            random["seed"] = run.seed() if seed is None else seed
        self.calls += 1
        return ask(
            run,
            self.subject,
            lambda: tensors() | {"parents": list(case.parents)} | others | random,
            Input((case.inputs, shortest), rows),
            watch=self.calls == 1,
        )

    def reached(self, output: NDArray) -> None:
        mode = _GREEDY if self.run.options.greedy else _SAMPLED
        self.run.calls.reached(mode, output=int((output >= 0).sum(-1).max()))

    def emitted(self, batch: Batch) -> tuple[NDArray, NDArray, tuple[Violation, ...]]:
        return self.validated(batch, self(batch))

    def validated(
        self, batch: Batch, output: NDArray
    ) -> tuple[NDArray, NDArray, tuple[Violation, ...]]:
        """The output, with -1 from where it stops being valid; the rows where it did; and why."""
        case = self.case
        allowed = np.zeros(output.shape, bool)
        allowed[:, 0] = True
        reached = np.ones((len(output), len(case.parents) + 1), bool)
        for node, (parent, depth) in enumerate(zip(case.parents, case.depths, strict=True)):
            kept = (output[:, depth] == batch.drafts[:, node]) & (node < batch.lengths)
            reached[:, node + 1] = reached[:, parent + 1] & kept
            allowed[:, depth + 1] |= reached[:, node + 1]
        tokens = np.where(allowed & (output >= 0), output, -1)
        invalid = (tokens != output).any(-1) | (tokens[:, 0] < 0)
        first = np.flatnonzero(invalid)[:1]
        return (
            tokens,
            invalid,
            tuple(self._violation(batch, row, output[row].tolist()) for row in first),
        )

    def _violation(self, batch: Batch, row: int, output: list[int]) -> Violation:
        length = batch.lengths[row]
        padded = length < len(self.case.parents)
        return Violation(
            "length",
            f"For the drafts {batch.drafts[row, :length].tolist()}, the output is {output}; "
            f"expected accepted drafts, one more token, then -1.\nInputs: {self.case.inputs}.",
            "a short draft's padding is taken for tokens." if padded else None,
        )

    def tensors(self, batch: Batch) -> dict[str, Tensor]:
        case, device = self.case, self.run.device
        depths, parents = np.array(case.depths), np.array(case.parents)
        models = np.array([case.model_of(i) * len(case.p[d]) for i, d in enumerate(case.depths)])
        padding = np.arange(len(parents)) >= batch.lengths[:, None]
        tensors = {
            "draft_tokens": torch.from_numpy(np.where(padding, -1, batch.drafts)).to(device),
            "draft_lengths": torch.from_numpy(batch.lengths.copy()).to(device),
            **self.draft.gather(
                self.draft.starts[depths] + models + batch.contexts[:, parents + 1]
            ),
            **self.target.gather(self.target.starts[np.append(0, depths + 1)] + batch.contexts),
        }
        return tensors if self.run.options.batched else {n: t[0] for n, t in tensors.items()}
