"""Trying to reproduce a harmless flip with the model alone, by dtype and by shape."""

from collections.abc import Sequence

import torch
from torch import Tensor

from losscheck.diagnosis.shapes import logits_by_shape, parting_layers
from losscheck.errors import UsageError
from losscheck.judges.greedy.findings import quote
from losscheck.judges.greedy.outputs import GreedyOutput
from losscheck.keywords import Progress
from losscheck.models.devices import dtype_name
from losscheck.models.loading import ModelCopies
from losscheck.report import Divergence, Table
from losscheck.settings import process_logits

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# Each step costs a pass of the model. At the subject's dtype the steps go back far enough to
# retrace most outputs from their prompt; the other dtypes are there for comparison.
_OWN_STEPS, _OTHER_STEPS = 32, 5


def reproduce(
    divergence: Divergence,
    output: GreedyOutput,
    model: ModelCopies,
    dtype: torch.dtype,
    *,
    batch_sizes: Sequence[int],
    layers: bool,
    track: Progress,
) -> Divergence:
    """`divergence` with a table of the choice at its position. `output` is either side's."""
    tokens = [t for t in (divergence.baseline_token, divergence.candidate_token) if t is not None]
    prefix = output.tokens[: divergence.index]
    context, own_steps = output.prompt + prefix, max(1, min(len(prefix), _OWN_STEPS))
    rows, tables = [], []
    chosen: dict[int, str] = {}  # at the subject's dtype, the first shape that takes each token
    try:
        for done, each in enumerate(sorted(_DTYPES, key=lambda other: other != dtype)):
            track("Reproducing the flip", done, len(_DTYPES))
            own, low_precision = each == dtype, model.runnable(each)
            stepped = own_steps if own else min(own_steps, _OTHER_STEPS)
            for shape, raw in logits_by_shape(
                low_precision, context, stepped, batch_sizes if own else ()
            ):
                logits = process_logits(raw, output.settings, [(output.prompt, prefix)])
                rows.append([dtype_name(each), shape, *_cells(logits, tokens, model, context)])
                for token in tokens if own else ():
                    if logits[token] == logits.max():
                        chosen.setdefault(token, shape)
            if own and layers:
                tables.append(parting_layers(low_precision, context, own_steps))
    except UsageError as error:  # a recurrent model has no cache to step through
        outcome = f"It could not be reproduced: {error}."
    else:
        outcome = _outcome(chosen, tokens, dtype)
        columns = ["dtype", "shape", *(quote(model, t, context) for t in tokens), "choice"]
        tables.insert(0, Table(title="Logits without speculation", columns=columns, rows=rows))
    update = {
        "explanation": f"{divergence.explanation} {outcome}",
        "tables": divergence.tables + tables,
    }
    return divergence.model_copy(update=update)


def _cells(logits: Tensor, tokens: list[int], model: ModelCopies, context: list[int]) -> list[str]:
    tied = bool((logits[tokens] == logits.max()).all())
    choice = "tie" if tied else quote(model, int(logits.argmax()), context)
    return [*(f"{logits[token]:.4f}" for token in tokens), choice]


def _outcome(chosen: dict[int, str], tokens: list[int], dtype: torch.dtype) -> str:
    name = dtype_name(dtype)
    if len(chosen) < len(tokens):
        return f"No shape tried here in {name} gives the flip; other kernels round in other ways."
    first, second = (chosen[token] for token in tokens)
    if first == second:
        return f"Reproduced without speculation: in {name}, {first} makes the two equal."
    return (
        f"Reproduced without speculation: in {name}, the baseline's token is a best one in "
        f"{first}, and the candidate's in {second}."
    )
