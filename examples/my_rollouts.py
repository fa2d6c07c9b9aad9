"""Print one training step as JSON Lines, in verl's columns. Random logits stand in for a model."""

import json

import numpy as np
from scipy.special import log_softmax

TEMPERATURE, ROLLOUTS, TOKENS, VOCABULARY = 0.7, 16, 128, 50

random = np.random.default_rng(0)
for number in range(ROLLOUTS):
    logits = random.normal(0, 3, (TOKENS, VOCABULARY))
    sampler = log_softmax(logits / TEMPERATURE, axis=-1)
    trainer = log_softmax(logits, axis=-1)  # the fault: it should divide by the temperature too
    tokens = (sampler + random.gumbel(size=sampler.shape)).argmax(-1)
    rollout = {
        "prompts": [number + 1],
        "responses": tokens.tolist(),
        "rollout_log_probs": sampler[range(TOKENS), tokens].tolist(),
        "old_log_probs": trainer[range(TOKENS), tokens].tolist(),
    }
    print(json.dumps(rollout))
