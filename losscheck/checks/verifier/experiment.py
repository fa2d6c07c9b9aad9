"""A verifier on a case so small that every draft can be listed, to be sampled or enumerated.

A sample's drafts are drawn on the device, from a table of them all, and each pair of a draft and
an output is counted there. The host judges each pair that came up, once, however often it did.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from losscheck.checks.harness.counting import Counting
from losscheck.checks.harness.enumeration import Experiment
from losscheck.checks.harness.outputs import CheckedOutput
from losscheck.checks.verifier.calling import Verifier
from losscheck.checks.verifier.cases import Batch
from losscheck.reference.sampling import draw_many

Sample = Callable[[int], Counter[CheckedOutput]]


def experiment_of(verifier: Verifier) -> Experiment:
    run = verifier.run
    chances, batches = zip(*verifier.drafter.every_draft(), strict=True)

    def outputs(batch: Batch) -> Counter[CheckedOutput]:
        return _checked(verifier, batch, verifier(batch), np.ones(len(batch.drafts), int))

    def once() -> CheckedOutput:
        index = np.random.default_rng(run.seed()).choice(len(batches), p=chances)
        return next(iter(outputs(batches[index])))

    def one_by_one(count: int) -> Counter[CheckedOutput]:
        return outputs(verifier.drafter.draw(run.rng, count)) if count else Counter()

    if not run.options.batched:
        return Experiment(one_by_one, once, confirmation=128)
    return Experiment(_in_batches(verifier, Batch.joined(batches), chances), once, 4096)


def _in_batches(verifier: Verifier, drafts: Batch, chances: Sequence[float]) -> Sample:
    case, device = verifier.case, verifier.run.device
    table = verifier.tensors(drafts)
    named = {name: rows for name, rows in table.items() if name in verifier.subject.names}
    dtype = torch.float32 if device.type == "mps" else torch.float64
    weights = torch.tensor(chances, dtype=dtype, device=device)
    generator = torch.Generator(device).manual_seed(verifier.run.seed())
    # A cell is the draft's row of the table, and then each id of the output, plus 1.
    shape = (len(chances), *[len(verifier.ids)] * len(case.p))

    def cells(rows: int) -> Tensor:
        index = draw_many(weights, rows, generator)
        shortest = int(table["draft_lengths"][index].min()) if case.ragged else len(case.parents)
        answer = verifier.ask(
            lambda: {name: each.index_select(0, index) for name, each in named.items()},
            rows,
            shortest,
        )
        cell = index
        for column in (answer.on_device((rows, len(case.p)), verifier.ids, device) + 1).unbind(1):
            cell = column.add(cell, alpha=len(verifier.ids))
        return cell

    counting = Counting(verifier.run, cells, int(np.prod(shape)), verifier.elements_per_row)

    def sample(count: int) -> Counter[CheckedOutput]:
        if not count:
            return Counter()
        counts = counting(count).reshape(shape)
        pairs = np.argwhere(counts)
        output = pairs[:, 1:] - 1
        verifier.reached(output)
        return _checked(verifier, drafts.rows(pairs[:, 0]), output, counts[counts > 0])

    return sample


def _checked(
    verifier: Verifier, batch: Batch, output: NDArray, counts: NDArray
) -> Counter[CheckedOutput]:
    """Each row of `output`, which came up as often as `counts` says."""
    tokens, invalid, violations = verifier.validated(batch, output)
    checked: Counter[CheckedOutput] = Counter()
    for row, bad, count in zip(tokens.tolist(), invalid.tolist(), counts.tolist(), strict=True):
        kept = tuple(token for token in row if token >= 0)
        checked[CheckedOutput(kept, violations if bad else ())] += count
    return checked
