import torch


def decode(target_fn, draft_fn, prompt, max_new_tokens):
    """Speculative decoding with one draft token a round, and a common mistake."""
    ids = list(prompt)
    for _ in range(max_new_tokens):
        p, q = target_fn(ids)[-1].softmax(-1), draft_fn(ids)[-1].softmax(-1)
        token = torch.multinomial(q, 1).item()
        if torch.rand(()) * q[token] >= p[token]:
            token = torch.multinomial(p, 1).item()  # the fault: it should be (p - q).clamp(min=0)
        ids.append(token)
    return ids[len(prompt) :]
