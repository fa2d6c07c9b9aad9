"""The sampled judge's own time on a probe, in the shape of a check of a server."""

import functools
import itertools
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.common import table, write_report
from losscheck.grammars import Pattern
from losscheck.judges.judge import SampledJudge
from losscheck.judges.options import Options
from losscheck.judges.sampled import blocks
from losscheck.models.scoring import Chunk
from losscheck.probes import open_probe, write_probe
from losscheck.probes.tokens import EOS_ID, LETTER_IDS, LETTERS, VOCABULARY_SIZE
from losscheck.settings import Settings
from losscheck.transcript import Generation

SCENARIOS, TOKENS = 70, 300_000
SETTINGS: list[dict[str, Any]] = [
    {},
    {"temperature": 0.7},
    {"top_k": 5},
    {"temperature": 1.3, "top_p": 0.9},
    {"min_p": 0.1, "logit_bias": {LETTER_IDS[0]: 1.0}},
    {"repetition_penalty": 1.2},
    {"presence_penalty": 0.5, "frequency_penalty": 0.01, "top_p": 0.95},
    {"min_new_tokens": 8, "eos_token_ids": [EOS_ID]},
]
GRAMMAR = {"grammar": Pattern([LETTERS] * 24, [EOS_ID])}
# The lengths of the prompt and the output, in each kind of scenario.
SHAPES = [(16, 48)] * 5 + [(8, 24), (32, 4), (2100, 32), (8180, 12), (64, 2000)]


def scenarios(count: int = SCENARIOS) -> Iterator[list[Generation]]:
    """Every other scenario mixes all the settings. The time does not depend on the tokens."""
    random = np.random.default_rng(0)
    for number, (prompt, output) in zip(range(count), itertools.cycle(SHAPES)):
        mix = SETTINGS if number % 2 else [SETTINGS[number // 2 % len(SETTINGS)]]
        mix = [GRAMMAR | each for each in mix[:4]] if output == 24 else mix
        yield [
            Generation(
                prompt_token_ids=random.choice(LETTER_IDS, prompt).tolist(),
                token_ids=random.choice(LETTER_IDS, output).tolist(),
                settings=Settings(**each, order="vllm").stated() | {"max_new_tokens": output},
            )
            for _, each in zip(range(-(-TOKENS // SCENARIOS // output)), itertools.cycle(mix))
        ]


@functools.cache
def random_logits() -> torch.Tensor:
    logits = torch.full((4096, VOCABULARY_SIZE), -1280.0)
    logits[:, LETTER_IDS[0] : LETTER_IDS[-1] + 1].normal_(0, 1.5)
    logits[:, EOS_ID] = -24
    return logits


def without_a_forward_pass(model: Any, sequences: Any, chunk_rows: int) -> Iterator[Chunk]:
    for number, (_, tokens) in enumerate(sequences):
        start = hash((id(model), number)) % 2048
        yield Chunk(number, 0, random_logits()[start : start + len(tokens)])


def measure(copies: Any, dtype: str, count: int = SCENARIOS) -> list[str]:
    whole = SampledJudge(
        target=copies.precise, draft=copies.draft.precise, options=Options(dtype=dtype)
    )
    seconds = tokens = 0.0
    with mock.patch.object(blocks, "score", without_a_forward_pass):
        for lines in scenarios(count):
            start = time.process_time()
            part = whole.part()
            part.add(lines)
            part.findings()
            seconds += time.process_time() - start
            tokens += sum(len(line.token_ids) for line in lines)
    return [dtype, f"{tokens:,.0f}", f"{seconds:.1f}", f"{seconds / tokens * 1e6:.0f}"]


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_probe(folder)
        copies = open_probe(folder).copies()
        rows = [measure(copies, dtype) for dtype in ("float32", "bfloat16")]
    write_report(
        "judge-speed",
        "The speed of the sampled judge",
        f"{SCENARIOS} scenarios on a probe with its draft, each judged by itself and all pooled. "
        "Outputs have 4 to 2,000 tokens and prompts up to 8,180, with filters, penalties, a bias "
        "and a grammar, and no logprobs. Random logits stand in for the forward pass, so this is "
        "the judge's own processor time. The target is 20 s for 300,000 tokens.",
        table(["Subject's dtype", "Tokens", "Seconds", "Microseconds a token"], rows),
    )


if __name__ == "__main__":
    main()
