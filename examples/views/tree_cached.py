"""`target_tree_cached(ids, position_ids, mask, cache)` scores a tree after what a cache holds."""

import torch
from rejection import draw


def decode(target_tree_cached, draft_fn, prompt, max_new_tokens, keeps_the_path=True):
    ids, end, cache, held = list(prompt), len(prompt) + max_new_tokens, None, 0
    while len(ids) < end:
        # The draft's two best tokens, each followed by its own best. A node is its path.
        firsts = draft_fn(ids)[-1].topk(2).indices.tolist()
        nodes = [(first,) for first in firsts]
        nodes += [(first, int(draft_fn([*ids, first])[-1].argmax())) for first in firsts]

        start, fresh = len(ids), ids[held:] + [node[-1] for node in nodes]
        mask = torch.ones(len(fresh), held + len(fresh), dtype=torch.bool).tril(held)
        mask[start - held :, start:] = torch.tensor(
            [[a[: len(b)] == b for b in nodes] for a in nodes]
        )
        positions = [*range(held, start), *(start + len(node) - 1 for node in nodes)]
        logits, cache = target_tree_cached(fresh, positions, mask, cache)
        p = logits[start - held - 1 :].softmax(-1)

        path, taken = (draw(p[0]),), []
        while path in nodes:
            taken.append(nodes.index(path))
            path = (*path, draw(p[1 + taken[-1]]))
        # The accepted nodes are not neighbours in the cache, so to crop it would be a fault.
        taken = taken if keeps_the_path else range(len(taken))
        slots = torch.cat([torch.arange(start), start + torch.tensor(taken, dtype=torch.long)])
        cache = [(keys[:, :, slots], values[:, :, slots]) for keys, values in cache]
        ids += path
        held = len(slots)
    return ids[len(prompt) : end]
