"""Correct samplers, verifiers, drafters and decoders, in torch, on any device."""

from losscheck.reference import schedules
from losscheck.reference.cache import CachedModel
from losscheck.reference.decoders import decode, decode_batch, decode_lookup, decode_plain
from losscheck.reference.drafters import Draft, LookupDrafter, ModelDrafter
from losscheck.reference.heads import decode_head
from losscheck.reference.loop import Steps, generate
from losscheck.reference.outputs import Output, Result
from losscheck.reference.sampling import draw, draw_many, sample
from losscheck.reference.trees import (
    verify_tree_deterministic,
    verify_tree_greedy,
    verify_tree_with_replacement,
    verify_tree_without_replacement,
)
from losscheck.reference.verifiers import verify, verify_block, verify_sample_and_match

__all__ = [
    "CachedModel",
    "Draft",
    "LookupDrafter",
    "ModelDrafter",
    "Output",
    "Result",
    "Steps",
    "decode",
    "decode_batch",
    "decode_head",
    "decode_lookup",
    "decode_plain",
    "draw",
    "draw_many",
    "generate",
    "sample",
    "schedules",
    "verify",
    "verify_block",
    "verify_sample_and_match",
    "verify_tree_deterministic",
    "verify_tree_greedy",
    "verify_tree_with_replacement",
    "verify_tree_without_replacement",
]
