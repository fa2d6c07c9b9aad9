"""The stand-in's sampler, written apart from losscheck's, and its ways to deliver a reply."""

import json

import numpy as np

_TEMPERATURE_LAST = ("top_k", "top_p", "min_p", "temperature")
_ORDERS = {
    "vllm": ("temperature", "min_p", "top_k", "top_p"),
    "sglang": ("temperature", "top_p", "top_k", "min_p"),
    "llama.cpp": _TEMPERATURE_LAST,
    "ollama": _TEMPERATURE_LAST,
    "mlx-lm": ("top_p", "min_p", "top_k", "temperature"),
}
_WINDOWS = {
    "llama.cpp": ("repeat_last_n", 64),
    "ollama": ("repeat_last_n", 64),
    "mlx-lm": ("repetition_context_size", 20),
}


def distribution(dialect, logits, asked, context, ends):
    logits = _penalised(dialect, logits.copy(), asked, *context)
    if len(context[1]) < asked.get("min_tokens", 0):
        logits[list(ends)] = -np.inf
    if asked.get("temperature", 1) == 0:
        return np.eye(len(logits))[logits.argmax()]
    p = np.exp(logits - logits.max())
    for step in _ORDERS.get(dialect, ("temperature", "top_k", "top_p", "min_p")):
        descending = np.sort(p)[::-1]
        if step == "temperature":
            p = p ** (1 / asked.get("temperature", 1))
        elif step == "top_k" and 0 < asked.get("top_k", 0) < len(p):
            p[p < descending[asked["top_k"] - 1]] = 0
        elif step == "top_p":
            inside = (np.cumsum(descending) - descending) / p.sum() < asked.get("top_p", 1)
            p[p < descending[inside][-1]] = 0
        elif step == "min_p":
            p[p < asked.get("min_p", 0) * p.max()] = 0
    return p / p.sum()


def _penalised(dialect, logits, asked, prompt, output):
    bias = np.zeros_like(logits)
    for token, size in asked.get("logit_bias", {}).items():
        bias[int(token)] = size
    repeated, counted = prompt + output, output
    if dialect in _WINDOWS:
        repeated = counted = repeated[-asked.get(*_WINDOWS[dialect]) :]
    counts = np.bincount(counted, minlength=len(logits)) if counted else 0
    lowered = asked.get("frequency_penalty", 0) * counts
    lowered = lowered + asked.get("presence_penalty", 0) * (counts > 0)
    scale = asked.get("repeat_penalty", asked.get("repetition_penalty", 1))

    def scaled(logits, tokens):
        seen = np.isin(np.arange(len(logits)), tokens)
        return np.where(seen, np.where(logits > 0, logits / scale, logits * scale), logits)

    if dialect == "sglang":
        return scaled(logits - lowered, output) + bias
    return scaled(logits + bias, repeated) - lowered


def as_one(replies):
    """llama.cpp's own route gives a list for `n` above 1; the others give more choices."""
    first = replies[0]
    if "choices" not in first:
        return replies if replies[1:] else first
    total = sum(reply["usage"]["completion_tokens"] for reply in replies)
    choices = [reply["choices"][0] for reply in replies]
    return first | {"choices": choices, "usage": first["usage"] | {"completion_tokens": total}}


def as_events(replies):
    """Each output in two chunks, interleaved with the others, and the counts at the end."""
    halves = zip(*(_halves(reply) for reply in replies), strict=True)
    chunks = [chunk for half in halves for chunk in half]
    if "choices" in replies[0]:
        chunks = [chunk | {"usage": None} for chunk in chunks]
        chunks.append({"choices": [], "usage": as_one(replies)["usage"]})
    events = [f"data: {json.dumps(chunk)}\n\n" for chunk in chunks]
    return ": keepalive\n\n" + "".join(events) + "data: [DONE]\n\n" * ("choices" in replies[0])


_SPLIT = ("text", "content", "tokens", "token_ids", "token_logprobs", "top_logprobs")


def _halves(whole):
    first, second = {}, {}
    for name, value in whole.items():
        if name == "choices":
            first[name], second[name] = ([half] for half in _halves(value[0]))
        elif isinstance(value, dict) and name in ("logprobs", "message"):
            name = "delta" if name == "message" else name
            first[name], second[name] = _halves(value)
        elif name in (*_SPLIT, "completion_probabilities"):
            first[name], second[name] = value[:1], value[1:]
        elif name == "index":
            first[name] = second[name] = value
        elif name == "prompt_token_ids":
            first[name], second[name] = value, None
        else:
            second[name] = value
    return first, second
