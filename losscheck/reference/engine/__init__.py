"""A small, correct engine that serves a probe in vLLM's dialect, on loopback.

It has continuous batching, a paged prefix cache, chunked prefill, preemption and speculation. Its
forward pass and its sampler share no code with the judges'.
"""

from losscheck.reference.engine.serving import Parts, serve

__all__ = ["Parts", "serve"]
