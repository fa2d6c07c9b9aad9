"""`target_static(x, input_pos)` writes to a fixed cache, so rolling back is writing again."""

import torch
from rejection import draw, verify


def advance(model, ids, start):
    return model(torch.tensor([ids[start:]]), torch.arange(start, len(ids)))[0].softmax(-1)


def decode(target_static, draft_static, prompt, max_new_tokens, num_draft_tokens):
    ids, end = list(prompt), len(prompt) + max_new_tokens
    target_held = draft_held = 0  # the slots known to be right
    while len(ids) < end:
        drafts, q = [], []
        for _ in range(min(num_draft_tokens, end - len(ids) - 1)):
            q.append(advance(draft_static, ids + drafts, draft_held)[-1])
            draft_held = len(ids + drafts)
            drafts.append(draw(q[-1]))
        p = advance(target_static, ids + drafts, target_held)[-len(drafts) - 1 :]
        ids += verify(drafts, q, p)
        target_held, draft_held = len(ids) - 1, min(draft_held, len(ids) - 1)
    return ids[len(prompt) :]
