"""`target_numpy(ids)` gives probabilities `[T, V]` as a numpy array."""

import numpy as np


def decode(target_numpy, draft_numpy, prompt, max_new_tokens, num_draft_tokens, seed):
    rng = np.random.default_rng(seed)
    ids, end = np.array(prompt), len(prompt) + max_new_tokens
    while len(ids) < end:
        drafted = ids
        for _ in range(min(num_draft_tokens, end - len(ids) - 1)):
            q = draft_numpy(drafted)
            drafted = np.append(drafted, rng.choice(q.shape[1], p=q[-1]))
        p = target_numpy(drafted)
        last, kept = p[-1], len(drafted)
        for i in range(len(ids), len(drafted)):
            if rng.random() * q[i - 1, drafted[i]] >= p[i - 1, drafted[i]]:
                residual = np.maximum(p[i - 1] - q[i - 1], 0)
                last, kept = residual / residual.sum() if residual.any() else p[i - 1], i
                break
        ids = np.append(drafted[:kept], rng.choice(len(last), p=last))
    return ids[len(prompt) :]
