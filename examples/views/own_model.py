"""A decoder over its own model, with a processor that losscheck does not know.

losscheck check own_model.py:decode --baseline own_model.py:plain
"""

import torch
from rejection import draw, verify

WEIGHTS = torch.randn(2, 6, 6, generator=torch.Generator().manual_seed(0))


def next_probs(model, ids):
    """A bigram model, under a rule that bans the token before last."""
    logits = WEIGHTS[model, ids[-1] % 6].clone()
    logits[ids[-2] % 6] = -torch.inf
    return logits.softmax(-1)


def plain(prompt, max_new_tokens):
    ids = list(prompt)
    for _ in range(max_new_tokens):
        ids.append(draw(next_probs(0, ids)))
    return ids[len(prompt) :]


def decode(prompt, max_new_tokens):
    ids, end = list(prompt), len(prompt) + max_new_tokens
    while len(ids) < end:
        q = next_probs(1, ids)
        token = draw(q)
        ids += verify([token], [q], [next_probs(0, ids), next_probs(0, [*ids, token])])
    return ids[len(prompt) : end]
