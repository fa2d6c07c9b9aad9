"""A verifier and a decoder in JAX. Its keys come from `seed`.

losscheck check with_jax.py:verify
losscheck check with_jax.py:decode
"""

import jax
import jax.numpy as jnp
import numpy as np

import losscheck


def verify(draft_tokens, draft_probs, target_probs, seed):
    """The adapter: torch tensors in, any array out."""
    arrays = (tensor.numpy() for tensor in (draft_tokens, draft_probs, target_probs))
    return verify_batch(seed, *arrays)


def decode(target_numpy, draft_numpy, prompt, max_new_tokens, num_draft_tokens, seed):
    key, ids, logprobs = jax.random.key(seed), list(prompt), []
    while len(logprobs) < max_new_tokens:
        drafts, q = [], []
        for _ in range(num_draft_tokens):
            q.append(draft_numpy(ids + drafts)[-1])
            key, token = draw(key, q[-1])
            drafts.append(int(token))
        p = target_numpy(ids + drafts)[len(ids) - 1 :]
        key, block = verify_row(key, np.array(drafts), np.array(q), p)
        block = [token for token in block.tolist() if token >= 0][: max_new_tokens - len(logprobs)]
        ids += block
        logprobs += [np.log(p[index, token]) for index, token in enumerate(block)]
    return losscheck.Generation(token_ids=ids[len(prompt) :], logprobs=logprobs)


@jax.jit
def draw(key, weights):
    key, own = jax.random.split(key)
    return key, jax.random.categorical(own, jnp.log(weights))


@jax.jit
def verify_row(key, drafts, q, p):
    """The next key; and the accepted drafts, one more token, then -1."""
    key, own = jax.random.split(key)
    places = jnp.arange(len(drafts) + 1)
    chosen = places[:-1], drafts
    kept = jnp.cumprod(jax.random.uniform(own, drafts.shape) * q[chosen] < p[chosen]).sum()
    residual = jnp.maximum(p[kept] - jnp.pad(q, ((0, 1), (0, 0)))[kept], 0)
    key, last = draw(key, jnp.where(residual.any(), residual, p[kept]))
    return key, jnp.where(places < kept, jnp.append(drafts, -1), -1).at[kept].set(last)


@jax.jit
def verify_batch(seed, drafts, q, p):
    keys = jax.random.split(jax.random.key(seed), len(drafts))
    return jax.vmap(verify_row)(keys, drafts, q, p)[1]
