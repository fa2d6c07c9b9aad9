"""Computing one position in each shape that an engine might use, with no speculation at all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from losscheck.models.precision import without_tf32
from losscheck.reference import CachedModel
from losscheck.report import Table

BLOCK = 5  # four drafts, and the token before them
_PADDING = 3  # by so many tokens the other rows of a padded batch are longer


def logits_by_shape(
    model: Any, context: list[int], stepped: int, batch_sizes: Sequence[int] = ()
) -> Iterator[tuple[str, Tensor]]:
    """The logits after `context`. Decode and block feed its last `stepped` tokens in steps."""
    start, cached = max(1, len(context) - stepped), CachedModel(model)
    _feed(cached, [context[:start]])
    yield "decode", _in_steps(cached, context, start, 1)
    yield f"block of {BLOCK}", _in_steps(cached, context, start, BLOCK)
    yield "prefill", _feed(CachedModel(model), [context])
    for size in batch_sizes:
        longer = context[-_PADDING:] + context
        rows = [context, *[longer if len(longer) <= cached.context else context[:1]] * (size - 1)]
        cached = CachedModel(model)
        if len(context) > 1:
            _feed(cached, [row[:-1] or row for row in rows])
        yield f"padded batch of {size}", _feed(cached, rows)


def parting_layers(model: Any, context: list[int], stepped: int) -> Table:
    """Each module's output at the last token, in decode against prefill, until they differ."""
    start, cached = max(1, len(context) - stepped), CachedModel(model)
    _feed(cached, [context[:start]])
    decode = _outputs(model, partial(_in_steps, cached, context, start, 1))
    prefill = _outputs(model, partial(_feed, CachedModel(model), [context]))
    rows = []
    for name, expected in prefill.items():
        if name in decode and (unequal := int((decode[name] != expected).sum())):
            relative = (decode[name] - expected).norm() / expected.norm()
            rows.append([name, f"{unequal} of {len(expected)}", f"{relative:.1e}"])
    title = f"first part at {rows[0][0]}" if rows else "are equal in every layer"
    return Table(
        title=f"Decode and prefill {title}",
        columns=["module", "values that differ", "relative difference"],
        rows=[*rows[: -1 : max(1, len(rows) // 6)], *rows[-1:]],
    )


def _in_steps(cached: CachedModel, context: list[int], start: int, width: int) -> Tensor:
    """Feed what follows `start`, `width` tokens at a time; the first step may be shorter."""
    for stop in reversed(range(len(context) - width, start, -width)):
        _feed(cached, [context[:stop]], stop - start)
        start = stop
    return _feed(cached, [context], max(1, len(context) - start))


@torch.inference_mode()
def _feed(cached: CachedModel, rows: Sequence[list[int]], count: int = 1) -> Tensor:
    with without_tf32():
        return cached.logits(dict(enumerate(rows)), count)[0, -1].float()


def _outputs(model: Any, run: Callable[[], Any]) -> dict[str, Tensor]:
    """What each innermost module last gave for the last token, in the order of the calls."""
    seen: dict[str, Tensor] = {}

    def keep(name: str, module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 3 and output.is_floating_point():
            seen[name] = output[0, -1].float()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not any(True for _ in module.children()):
                hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        run()
    return seen
