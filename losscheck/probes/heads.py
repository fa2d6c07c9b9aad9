"""Draft heads, which guess the next token from the target's last state and the token it chose.

Each rebuilds some of the segments that the target will hold, and lacks the others. So it is right
often, and wrong often, and a verifier meets both.
"""

from dataclasses import replace

import numpy as np

from losscheck.probes import circuits
from losscheck.probes.circuits import (
    CODE,
    CONSTANT,
    EARLIER,
    LEVEL,
    MIXED,
    PREVIOUS,
    SWITCH_SEEN,
    TOKEN,
    WIDTH,
    Weights,
)
from losscheck.probes.layout import (
    Checkpoint,
    block,
    config_of,
    norms,
    self_attention,
    stored,
    under,
)
from losscheck.probes.tokens import EOS_ID, LIVE_IDS, VOCABULARY_SIZE

_DRAFT_IDS = np.sort([*LIVE_IDS, *range(15)])  # 32, so that engines must map ids


def mtp_head() -> Weights:
    """Qwen 3.5's. It repeats the target's last layer, and lacks what the recurrent one recalls."""
    merge = np.concatenate([np.eye(WIDTH), np.zeros((WIDTH, WIDTH))], 1)  # embedding, state
    merge[:, WIDTH:][PREVIOUS, TOKEN] = np.eye(CODE)
    far = self_attention(circuits.far_attention(), qk_norm=True, gated=True)
    return under(
        "mtp",
        {"fc.weight": merge}
        | norms("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        | under("layers.0", block(far, circuits.mlp("first", "last", last=True))),
    )


def without_mtp(model: Checkpoint) -> Checkpoint:
    return Checkpoint(
        {name: value for name, value in model.config.items() if not name.startswith("mtp")},
        {name: value for name, value in model.weights.items() if not name.startswith("mtp")},
    )


def eagle3_head() -> Checkpoint:
    """It follows the last few tokens, and lacks the scattered reads of the context.

    Its residual stream starts as its last state, so each segment's old content is subtracted.
    """
    recent, eye = circuits.recent_attention(nearest=0), np.eye(CODE)
    new, token, previous, earlier = (slice(i * CODE, (i + 1) * CODE) for i in range(4))
    of_embedding, of_state = np.zeros((2, *recent.value.shape))
    output = np.zeros_like(recent.output)
    of_embedding[new, TOKEN] = eye
    for part, segment in ((token, TOKEN), (previous, PREVIOUS), (earlier, EARLIER)):
        of_state[part, segment], output[segment, 0, part] = eye, -eye
    output[TOKEN, 0, new] = output[PREVIOUS, 0, token] = output[EARLIER, 1, new] = eye
    attention = self_attention(replace(recent, value=of_embedding, output=output), qk_norm=False)
    for role, second in {"q": 0, "k": 0, "v": of_state}.items():
        first = attention[name := f"self_attn.{role}_proj.weight"]
        attention[name] = np.concatenate([first, np.zeros_like(first) + second], 1)

    mlp, spare = circuits.mlp("first", "last"), slice(-CODE, None)
    mlp["gate_proj.weight"][spare, CONSTANT] = 1
    mlp["up_proj.weight"][spare, MIXED] = eye
    mlp["down_proj.weight"][MIXED, spare] = -eye / LEVEL

    merge, kept = np.zeros((WIDTH, 3, WIDTH)), np.r_[TOKEN, CONSTANT, SWITCH_SEEN]
    merge[kept, :, kept] = 0.25, 0.25, 0.5  # the three layers that it reads are alike
    logits = circuits.output_layer()
    logits[EOS_ID, [CONSTANT, SWITCH_SEEN]] = circuits.EOS_OFF_LOGIT * np.array([1 / LEVEL, -1])

    config = config_of("LlamaForCausalLMEagle3", "llama", 1) | {"draft_vocab_size": len(_DRAFT_IDS)}
    weights = {"fc.weight": merge.reshape(WIDTH, -1), "lm_head.weight": logits[_DRAFT_IDS]}
    weights |= under("midlayer", block(attention, mlp) | norms("hidden_norm")) | norms("norm")
    ids = {
        "d2t": _DRAFT_IDS - np.arange(len(_DRAFT_IDS)),
        "t2d": np.isin(np.arange(VOCABULARY_SIZE), _DRAFT_IDS),
    }
    return Checkpoint(config, stored(weights, config) | ids)
