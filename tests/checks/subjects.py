"""Small subjects in plain torch, which share no code with the references."""

import torch


def process(logits, temperature=1.0, top_k=0, top_p=1.0, temperature_last=False):
    if temperature == 0:
        return torch.nn.functional.one_hot(logits.argmax(), len(logits)).float()
    if not temperature_last:
        logits = logits / temperature
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        ordered, order = logits.softmax(-1).sort(descending=True)
        logits = logits.index_fill(0, order[ordered.cumsum(0) - ordered >= top_p], -torch.inf)
    return (logits / temperature if temperature_last else logits).softmax(-1)


def loop(target_fn, draft_fn, prompt, max_new_tokens, *, leak=0.0, at_equality=False, **settings):
    """Speculation with one draft a round."""
    ids = list(prompt)
    while len(ids) < len(prompt) + max_new_tokens:
        q = process(draft_fn(ids)[-1], **settings)
        token = int(torch.multinomial(q, 1))
        p, bonus = (process(row, **settings) for row in target_fn([*ids, token])[-2:])
        u, bar = torch.rand(()), leak + (1 - leak) * p[token] / q[token]
        if u <= bar if at_equality else u < bar:
            ids += [token, int(torch.multinomial(bonus, 1))]
        else:
            ids.append(int(torch.multinomial((p - q).clamp(min=0), 1)))
    return ids[len(prompt) :][:max_new_tokens]


def decode(target_fn, draft_fn, prompt, max_new_tokens):
    return loop(target_fn, draft_fn, prompt, max_new_tokens)


def leaky(target_fn, draft_fn, prompt, max_new_tokens, leak=0.5):
    return loop(target_fn, draft_fn, prompt, max_new_tokens, leak=leak)


def with_settings(
    target_fn, draft_fn, prompt, max_new_tokens, temperature, top_k, top_p, last=False
):
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    return loop(target_fn, draft_fn, prompt, max_new_tokens, temperature_last=last, **settings)
