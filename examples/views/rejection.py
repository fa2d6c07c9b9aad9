"""The step that the example decoders share."""

import torch


def draw(probs):
    return int(torch.multinomial(probs, 1))


def verify(drafts, q, p):
    """The accepted drafts and one more token. `q` has a row for each draft, and `p` one more."""
    for i, token in enumerate(drafts):
        if torch.rand(()) * q[i][token] >= p[i][token]:
            residual = (p[i] - q[i]).clamp(min=0)
            return [*drafts[:i], draw(residual if residual.sum() > 0 else p[i])]
    return [*drafts, draw(p[len(drafts)])]
