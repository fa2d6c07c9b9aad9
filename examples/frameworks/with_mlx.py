"""A verifier and a decoder in MLX. Its generator is seeded from `seed`, once, on entry.

losscheck check with_mlx.py:verify
losscheck check with_mlx.py:decode
"""

import mlx.core as mx

import losscheck


def verify(draft_tokens, draft_probs, target_probs, seed):
    """The adapter: torch tensors in, any array out."""
    mx.random.seed(seed)
    tensors = (draft_tokens, draft_probs, target_probs)
    return verify_batch(*(mx.array(tensor.numpy()) for tensor in tensors))


def decode(target_numpy, draft_numpy, prompt, max_new_tokens, num_draft_tokens, seed):
    mx.random.seed(seed)
    ids, logprobs = list(prompt), []
    while len(logprobs) < max_new_tokens:
        drafts, q = [], []
        for _ in range(num_draft_tokens):
            q.append(mx.array(draft_numpy(ids + drafts)[-1]))
            drafts.append(mx.random.categorical(q[-1].log()).item())
        p = mx.array(target_numpy(ids + drafts)[len(ids) - 1 :])
        (block,) = verify_batch(mx.array([drafts]), mx.stack(q)[None], p[None]).tolist()
        block = [token for token in block if token >= 0][: max_new_tokens - len(logprobs)]
        ids += block
        logprobs += p[mx.arange(len(block)), mx.array(block)].log().tolist()
    return losscheck.Generation(token_ids=ids[len(prompt) :], logprobs=logprobs)


def verify_batch(drafts, q, p):
    """For each row: the accepted drafts, one more token, then -1."""
    rows, places = mx.arange(len(drafts)), mx.arange(drafts.shape[1] + 1)
    chosen = rows[:, None], places[:-1], drafts
    accepted = mx.random.uniform(shape=drafts.shape) * q[chosen] < p[chosen]
    kept = accepted.astype(mx.int32).cumprod(-1).sum(-1)
    residual = mx.maximum(p[rows, kept] - mx.pad(q, ((0, 0), (0, 1), (0, 0)))[rows, kept], 0)
    weights = mx.where(residual.any(-1, keepdims=True), residual, p[rows, kept])
    last = mx.random.categorical(weights.log()).astype(drafts.dtype)
    block = mx.where(places < kept[:, None], mx.pad(drafts, ((0, 0), (0, 1))), -1)
    return mx.where(places == kept[:, None], last[:, None], block)
