"""A probe's forward pass over a paged cache, in numpy. Each token is a row of its own."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from scipy.special import expit

from losscheck.probes.circuits import HEAD_SIZE, HEADS, RECENT_REACH, STATE_HEAD_SIZE, WIDTH, Array
from losscheck.probes.layout import norm_offset

BLOCK = 16  # positions
_GATHERED = 4096  # cache entries that one call of attention reads, which keeps its arrays small
_CHANNELS = 32  # of a recurrent head; a probe leaves the others at 0


class Model:
    """A probe's draft is its target with another output layer, so they share all the rest."""

    def __init__(
        self, target: Path, draft: Path | None, dtype: str, blocks: int, context: int
    ) -> None:
        self.config, self.dtype = json.loads((target / "config.json").read_text()), dtype
        self.context = context
        self.weights = {
            name.removesuffix(".weight"): weight + norm_offset(name, self.config)
            for name, weight in load_file(target / "model.safetensors").items()
        }
        if draft:
            self.weights["draft_head"] = load_file(draft / "model.safetensors")["lm_head.weight"]
        self.gemma = self.config["model_type"] == "gemma3_text"
        self.layers = [  # those that write anything
            i
            for i in range(self.config["num_hidden_layers"])
            if self.weights.get(f"model.layers.{i}.self_attn.o_proj", np.ones(1)).any()
        ]
        # Keys and values; or, for a recurrent layer, what its convolution reads.
        self.cache = {i: np.zeros((blocks, BLOCK, WIDTH), np.float32) for i in self.layers}
        # The recurrent state after each position, so that a rollback needs no more than a crop.
        self.states = np.zeros((blocks, BLOCK, HEADS, _CHANNELS, _CHANNELS), np.float32)
        pairs = np.arange(0, HEAD_SIZE, 2, dtype=np.float32) / HEAD_SIZE
        angles = np.outer(
            np.arange(self.context, dtype=np.float32), self.config["rope_theta"] ** -pairs
        )
        self.cos, self.sin = np.cos(angles)[:, None], np.sin(angles)[:, None]

    def forward(self, tokens: Array, positions: Array, tables: Array, read: bool = True) -> Array:
        """Write each token's cache entries, and if `read`, give what the output layer reads.

        `tables [rows, blocks]` lists the blocks of each token's sequence.
        """
        x = self.weights["model.embed_tokens"][tokens]
        x = self.rounded(x * WIDTH**0.5) if self.gemma else x
        for i in self.layers:
            name = f"model.layers.{i}"
            normed = self.norm(f"{name}.input_layernorm", x)
            if f"{name}.linear_attn.A_log" in self.weights:
                mixed = self.recurrent(i, normed, positions, tables)
            else:
                self.write(i, normed, positions, tables)
                if i == self.layers[-1] and not read:
                    return x[:0]
                mixed = self.attention(i, normed, positions, tables)
            if self.gemma:
                x = self.rounded(x + self.norm(f"{name}.post_attention_layernorm", mixed))
                fed = self.mlp(f"{name}.mlp", self.norm(f"{name}.pre_feedforward_layernorm", x))
                fed = self.norm(f"{name}.post_feedforward_layernorm", fed)
            else:
                x = self.rounded(x + mixed)
                fed = self.mlp(f"{name}.mlp", self.norm(f"{name}.post_attention_layernorm", x))
            x = self.rounded(x + fed)
        return self.norm("model.norm", x)

    def write(self, layer: int, x: Array, positions: Array, tables: Array) -> None:
        name = f"model.layers.{layer}.self_attn"
        key = self.norm(f"{name}.k_norm", self.linear(f"{name}.k_proj", x))
        entry = self.rotated(key[:, None], positions)[:, 0], self.linear(f"{name}.v_proj", x)
        self.cache[layer][slots(tables, positions)] = np.concatenate(entry, 1)

    def attention(self, layer: int, x: Array, positions: Array, tables: Array) -> Array:
        name, reach = f"model.layers.{layer}.self_attn", self.reach(layer)
        query = self.linear(f"{name}.q_proj", x).reshape(len(x), HEADS, -1)
        query, gate = query[..., :HEAD_SIZE], query[..., HEAD_SIZE:]
        query = self.rotated(self.norm(f"{name}.q_norm", query), positions) / HEAD_SIZE**0.5
        step = max(1, _GATHERED // min(reach, int(positions.max()) + 1))
        parts = [slice(start, start + step) for start in range(0, len(x), step)]
        read = np.concatenate(
            [_attend(query[p], self.cache[layer], positions[p], tables[p], reach) for p in parts]
        )
        read = self.rounded(read * expit(gate) if gate.size else read)
        return self.linear(f"{name}.o_proj", read.reshape(len(x), -1))

    def reach(self, layer: int) -> int:
        """How many positions a layer sees. A probe's first gives no weight to older ones."""
        if layer == 0:
            return RECENT_REACH
        slides = self.gemma and self.config["layer_types"][layer] == "sliding_attention"
        return self.config["sliding_window"] if slides else self.context

    def recurrent(self, layer: int, x: Array, positions: Array, tables: Array) -> Array:
        """A gated delta layer (arXiv 2412.06464), with one key head."""
        name, cache = f"model.layers.{layer}.linear_attn", self.cache[layer]

        def used(values: Array) -> Array:
            return values.reshape(len(values), -1, STATE_HEAD_SIZE)[..., :_CHANNELS]

        here, before = slots(tables, positions), slots(tables, positions - 1)
        cache[here] = used(self.linear(f"{name}.in_proj_qkv", x)).reshape(len(x), -1)
        taps = used(self.weights[f"{name}.conv1d"][:, 0].T[::-1]).reshape(-1, WIDTH)
        convolved = np.zeros((len(x), WIDTH), np.float32)
        for back, tap in enumerate(taps):
            convolved += cache[slots(tables, positions - back)] * tap * (positions >= back)[:, None]
        heads = self.rounded(_silu(convolved)).reshape(len(x), -1, _CHANNELS)
        unit = heads[:, :2] / np.sqrt(np.square(heads[:, :2]).sum(-1, keepdims=True) + 1e-6)
        rates = expit(self.linear(f"{name}.in_proj_b", x))[..., None]
        steps = np.logaddexp(
            0, self.linear(f"{name}.in_proj_a", x) + self.weights[f"{name}.dt_bias"]
        )
        decays = np.exp(-np.exp(self.weights[f"{name}.A_log"]) * steps)[..., None, None]
        read = np.zeros((len(x), HEADS, STATE_HEAD_SIZE), np.float32)
        for row, (query, key) in enumerate(unit):
            state = self.states[before[0][row], before[1][row]] * decays[row] * bool(positions[row])
            state += key[:, None] * (rates[row] * (heads[row, 2:] - key @ state))[:, None]
            state[abs(state) < 1e-20] = 0  # subnormal numbers are slow
            self.states[here[0][row], here[1][row]] = state
            read[row, :, :_CHANNELS] = query @ state / STATE_HEAD_SIZE**0.5
        normed = self.norm(f"{name}.norm", self.rounded(read)).reshape(len(x), -1)
        gate = _silu(self.linear(f"{name}.in_proj_z", x))
        return self.linear(f"{name}.out_proj", self.rounded(normed * gate))

    def mlp(self, name: str, x: Array) -> Array:
        if f"{name}.gate" in self.weights:
            scores = self.linear(f"{name}.gate", x)
            edge = np.sort(scores)[:, -self.config["num_experts_per_tok"], None]
            shares = np.exp(scores - edge) * (scores >= edge)
            outputs = [self.mlp(f"{name}.experts.{i}", x) for i in range(shares.shape[1])]
            return np.einsum("re,erw->rw", shares / shares.sum(-1, keepdims=True), outputs)
        gate = self.linear(f"{name}.gate_proj", x)
        gate = _gelu(gate) if self.gemma else _silu(gate)
        gated = self.rounded(gate * self.linear(f"{name}.up_proj", x))
        return self.linear(f"{name}.down_proj", gated)

    def rotated(self, x: Array, positions: Array) -> Array:
        cos, sin = self.cos[positions], self.sin[positions]
        one, other = x[..., : HEAD_SIZE // 2], x[..., HEAD_SIZE // 2 :]
        return self.rounded(np.concatenate([one * cos - other * sin, other * cos + one * sin], -1))

    def linear(self, name: str, x: Array) -> Array:
        return self.rounded(x @ self.weights[name].T)

    def norm(self, name: str, x: Array) -> Array:
        """An RMS norm, where the architecture has one."""
        if name not in self.weights:
            return x
        square = np.einsum("...i,...i", x, x)[..., None] / x.shape[-1]
        return self.rounded(x / np.sqrt(square + self.config["rms_norm_eps"]) * self.weights[name])

    def rounded(self, x: Array) -> Array:
        """To the nearest bfloat16, if that is the dtype: the upper half of a float32."""
        if self.dtype == "float32":
            return x
        bits = x.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def slots(tables: Array, positions: Array) -> tuple[Array, Array]:
    """The block of each position, and its offset there."""
    return tables[np.arange(len(positions)), positions // BLOCK], positions % BLOCK


def _attend(query: Array, cache: Array, positions: Array, tables: Array, reach: int) -> Array:
    first = np.maximum(positions - reach + 1, 0) // BLOCK
    count = int((positions // BLOCK - first).max()) + 1
    columns = np.minimum(first[:, None] + np.arange(count), tables.shape[1] - 1)
    blocks = tables[np.arange(len(tables))[:, None], columns]
    entries = cache.take(blocks, axis=0).reshape(len(tables), count * BLOCK, -1)
    distance = (positions - first * BLOCK)[:, None, None] - np.arange(count * BLOCK)
    scores = query @ entries[..., :HEAD_SIZE].transpose(0, 2, 1)
    scores = np.where((distance >= 0) & (distance < reach), scores, -np.inf)
    # Below the floor a weight adds nothing to a float32 sum, and subnormal numbers are slow.
    weights = np.exp(np.maximum(scores - scores.max(-1, keepdims=True), -50))
    return weights @ entries[..., HEAD_SIZE:] / weights.sum(-1, keepdims=True)


def _silu(x: Array) -> Array:
    return x * (0.5 + 0.5 * np.tanh(x / 2))


def _gelu(x: Array) -> Array:
    return x * (0.5 + 0.5 * np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
