"""`target_tree(ids, position_ids, mask)` scores a whole tree of drafts in one pass."""

import torch
from rejection import draw


def decode(target_tree, draft_fn, prompt, max_new_tokens):
    ids, end = list(prompt), len(prompt) + max_new_tokens
    while len(ids) < end:
        # The draft's two best tokens, each followed by its own best. A node is its path.
        firsts = draft_fn(ids)[-1].topk(2).indices.tolist()
        nodes = [(first,) for first in firsts]
        nodes += [(first, int(draft_fn([*ids, first])[-1].argmax())) for first in firsts]

        start = len(ids)
        mask = torch.ones(start + len(nodes), start + len(nodes), dtype=torch.bool).tril()
        mask[start:, start:] = torch.tensor([[a[: len(b)] == b for b in nodes] for a in nodes])
        positions = [*range(start), *(start + len(node) - 1 for node in nodes)]
        p = target_tree(ids + [node[-1] for node in nodes], positions, mask).softmax(-1)

        # Draw from the target, and go on for as long as the tree has foreseen the draws.
        path = (draw(p[start - 1]),)
        while path in nodes:
            path = (*path, draw(p[start + nodes.index(path)]))
        ids += path
    return ids[len(prompt) : end]
