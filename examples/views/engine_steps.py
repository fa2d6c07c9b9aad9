"""`requests`, for an engine with `add_request()` and `step()`.

losscheck check engine_steps.py:decode --settings temperature,top_k,seed
"""

import itertools
from collections import deque

import torch


def decode(target_fn, draft_fn, requests):
    """The adapter. A request is added at its step, so that some join a running batch."""
    engine, outputs = Engine(target_fn, draft_fn), [None] * len(requests)
    for step in itertools.count():
        for index, request in enumerate(requests):
            if request.arrival == step:
                outputs[index] = engine.add_request(
                    request.prompt_token_ids,
                    request.max_new_tokens,
                    request.settings.temperature,
                    request.settings.top_k,
                    request.seed,
                )
        if None not in outputs and not engine.busy():
            return outputs
        engine.step()


class Engine:
    """It stands for yours: four slots, and one draft for each row in a step."""

    def __init__(self, target, draft):
        self.target, self.draft, self.waiting, self.running = target, draft, deque(), []

    def add_request(self, prompt, budget, temperature, top_k, seed):
        """The list that the new tokens will go to."""
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.waiting.append((prompt, output := [], budget, (temperature, top_k), generator))
        return output

    def busy(self):
        return bool(self.waiting or self.running)

    def step(self):
        while self.waiting and len(self.running) < 4:
            self.running.append(self.waiting.popleft())
        for prompt, output, budget, settings, generator in self.running:
            block = self.speculate(prompt + output, settings, generator)
            output += block[: budget - len(output)]
        self.running = [row for row in self.running if len(row[1]) < row[2]]

    def speculate(self, ids, settings, generator):
        def draw(weights):
            return int(torch.multinomial(weights, 1, generator=generator))

        q = probabilities(self.draft(ids)[-1], *settings)
        token = draw(q)
        p, after = probabilities(self.target([*ids, token])[-2:], *settings)
        if torch.rand((), generator=generator) * q[token] < p[token]:
            return [token, draw(after)]
        residual = (p - q).clamp(min=0)
        return [draw(residual if residual.any() else p)]


def probabilities(logits, temperature, top_k):
    if temperature == 0:
        return torch.zeros_like(logits).scatter(-1, logits.argmax(-1, keepdim=True), 1.0)
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[..., -1:], -torch.inf)
    return (logits / temperature).softmax(-1)
