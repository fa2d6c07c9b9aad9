"""`target_stateful(ids, state)` gives numpy logits and a new state. This suits every family."""

import numpy as np
from scipy.special import softmax


def decode(target_stateful, draft_fn, prompt, max_new_tokens, num_draft_tokens, seed):
    rng = np.random.default_rng(seed)
    ids, end, state = list(prompt), len(prompt) + max_new_tokens, None
    while len(ids) < end:
        # A recurrent state cannot be cropped. So drafts never enter the state that is kept, and
        # those that were accepted are run again.
        first, state = target_stateful(ids[state.position if state else 0 :], state)
        drafts = []
        for _ in range(num_draft_tokens):
            drafts.append(int(draft_fn(ids + drafts)[-1].argmax()))
        later, _ = target_stateful(drafts, state)

        for row, draft in zip([first[-1], *later], [*drafts, None], strict=True):
            ids.append(int(rng.choice(len(row), p=softmax(row.astype(float)))))
            if ids[-1] != draft:
                break
    return ids[len(prompt) : end]
