"""`target` and `draft` are `transformers` models, whose caches are cropped after a rejection."""

import torch
from rejection import draw, verify
from transformers import DynamicCache

from losscheck.models.compat import cache_keyword


def advance(model, cache, ids):
    """The probabilities after each of `ids` that the cache does not hold yet."""
    fresh = torch.tensor([ids[cache.get_seq_length() :]])
    named = {cache_keyword(): cache}  # `cache`, or `past_key_values` in older releases
    return model(fresh, use_cache=True, **named).logits[0].float().softmax(-1)


def decode(target, draft, prompt, max_new_tokens, num_draft_tokens):
    ids, end = list(prompt), len(prompt) + max_new_tokens
    target_cache, draft_cache = DynamicCache(), DynamicCache()
    while len(ids) < end:
        drafts, q = [], []
        for _ in range(min(num_draft_tokens, end - len(ids) - 1)):
            q.append(advance(draft, draft_cache, ids + drafts)[-1])
            drafts.append(draw(q[-1]))
        p = advance(target, target_cache, ids + drafts)[-len(drafts) - 1 :]
        ids += verify(drafts, q, p)
        for cache in (target_cache, draft_cache):  # the last token has not been fed yet
            if (excess := cache.get_seq_length() - (len(ids) - 1)) > 0:
                cache.crop(-excess)
    return ids[len(prompt) :]
