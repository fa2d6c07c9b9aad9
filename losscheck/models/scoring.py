"""Teacher-forced logits for given tokens: batched, in chunks, and flat in memory."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from losscheck.errors import UsageError
from losscheck.models.compat import vocabulary_size
from losscheck.models.devices import keep_freed_memory
from losscheck.models.loading import require_fit
from losscheck.models.precision import ScoringModel, widened_product, without_tf32
from losscheck.models.rotary import short_length
from losscheck.models.weights import is_spread

Scored = tuple[Sequence[int], Sequence[int]]
"""A prompt, and the tokens that followed it."""

_CPU_BATCH_TOKENS = 1024  # larger batches are no faster
# A small chunk reuses its memory, but each one reads the whole head. So a chunk grows to an eighth
# of the head's size, within these limits: 8 and 64 MiB in float32.
_CPU_CHUNK_LOGITS = (2**21, 2**24)
_CPU_HEAD_SHARE = 1 / 8
_CPU_LEAST_ROWS = 16  # with fewer, a matrix product waits on memory
_GPU_BATCH_TOKENS = 8192
_GPU_CHUNK_SHARE = 1 / 32  # of the free memory: a caller makes several copies of a chunk
_PADDING_SHARE = 0.1  # the most work that one batch may waste
# A spread model is read anew in each pass. From a disk of 2 GB/s that takes 1 ns a parameter, in
# which 16 cores multiply 500 tokens and a GPU 20,000. Fewer passes are then worth more padding.
_SPREAD_CPU_TOKENS, _SPREAD_GPU_TOKENS = 4096, 32_768
_SPREAD_PADDING_SHARE = 0.25


@dataclass(frozen=True)
class Chunk:
    sequence: int  # the index among the sequences given
    start: int  # the index of its first token in that sequence's output
    logits: Tensor  # [T, V] float32; row i is what token `start + i` was chosen from


def score(
    model: Any,
    sequences: Iterable[Scored],
    *,
    batch_tokens: int | None = None,
    chunk_rows: int | None = None,
    unrounded: bool = False,
) -> Iterator[Chunk]:
    """The model's logits at every output token, in order. An empty output gives no chunk.

    `sequences` is read about `batch_tokens` ahead of the chunks given back. With `unrounded`, a
    half-precision model's logits skip their last rounding, unless it scales or caps them.
    """
    keep_freed_memory()
    usual = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _GPU_BATCH_TOKENS
    batch_tokens = batch_tokens or tokens_worth_a_pass(model) or usual
    for window in _windows(model, sequences, batch_tokens):
        try:
            hidden, head = _hidden_states(model, [scored for _, scored in window], batch_tokens)
        except torch.OutOfMemoryError as error:
            message = f"{model.device} ran out of memory; give the weights less with --max-memory"
            raise UsageError(message) from error
        if unrounded and isinstance(head, torch.nn.Linear):
            head = partial(widened_product, head)
        spans = [(index, len(tokens)) for index, (_, tokens) in window]
        blocks = hidden.split(chunk_rows or _rows_that_fit(model, hidden.shape[-1]))
        yield from _dealt((_logits(head, block) for block in blocks), spans)


def tokens_worth_a_pass(model: Any) -> int:
    """How many tokens to gather before scoring them. 0 for a model that is all on its device."""
    if not is_spread(model):
        return 0
    return _SPREAD_CPU_TOKENS if model.device.type == "cpu" else _SPREAD_GPU_TOKENS


def _windows(
    model: Any, sequences: Iterable[Scored], size: int
) -> Iterator[list[tuple[int, Scored]]]:
    window: list[tuple[int, Scored]] = []
    held = 0
    for index, (prompt, tokens) in enumerate(sequences):
        require_fit(model.config, prompt, tokens, f"generation {index + 1}")
        if tokens:
            window.append((index, (prompt, tokens)))
            held += len(prompt) + len(tokens)
        if held >= size:
            yield window
            window, held = [], 0
    if window:
        yield window


def _batches(lengths: list[int], size: int, spread: bool) -> Iterator[list[int]]:
    """Indices grouped so that their lengths are alike, the longest of each group first."""
    batch: list[int] = []
    used = 0
    # The line that fills a window would otherwise take a pass of its own.
    most, share = (2 * size, _SPREAD_PADDING_SHARE) if spread else (size, _PADDING_SHARE)
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        padded = (len(batch) + 1) * lengths[batch[0]] if batch else 0
        if padded > most or used + lengths[index] < (1 - share) * padded:
            yield batch
            batch, used = [], 0
        batch.append(index)
        used += lengths[index]
    yield batch


@torch.no_grad()
def _hidden_states(
    model: Any, window: list[Scored], batch_tokens: int
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """What the head would read at each output token, and the function from that to logits."""
    inputs = [[*prompt, *tokens[:-1]] for prompt, tokens in window]
    if isinstance(model, ScoringModel):
        first_rows = [len(prompt) - 1 for prompt, _ in window]
        return model.final_states(inputs, first_rows), model.get_output_embeddings()
    # With LongRoPE a pass that is longer than `short` turns every position another way. So the
    # rows up to there come from passes that end there, and no row depends on what else is scored.
    short = short_length(model.config) or max(map(len, inputs))
    states: list[list[Tensor]] = [[] for _ in window]
    for start, stop in ((0, short), (short, None)):
        parts = [
            (index, ids[:stop], first)
            for index, (ids, (prompt, _)) in enumerate(zip(inputs, window, strict=True))
            if (first := max(len(prompt) - 1, start)) < len(ids[:stop])
        ]
        lengths = [len(ids) for _, ids, _ in parts]
        for batch in _batches(lengths, batch_tokens, is_spread(model)) if parts else ():
            # Padding on the right needs no mask: no token attends to a later one.
            rows = [parts[place] for place in batch]
            padded = [ids + [0] * (len(rows[0][1]) - len(ids)) for _, ids, _ in rows]
            hidden, head = _split_forward(model, torch.tensor(padded, device=model.device))
            for row, (index, ids, first) in enumerate(rows):
                states[index].append(hidden[row, first : len(ids)])
    return torch.cat([part for each in states for part in each]), head


def _split_forward(model: Any, ids: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Run the model up to its head, without making logits for every position.

    The head's output is swapped for a ramp. If the ramp comes back changed, the model scales or
    caps its logits, and each chunk has to go through the model's own forward pass, less its layers.
    """
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        return _forward(model, ids), lambda logits: logits
    seen: list[Tensor] = []
    body, body_outputs = getattr(model, "base_model", model), []
    ramp = torch.linspace(-100, 100, head.out_features, device=ids.device).to(head.weight.dtype)

    def keep_input(_: Any, inputs: tuple[Tensor]) -> Tensor:
        seen.append(inputs[0])
        return inputs[0][:1, :0]

    with (
        body.register_forward_hook(lambda *call: body_outputs.append(call[-1])),
        head.register_forward_pre_hook(keep_input),
        head.register_forward_hook(lambda *_: ramp.clone()[None, None]),
    ):
        logits = _forward(model, ids)
    if not seen:  # the model uses the head's weights without calling it
        return logits, lambda logits: logits
    if torch.equal(logits.flatten().float(), ramp.float()):
        return seen[0], head

    apart = body_outputs and head not in body.modules()  # an adapter's wrapper holds both
    shell = _without_layers(model, body_outputs[-1]) if apart else model

    def through_model(hidden: Tensor) -> Tensor:
        with head.register_forward_pre_hook(lambda *_: hidden[None]):
            return _forward(shell, ids[:1, :1])[0]

    return seen[0], through_model


def _without_layers(model: Any, output: Any) -> Any:
    """A shallow copy of `model` whose body gives `output` at once, and so reads no weights."""
    body, shell = copy.copy(model.base_model), copy.copy(model)
    body.forward = lambda *_, **__: output
    shell._modules = {
        name: body if child is model.base_model else child for name, child in model._modules.items()
    }
    return shell


def _forward(model: Any, ids: Tensor) -> Tensor:
    with without_tf32():
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits


@torch.no_grad()
def _logits(head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    with without_tf32():
        return head(hidden).float()


def _rows_that_fit(model: Any, width: int) -> int:
    vocabulary, (least, most) = vocabulary_size(model.config), _CPU_CHUNK_LOGITS
    rows = max(int(width * _CPU_HEAD_SHARE), _CPU_LEAST_ROWS)
    logits = min(max(rows * vocabulary, least), most)
    if model.device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(model.device)
        logits = int(free * _GPU_CHUNK_SHARE) // torch.float32.itemsize
    return max(1, logits // vocabulary)


def _dealt(blocks: Iterator[Tensor], spans: list[tuple[int, int]]) -> Iterator[Chunk]:
    """Cut blocks of rows, which run across sequences, at the ends of the sequences."""
    block = None
    for sequence, length in spans:
        start = 0
        while start < length:
            if block is None:
                block = next(blocks)
            count = min(length - start, len(block))
            yield Chunk(sequence, start, block[:count])
            block = block[count:] if count < len(block) else None
            start += count
