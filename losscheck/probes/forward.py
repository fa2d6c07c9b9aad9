"""A probe's forward pass in float64, for every family, computing only the rows that are asked for.

It gives what transformers gives in float64, many times faster: the last layer skips the prompt,
the first looks only as far as its heads reach, weights that are all zero are left out, and the
work on a long prompt is kept for the next that starts alike.
"""

import functools
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from losscheck.probes import circuits
from losscheck.probes.circuits import HEAD_SIZE, HEADS, WIDTH
from losscheck.probes.layout import Checkpoint, norm_offset
from losscheck.probes.recurrent import gated_delta

_BATCH_TOKENS = 4096  # with padding; a longer sequence goes alone
_QUERIES = 128  # in one call of attention
_LONG = 512  # tokens in a prompt that is worth keeping
_KEPT = 12  # such prompts, of 8 MiB at most


class Network:
    """A checkpoint's layers. `weights` has each norm's offset added.

    In half precision it computes as engines do: sums in float32, and each result rounded.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype = torch.float64) -> None:
        self.config, self.dtype = checkpoint.config, dtype
        self.wide = torch.promote_types(dtype, torch.float32)
        self.gemma = self.config["model_type"] == "gemma3_text"
        self.weights = {
            name.removesuffix(".weight"): torch.tensor(weight, dtype=self.wide)
            + norm_offset(name, self.config)
            for name, weight in checkpoint.weights.items()
        }
        for name in [name for name in self.weights if name.endswith("down_proj")]:
            used, mlp = self.weights[name].any(0), name.removesuffix("down_proj")
            self.weights[name] = self.weights[name][:, used]
            for part in ("gate_proj", "up_proj"):
                self.weights[mlp + part] = self.weights[mlp + part][used]
        kinds = self.config.get("layer_types") or [None] * self.config["num_hidden_layers"]
        self.layers = [  # those that write anything, and how far back each one reads
            (f"model.layers.{i}", self._reach(i, kind))
            for i, kind in enumerate(kinds)
            if kind == "linear_attention"
            or self.weights[f"model.layers.{i}.self_attn.o_proj"].any()
        ]
        self.embedding = torch.nn.Embedding.from_pretrained(
            self.weights["model.embed_tokens"].to(dtype)
        )
        self._kept: deque[tuple[Tensor, Tensor]] = deque(maxlen=_KEPT)
        self._last: tuple[object, Tensor] = (None, torch.empty(0))

    def _reach(self, layer: int, kind: str | None) -> int | None:
        if kind == "linear_attention":
            return circuits.STATE_REACH
        window = self.config["sliding_window"] if kind == "sliding_attention" else None
        return min(circuits.RECENT_REACH, window or circuits.RECENT_REACH) if layer == 0 else window

    def final_states(self, sequences: Sequence[Sequence[int]], first_rows: Sequence[int]) -> Tensor:
        """What the output layer reads in each sequence from its first row on, end to end."""
        if self.embedding._forward_hooks:  # it may round differently at each call
            return self._final_states(sequences, first_rows)
        if (last := self._last)[0] != (sequences, first_rows):  # a draft asks for them again
            last = self._last = (sequences, first_rows), self._final_states(sequences, first_rows)
        return last[1]

    def _final_states(
        self, sequences: Sequence[Sequence[int]], first_rows: Sequence[int]
    ) -> Tensor:
        found = {}
        for batch in _batches([len(sequence) for sequence in sequences], first_rows):
            ids = np.zeros((len(batch), max(len(sequences[i]) for i in batch)), dtype=np.int64)
            for row, i in zip(ids, batch, strict=True):
                row[: len(sequences[i])] = sequences[i]
            first = min(first_rows[i] for i in batch)
            for states, i in zip(self.states(torch.from_numpy(ids), first), batch, strict=True):
                found[i] = states[first_rows[i] - first : len(sequences[i]) - first]
        return torch.cat([found[i] for i in range(len(sequences))])

    def states(self, ids: Tensor, first: int = 0) -> Tensor:
        """`[B, T - first, WIDTH]`, after the last norm."""
        if first < _LONG or self.embedding._forward_hooks:
            x = self.early_layers(ids)
        else:
            x = torch.cat([self._resumed(row) for row in ids])
        return self.norm("model.norm", self.block(self.layers[-1][0], x, first))

    def _resumed(self, ids: Tensor) -> Tensor:
        """`early_layers`, which see only so far back, run from where a kept sequence differs."""
        known = [x[:, : _shared(ids, kept)] for kept, x in list(self._kept)]
        head = max(known, key=Tensor.numel, default=torch.empty(1, 0, WIDTH, dtype=self.dtype))
        start = head.shape[1]
        if start == len(ids):
            return head
        origin = max(0, start - sum(reach or len(ids) for _, reach in self.layers[:-1]))
        x = torch.cat([head, self.early_layers(ids[None, origin:], origin)[:, start - origin :]], 1)
        self._kept.append((ids, x))
        return x

    def early_layers(self, ids: Tensor, origin: int = 0) -> Tensor:
        """What the last layer reads, for tokens from position `origin` on."""
        x = self.embedding(ids)
        if self.gemma:
            x *= torch.tensor(WIDTH**0.5, dtype=self.dtype)
        for name, reach in self.layers[:-1]:
            x = self.block(name, x, 0, reach, origin)
        return x

    def block(
        self, name: str, x: Tensor, first: int = 0, reach: int | None = None, origin: int = 0
    ) -> Tensor:
        """One layer's output, from row `first` on."""
        normed = self.norm(f"{name}.input_layernorm", x)
        if f"{name}.linear_attn.A_log" in self.weights:
            prefix = f"{name}.linear_attn."
            weights = {key.removeprefix(prefix): value for key, value in self.weights.items()}
            mixed = gated_delta(weights, normed, self.config["rms_norm_eps"])[:, first:]
        else:
            mixed = self.attention(f"{name}.self_attn", normed, first, reach, origin)
        after = f"{name}.post_attention_layernorm"
        if not self.gemma:
            x = mixed.add_(x[:, first:])
            return self.mlp(f"{name}.mlp", self.norm(after, x)).add_(x)
        x = self.norm(after, mixed).add_(x[:, first:])
        fed = self.mlp(f"{name}.mlp", self.norm(f"{name}.pre_feedforward_layernorm", x))
        return self.norm(f"{name}.post_feedforward_layernorm", fed).add_(x)

    def attention(
        self, name: str, x: Tensor, first: int, reach: int | None, origin: int = 0
    ) -> Tensor:
        query = self.linear(f"{name}.q_proj", x[:, first:]).unflatten(-1, (HEADS, -1))
        query, gate = query[..., :HEAD_SIZE], query[..., HEAD_SIZE:]
        key, value = (self.linear(f"{name}.{part}_proj", x)[:, :, None] for part in "kv")
        if f"{name}.q_norm" in self.weights:
            query, key = self.norm(f"{name}.q_norm", query), self.norm(f"{name}.k_norm", key)
        query, key, value = (
            t.to(self.wide) for t in (_rotated(query, origin + first), _rotated(key, origin), value)
        )
        read = _attend(query, key, value, reach).to(self.dtype)
        if gate.numel():
            read *= gate.sigmoid()
        return self.linear(f"{name}.o_proj", read.flatten(2))

    def mlp(self, name: str, x: Tensor) -> Tensor:
        if f"{name}.gate" in self.weights:
            scores, chosen = self.linear(f"{name}.gate", x).topk(self.config["num_experts_per_tok"])
            shares, total = scores.softmax(-1), torch.zeros_like(x)
            for expert in range(self.config["num_experts"]):
                share = (shares * (chosen == expert)).sum(-1, keepdim=True)
                total.addcmul_(self.mlp(f"{name}.experts.{expert}", x), share)
            return total
        gate = self.linear(f"{name}.gate_proj", x)
        gate = functional.gelu(gate, approximate="tanh") if self.gemma else functional.silu(gate)
        return self.linear(f"{name}.down_proj", gate.mul_(self.linear(f"{name}.up_proj", x)))

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.wide), self.weights[name]).to(self.dtype)

    def norm(self, name: str, x: Tensor) -> Tensor:
        x = x.to(self.wide)
        square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() / x.shape[-1]
        unit = x * (square + self.config["rms_norm_eps"]).rsqrt_()
        if norm_offset(name, self.config):  # these architectures round once, and the others twice
            return unit.mul_(self.weights[name]).to(self.dtype)
        return unit.to(self.dtype).mul_(self.weights[name].to(self.dtype))


def _shared(first: Tensor, second: Tensor) -> int:
    """The length of the prefix that two rows of ids have in common."""
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())


def _batches(lengths: Sequence[int], first_rows: Sequence[int]) -> Iterator[list[int]]:
    """Indices of sequences that are about as long, and start about as late."""
    batch: list[int] = []
    longest = 0
    for i in sorted(range(len(lengths)), key=lambda i: (lengths[i] // 32, first_rows[i])):
        longest = max(longest, lengths[i])
        if batch and longest * (len(batch) + 1) > _BATCH_TOKENS:
            yield batch
            batch, longest = [], lengths[i]
        batch.append(i)
    if batch:
        yield batch


def _attend(query: Tensor, key: Tensor, value: Tensor, reach: int | None) -> Tensor:
    """Causal attention over `[B, T, heads, HEAD_SIZE]`; the queries are those of the last rows."""
    result, first = torch.empty_like(query), key.shape[1] - query.shape[1]
    step, mask = (_QUERIES if reach is None else 32), _mask(reach, query.dtype)
    for start in range(first, key.shape[1], step):
        end = min(start + step, key.shape[1])
        oldest = 0 if reach is None else max(0, start - reach + 1)
        rows, shift = slice(start - first, end - first), circuits.CONTEXT_LENGTH - start
        result[:, rows] = functional.scaled_dot_product_attention(
            query[:, rows].transpose(1, 2),
            key[:, oldest:end].transpose(1, 2),
            value[:, oldest:end].transpose(1, 2),
            mask[: end - start, oldest + shift : end + shift],
            enable_gqa=True,
        ).transpose(1, 2)
    return result


@functools.cache
def _mask(reach: int | None, dtype: torch.dtype) -> Tensor:
    """For queries from position CONTEXT_LENGTH on. Every other mask is a slice of it."""
    positions = torch.arange(circuits.CONTEXT_LENGTH + _QUERIES)
    distance = positions[-_QUERIES:, None] - positions
    hidden = (distance < 0) | (distance >= (reach or len(positions)))
    return torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _rotated(x: Tensor, first: int) -> Tensor:
    cos, sin = (table[first : first + x.shape[1], None] for table in _rotations(x.dtype))
    return (x * cos).add_(x.roll(HEAD_SIZE // 2, -1).mul_(sin))


@functools.cache
def _rotations(dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The angles are float32 products, as in transformers, vLLM and SGLang."""
    frequencies = 1 / circuits.ROPE_THETA ** (torch.arange(0, HEAD_SIZE, 2).float() / HEAD_SIZE)
    angles = torch.outer(torch.arange(circuits.CONTEXT_LENGTH).float(), frequencies).double()
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return cos.repeat(1, 2), torch.cat([-sin, sin], 1)
