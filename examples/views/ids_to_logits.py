"""`target_fn(ids)` gives logits `[T, V]`. There is no cache, so there is nothing to roll back."""

from rejection import draw, verify


def decode(target_fn, draft_fn, prompt, max_new_tokens, num_draft_tokens):
    ids, end = list(prompt), len(prompt) + max_new_tokens
    while len(ids) < end:
        drafts, q = [], []
        for _ in range(min(num_draft_tokens, end - len(ids) - 1)):
            q.append(draft_fn(ids + drafts)[-1].softmax(-1))
            drafts.append(draw(q[-1]))
        p = target_fn(ids + drafts)[len(ids) - 1 :].softmax(-1)
        ids += verify(drafts, q, p)
    return ids[len(prompt) :]
