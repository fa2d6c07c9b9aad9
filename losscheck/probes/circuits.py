"""The parts that every probe is built from: weights that are constructed, not drawn.

With random weights, one wrong cache entry among thousands is averaged away. Here each attention
head has a job, and copies a token's code into a segment of the residual stream that is its own.
The output layer adds up one random table for each segment, so a wrong copy is a wrong row of a
table. A large constant channel makes every RMS norm nearly the identity, and gives each
projection a bias.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from losscheck.probes.tokens import EOS_ID, EOS_SWITCH_ID, LETTER_IDS, LIVE_IDS, VOCABULARY_SIZE

Array = NDArray[Any]
Weights = dict[str, Array]

WIDTH, HEADS, HEAD_SIZE, MLP_WIDTH, STATE_HEAD_SIZE = 128, 2, 64, 128, 128
CONTEXT_LENGTH, WINDOW, ROPE_THETA = 8192, 128, 10000.0
EXPERTS = 4
CODE = len(LETTER_IDS)  # a letter's code is one-hot

# The residual stream. Segments hold the codes of: this token; the one before; one of the three
# before that; two scattered reads of the whole context; what the family's own kind of layer
# remembers; and the MLPs' output.
TOKEN, PREVIOUS, EARLIER, FAR_A, FAR_B, MEMORY, MIXED = (
    slice(i * CODE, (i + 1) * CODE) for i in range(7)
)
# Single channels. BALLAST steadies a norm on a layer's output, and is zero otherwise.
CONSTANT, BALLAST, IS_SWITCH, SWITCH_SEEN, EOS_OFF = range(7 * CODE, 7 * CODE + 5)
CHOICE = slice(EOS_OFF + 1, EOS_OFF + 7)  # one of six, by the token: a distance, and two experts
LEVEL = 8.0  # of the constant channel
RMS = 47 / 64  # of the stream: the constant, and about four codes of length 1

RECENT_REACH = 32  # past this distance the recent heads' weights are under float64's rounding
STATE_REACH = 800  # and past this one, what the recurrent layer keeps: it fades by 0.953 a token
# Below the letters even after the largest frequency penalty, 2, over a whole context.
DEAD_LOGIT = -1280.0
# At temperature 2, one EOS in millions of tokens. A logit_bias, at most 100, can undo it.
EOS_OFF_LOGIT = -24.0

FREQUENCIES = ROPE_THETA ** -(np.arange(HEAD_SIZE // 2) / (HEAD_SIZE // 2))
_EYE = np.eye(CODE)
# After its two codes, a value holds 1 less the sum of the first, and whether this is the switch.
_VALUE_REST, _VALUE_SWITCH = 2 * CODE, 2 * CODE + 1


@dataclass(frozen=True)
class Attention:
    """Two query heads on one key head. Queries and keys have an RMS near 1 before their gain."""

    query: Array  # [HEADS, HEAD_SIZE, WIDTH]
    key: Array  # [HEAD_SIZE, WIDTH]
    value: Array
    output: Array  # [WIDTH, HEADS, HEAD_SIZE]
    query_gain: Array  # [HEAD_SIZE]
    key_gain: Array


def embedding() -> Array:
    """Letters get one-hot codes, and other tokens random codes of the same length."""
    table = np.zeros((VOCABULARY_SIZE, WIDTH))
    table[:, TOKEN] = _signs("embedding", VOCABULARY_SIZE, CODE) / np.sqrt(CODE)
    table[list(LETTER_IDS), TOKEN] = _EYE
    table[:, CONSTANT] = LEVEL
    table[:, CHOICE] = np.eye(6)[np.arange(VOCABULARY_SIZE) % 6]
    table[EOS_SWITCH_ID, IS_SWITCH] = 1
    return table


def idle_attention() -> Attention:
    """A layer that writes nothing, for an architecture that needs more layers than we do."""
    value = np.zeros((HEAD_SIZE, WIDTH))
    value[:CODE, TOKEN], value[CODE : 2 * CODE, PREVIOUS] = _EYE, _EYE
    value[_VALUE_REST, CONSTANT], value[_VALUE_REST, TOKEN] = 1 / LEVEL, -1
    value[_VALUE_SWITCH, IS_SWITCH] = 1
    return Attention(
        query=np.zeros((HEADS, HEAD_SIZE, WIDTH)),
        key=np.zeros((HEAD_SIZE, WIDTH)),
        value=value,
        output=np.zeros((WIDTH, HEADS, HEAD_SIZE)),
        query_gain=np.ones(HEAD_SIZE),
        key_gain=np.ones(HEAD_SIZE),
    )


def recent_attention(nearest: int = 1) -> Attention:
    """One head copies the previous token, the other the token 2, 3 or 4 back, as this one chooses.

    The best score leads by 10 or more, so rounding cannot move the softmax.
    """
    layer, pairs = idle_attention(), 28
    layer.key[:, CONSTANT] = _aim(0, pairs) / LEVEL
    layer.query[0, :, CONSTANT] = _aim(nearest, pairs) / LEVEL
    layer.query[1, :, CHOICE] = np.stack([_aim(back, pairs) for back in (2, 3, 4) * 2], 1)
    layer.query_gain[:], layer.key_gain[:] = 7, 6
    layer.output[PREVIOUS, 0, :CODE] = layer.output[EARLIER, 1, :CODE] = _EYE
    return layer


def far_attention() -> Attention:
    """Each head reads a few scattered positions, which change with every token.

    Queries and keys are random in the pairs that rotate fast, so a score is a hash of the distance
    and of two tokens at each end. Its standard deviation of 3 leaves most of the weight on about
    ten positions among thousands. The pair that rotates slowest finds the EOS switch at any
    distance, and the second head then reads that alone.
    """
    layer, pairs, slowest = idle_attention(), 16, HEAD_SIZE // 2 - 1
    # Not the six fastest: their float32 angles are off by up to 5e-4, in each engine's own way.
    fast = 6 + np.r_[:pairs, HEAD_SIZE // 2 : HEAD_SIZE // 2 + pairs]
    for name, segment in {"token": TOKEN, "previous": PREVIOUS}.items():
        layer.key[fast, segment] = _signs(f"key {name}", 2 * pairs, CODE)
        layer.query[:, fast, segment] = _signs(f"query {name}", HEADS, 2 * pairs, CODE)
    layer.query_gain[fast], layer.key_gain[fast] = 1.5, 1.4375
    layer.key[slowest, IS_SWITCH], layer.query[1, slowest, CONSTANT] = 1, 1 / LEVEL
    layer.query_gain[slowest] = layer.key_gain[slowest] = 32
    layer.output[FAR_A, 0, CODE : 2 * CODE] = layer.output[FAR_B, 1, :CODE] = _EYE
    layer.output[SWITCH_SEEN, 1, _VALUE_SWITCH] = 1
    return layer


def edge_attention(window: int) -> Attention:
    """Aims just outside the window, so the oldest token inside it gets the most weight."""
    layer, pairs = idle_attention(), 12
    layer.key[:, CONSTANT] = _aim(0, pairs) / LEVEL
    layer.query[:, :, CONSTANT] = _aim(window, pairs) / LEVEL
    layer.query_gain[:] = 0.875
    layer.output[MEMORY, :, :CODE] = _EYE[:, None] / HEADS
    return layer


def ballasted(layer: Attention) -> Attention:
    """Add a constant to the layer's output, in place.

    It is summed from many channels. In one, a float16 accumulator would lose the small terms.
    """
    layer.output[BALLAST, 0, np.r_[:CODE, _VALUE_REST]] = LEVEL
    return layer


def gated_delta() -> Weights:
    """A recurrent layer. Its first head forgets at once, and passes on the convolution's taps.

    Its second recalls which tokens followed this one lately, and forgets over about 20 tokens.
    """
    size = STATE_HEAD_SIZE
    query, key, first, second = (i * size for i in range(4))
    mixed, taps = np.zeros((4 * size, WIDTH)), np.zeros((4 * size, 1, 4))
    for row, back in ((query, 0), (key, 1), (first, 1), (first + CODE, 3), (second, 0)):
        mixed[row : row + CODE, TOKEN] = LEVEL * _EYE
        taps[row : row + CODE, 0, -1 - back] = 1
    for row in (query + CODE, key + CODE):  # every query meets every key, so no output is near 0
        mixed[row, CONSTANT], taps[row, 0, -1] = 1, 1
    gate, output = np.zeros((2 * size, WIDTH)), np.zeros((WIDTH, 2 * size))
    gate[:, CONSTANT] = 1
    unit = _EYE / (LEVEL * np.sqrt(size))  # undoes the gate, and the norm of each head
    output[PREVIOUS, :CODE] = output[EARLIER, CODE : 2 * CODE] = np.sqrt(2) * unit
    output[MEMORY, size : size + CODE] = unit
    return {
        "in_proj_qkv.weight": mixed,
        "in_proj_z.weight": gate,
        "in_proj_a.weight": np.zeros((2, WIDTH)),
        "in_proj_b.weight": np.zeros((2, WIDTH)),
        "conv1d.weight": taps,
        "A_log": np.zeros(2),
        "dt_bias": np.array([12.0, -3.0]),
        "norm.weight": np.ones(size),
        "out_proj.weight": output,
    }


def mlp(*names: str, last: bool = False, ballast: bool = False) -> Weights:
    """Mixes this token with the one before, once for each name. The last turns the EOS off."""
    gate, up = np.zeros((2, MLP_WIDTH, WIDTH))
    down, used = np.zeros((WIDTH, MLP_WIDTH)), 0
    for name in names:
        units, used = slice(used, used + 32), used + 32
        gate[units, TOKEN] = _signs(f"gate {name}", 32, CODE)
        up[units, PREVIOUS] = _signs(f"up {name}", 32, CODE)
        down[MIXED, units] = _signs(f"down {name}", CODE, 32) / 32
    if last:  # a gate, since a sum that cancelled would leave its rounding in the EOS's logit
        gate[used, CONSTANT], gate[used, SWITCH_SEEN] = 1, -4 * LEVEL
        up[used, CONSTANT], down[EOS_OFF, used] = 1 / LEVEL, 1 / LEVEL
    if ballast:
        gate[used + 1, CONSTANT], up[used + 1, CONSTANT], down[BALLAST, used + 1] = 1, 1 / LEVEL, 1
    return {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down}


def router(layer: int) -> Array:
    """The token picks two experts of four, by a margin that rounding cannot cross."""
    table = np.zeros((EXPERTS, WIDTH))
    for choice, experts in enumerate(itertools.combinations(range(EXPERTS), 2)):
        table[list(experts), CHOICE.start + (choice + layer) % 6] = 3, 2.5
    return table


def output_layer(*, draft: bool = False) -> Array:
    """A random table for each segment. A draft's tables have noise added."""
    head = np.zeros((VOCABULARY_SIZE, WIDTH))
    head[:, CONSTANT] = DEAD_LOGIT / LEVEL
    live, letters = list(LIVE_IDS), list(LETTER_IDS)
    head[live] = 0
    for name, (segment, spread, repulsion) in _TABLES.items():
        head[live, segment] = spread * _table(name)
        # A letter that fills the context becomes unlikely, which breaks a greedy loop.
        head[letters, segment] -= repulsion * (_EYE - 1 / CODE)
        if draft:
            head[live, segment] += _DRAFT_NOISE * _table(f"draft {name}")
    head[EOS_ID, EOS_OFF] = EOS_OFF_LOGIT
    return head


# The spreads give an entropy of 1.5 to 2 nats, and the noise an acceptance of 60 to 80%.
_TABLES = {
    "token": (TOKEN, 0.7, 2),
    "previous": (PREVIOUS, 0.7, 1),
    "earlier": (EARLIER, 0.6, 1),
    "far a": (FAR_A, 1.4, 3),
    "far b": (FAR_B, 1.4, 3),
    "memory": (MEMORY, 0.8, 0),
    "mixed": (MIXED, 0.7, 0),
}
_DRAFT_NOISE = 0.4


def _aim(distance: int, pairs: int) -> Array:
    """A query that scores highest against `_aim(0)` at this distance, in the fastest pairs."""
    length = np.sqrt(HEAD_SIZE / pairs) * (np.arange(HEAD_SIZE // 2) < pairs)
    angles = -distance * FREQUENCIES
    return np.concatenate([length * np.cos(angles), length * np.sin(angles)])


def _signs(name: str, *shape: int) -> Array:
    """Random signs. A bit generator's raw stream is the same in every release of numpy."""
    bits = np.random.PCG64(list(name.encode())).random_raw(shape)
    return (bits >> np.uint64(63)) * 2.0 - 1


def _table(name: str) -> Array:
    """Logits `[live tokens, CODE]` of variance 1, that favour no token on the whole."""
    shape = len(LIVE_IDS), CODE
    table = _signs(name, 64, *shape).sum(0) / 8 + _signs(f"fine {name}", 64, *shape).sum(0) / 61
    table -= table.mean(0)
    return table - table.mean(1, keepdims=True)
