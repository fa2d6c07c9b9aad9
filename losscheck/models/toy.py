"""A toy language model: a two-layer GPT-2 with random weights, computed in numpy.

Its logits depend on the whole prefix and on absolute position, so a stale cache entry, a wrong
mask or a shifted position changes them. Two layers make the cached entries depend on their
context too. The weights come from numpy, so they are the same under any release of torch.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

WIDTH, HEADS, LAYERS, POSITIONS = 16, 2, 2, 512
NORM_EPSILON = 1e-5
_QUERIES = 64  # of a long input, attended at once

Array = NDArray[Any]
Weights = Mapping[str, Array]
Cache = Callable[[int, Array, Array], tuple[Array, Array]]
"""Takes a layer's new keys and values `[B, HEADS, T, D]`, and returns all that it holds."""


@dataclass(frozen=True)
class Toy:
    vocabulary: int
    seed: int = 0
    noise: float = 0.0  # from 0 to 1: how much of the output layer is replaced, to make a draft
    scale: float = 1.0  # about the standard deviation of the logits
    tied: bool = False  # tokens 1 and 2 get exactly the same logit, often the highest
    decoy: float | None = None  # a fixed logit for the last token
    positions: int = POSITIONS
    sharpness: float = 1.0  # multiplies the scores, so that attention picks a few of thousands
    reserved: tuple[int, ...] = ()  # ids that get no chance
    cut_from: int | None = None  # it is a toy of this larger vocabulary, less the last tokens

    family: ClassVar[str] = "attention"

    @property
    def rounding(self) -> float:
        """What rounding does to its logits, as a multiple of what it does in a default toy."""
        return self.scale * self.sharpness

    @property
    def head(self) -> Array:
        return weights_of(self)["lm_head.weight"]

    def final_states(self, ids: Array) -> Array:
        """What the output layer reads, `[B, T, width]`."""
        length = ids.shape[1]
        return forward(headless(weights_of(self)), ids, np.arange(length), causal(length))

    def exact(self, ids: Array) -> Array:
        length = ids.shape[1]
        return forward(weights_of(self, np.float64), ids, np.arange(length), causal(length))

    def build(
        self,
        dtype: torch.dtype,
        device: torch.device | str,
        on_call: Callable[[int], None] | None = None,
    ) -> Any:
        """It as a `transformers` model. `on_call` is told how many tokens each pass computes."""
        from losscheck.models.toy_module import build_module  # importing transformers takes seconds

        return build_module(self, dtype, device, on_call)

    def output_layer(self, head: Array, other: Array, bias: Array) -> Array:
        """From two tables `[V, width]` of unit logits, and the row that gives a logit of 1."""
        head = (np.sqrt(1 - self.noise**2) * head + self.noise * other) * self.scale
        if self.tied:
            head[1:3] = self.scale * bias
        if self.decoy is not None:
            head[-1] = self.decoy * bias
        head[list(self.reserved)] = -(1000 + 8 * self.scale) * bias  # far below any other logit
        return head[: self.vocabulary]


@functools.lru_cache(maxsize=64)
def weights_of(toy: Toy, dtype: type = np.float32) -> Weights:
    """The weights, under GPT-2's names. Every dtype holds them without rounding."""
    size = toy.cut_from or toy.vocabulary
    rng = np.random.default_rng([toy.seed, size])

    def matrix(rows: int, columns: int, gain: float = 1.0) -> Array:
        return rng.standard_normal((rows, columns)) * gain / np.sqrt(rows)

    weights = {
        "wte.weight": rng.standard_normal((size, WIDTH)),
        "wpe.weight": rng.standard_normal((POSITIONS, WIDTH)),
    }
    for layer in range(LAYERS):
        # Attention is sharp and loud, so that one wrong entry in a long cache still shows.
        for name, weight in {
            "attn.c_attn": matrix(WIDTH, 3 * WIDTH, 1.3),
            "attn.c_proj": matrix(WIDTH, WIDTH, 1.5),
            "mlp.c_fc": matrix(WIDTH, WIDTH),
            "mlp.c_proj": matrix(WIDTH, WIDTH),
        }.items():
            weights[f"h.{layer}.{name}.weight"] = weight
            weights[f"h.{layer}.{name}.bias"] = np.zeros(weight.shape[1])
        weights[f"h.{layer}.attn.c_attn.weight"][:, :WIDTH] *= toy.sharpness
    for norm in (*(f"h.{layer}.ln_{i}" for layer in range(LAYERS) for i in (1, 2)), "ln_f"):
        weights[f"{norm}.weight"], weights[f"{norm}.bias"] = np.ones(WIDTH), np.zeros(WIDTH)
    # Feature 0 leaves the last norm as the constant 1, which gives the output layer a bias.
    weights["ln_f.weight"][0], weights["ln_f.bias"][0] = 0, 1
    named = {f"transformer.{name}": _representable(weight) for name, weight in weights.items()}
    head, other = matrix(WIDTH, size).T, matrix(WIDTH, size).T
    features = _features(named, rng.integers(size, size=(32, 16)))
    head, other = _standardised(head, features), _standardised(other, features)
    later = rng.standard_normal((toy.positions - POSITIONS, WIDTH))
    named["transformer.wpe.weight"] = np.concatenate([named["transformer.wpe.weight"], later])
    named["transformer.wte.weight"] = named["transformer.wte.weight"][: toy.vocabulary]
    named["lm_head.weight"] = toy.output_layer(head, other, np.eye(WIDTH)[0])
    return {
        name: np.ascontiguousarray(_representable(weight), dtype=dtype)
        for name, weight in named.items()
    }


def forward(
    weights: Weights,
    ids: Array,
    positions: Array,
    visible: Array | None,
    cache: Cache | None = None,
) -> Array:
    """Logits `[B, T, V]` for ids `[B, T]`. `visible [..., T, S]` says who attends to whom."""
    x = weights["transformer.wte.weight"].take(ids, 0)
    x += weights["transformer.wpe.weight"].take(positions, 0)
    # At this size the time goes on numpy's dispatch, which is least for `dot` on flat rows.
    (batch, length), x = ids.shape, x.reshape(-1, WIDTH)
    hidden = None if visible is None else ~visible
    for layer, (attend, mix, widen, narrow) in enumerate(_MATRICES):
        heads = _norm(x).dot(weights[attend]).reshape(batch, length, 3, HEADS, -1)
        heads = heads.transpose(2, 0, 3, 1, 4)
        key, value = (heads[1], heads[2]) if cache is None else cache(layer, heads[1], heads[2])
        attended = (_attend if length <= POSITIONS else _in_parts)(heads[0], key, value, hidden)
        x += attended.swapaxes(1, 2).reshape(x.shape).dot(weights[mix])
        x += np.maximum(_norm(x).dot(weights[widen]), 0).dot(weights[narrow])
    x = _norm(x)
    x[:, 0] = 1
    return x.dot(weights["lm_head.weight"].T).reshape(batch, length, -1)


def _attend(query: Array, key: Array, value: Array, hidden: Array | None) -> Array:
    scores = query * (WIDTH // HEADS) ** -0.5 @ key.swapaxes(-1, -2)
    if hidden is not None:
        np.copyto(scores, -1e30, where=hidden)
    scores -= np.maximum.reduce(scores, -1, keepdims=True)
    attended = np.exp(scores, out=scores) @ value
    attended /= np.add.reduce(scores, -1, keepdims=True)
    return attended


def _in_parts(query: Array, key: Array, value: Array, hidden: Array | None) -> Array:
    """A few queries at a time, each part up to the last slot that it sees."""
    parts = []
    for start in range(0, query.shape[-2], _QUERIES):
        rows, end, mask = slice(start, start + _QUERIES), key.shape[-2], None
        if hidden is not None:
            end -= int(np.flip(hidden[..., rows, :].reshape(-1, end).all(0)).argmin())
            mask = hidden[..., rows, :end]
        parts.append(_attend(query[:, :, rows], key[:, :, :end], value[:, :, :end], mask))
    return np.concatenate(parts, -2)


def headless(weights: Weights) -> Weights:
    """With these, `forward` gives what the output layer reads."""
    return {**weights, "lm_head.weight": np.eye(WIDTH)}


def causal(length: int, past: int = 0) -> Array | None:
    """What each of `length` new tokens sees after `past` cached ones; None means everything."""
    if length == 1:
        return None
    end = past + length
    return _CAUSAL[past:end, :end] if end <= POSITIONS else np.tri(length, end, past, dtype=bool)


def exact_logits(toy: Toy, sequences: Sequence[Sequence[int]] | Array) -> Array:
    """Logits in float64 for sequences of one length, with no cache and no padding."""
    return toy.exact(np.asarray(sequences))


def toy_model(
    vocabulary: int,
    *,
    seed: int = 0,
    noise: float = 0.0,
    tied: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> Any:
    """A toy as a `transformers` causal LM. With `noise`, it is a draft for the one without."""
    return Toy(vocabulary, seed, noise, tied=tied).build(dtype, device)


_CAUSAL = np.tri(POSITIONS, dtype=bool)
_MATRICES = [
    [
        f"transformer.h.{layer}.{name}.weight"
        for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    ]
    for layer in range(LAYERS)
]
# By item size: a product with the first gives each feature its row's mean, and the second takes
# the mean away.
_MEAN = {size: np.full((WIDTH, WIDTH), 1 / WIDTH, dtype=f"f{size}") for size in (4, 8)}
_CENTRE = {size: np.eye(WIDTH, dtype=mean.dtype) - mean for size, mean in _MEAN.items()}


def _features(weights: Weights, ids: Array) -> Array:
    """What the output layer sees over `ids`, as `[N, WIDTH]`."""
    length, bare = ids.shape[1], headless(weights)
    return forward(bare, ids, np.arange(length), causal(length))[:, 4:].reshape(-1, WIDTH)


def _standardised(head: Array, features: Array) -> Array:
    """Each token's logit gets mean 0 and variance 1, so that context decides which is best."""
    head = head / np.sqrt(((head @ np.cov(features.T)) * head).sum(-1, keepdims=True))
    head[:, 0] -= head @ features.mean(0)
    return head


def _norm(x: Array) -> Array:
    x = x.dot(_CENTRE[x.itemsize])
    x /= np.sqrt((x * x).dot(_MEAN[x.itemsize]) + NORM_EPSILON)
    return x


def _representable(values: Array) -> Array:
    """Rounded to bfloat16's 8 bits, and to a grid that float16 can hold near 0."""
    fraction, exponent = np.frexp(values)
    return np.round(np.ldexp(np.round(fraction * 256) / 256, exponent) * 2**14) / 2**14
