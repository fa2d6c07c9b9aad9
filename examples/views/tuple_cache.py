"""`target_legacy(input_ids, past_key_values)` keeps its cache as a tuple of (key, value) pairs."""

import torch
from rejection import draw, verify


def advance(model, past, ids):
    held = past[0][0].shape[2] if past else 0
    output = model(torch.tensor([ids[held:]]), past_key_values=past)
    return output.logits[0].softmax(-1), output.past_key_values


def cropped(past, length):
    return past and tuple((key[:, :, :length], value[:, :, :length]) for key, value in past)


def decode(target_legacy, draft_legacy, prompt, max_new_tokens, num_draft_tokens):
    ids, end = list(prompt), len(prompt) + max_new_tokens
    target_past = draft_past = None
    while len(ids) < end:
        drafts, q = [], []
        for _ in range(min(num_draft_tokens, end - len(ids) - 1)):
            rows, draft_past = advance(draft_legacy, draft_past, ids + drafts)
            q.append(rows[-1])
            drafts.append(draw(q[-1]))
        p, target_past = advance(target_legacy, target_past, ids + drafts)
        ids += verify(drafts, q, p[-len(drafts) - 1 :])
        target_past = cropped(target_past, len(ids) - 1)
        draft_past = cropped(draft_past, len(ids) - 1)
    return ids[len(prompt) :]
