"""Greedy runs of real models, for the reports on `diagnose`.

Set LOSSCHECK_BENCH_CACHE to a folder to keep the generations between runs.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import ROOT
from losscheck.models.loading import ModelCopies, encode_prompt
from losscheck.settings import Settings
from losscheck.subjects.local import open_local
from losscheck.subjects.prompts import read_prompts
from losscheck.subjects.recording import Recorded
from losscheck.subjects.source import Request
from losscheck.transcript import Generation

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPTS = read_prompts(ROOT / "fixtures" / "prompts.txt")


def greedy_run(
    spec: str,
    model: ModelCopies,
    dtype: str,
    prompts: range,
    budget: int,
    draft: ModelCopies | None = None,
) -> list[Generation]:
    """What `spec` makes of these prompts of fixtures/prompts.txt, in one batch. EOS is off."""
    source = open_local(spec, model, draft=draft, dtype=dtype, batch_size=len(prompts))
    if cache := os.environ.get("LOSSCHECK_BENCH_CACHE"):
        parts = (spec.rpartition(":")[2], short(model), dtype, prompts.start, prompts.stop, budget)
        source = Recorded(source, Path(cache, "-".join(map(str, parts)) + ".jsonl"), resume=True)
    requests = [
        Request(ids, Settings(temperature=0), budget, seed=0, top_logprobs=5)
        for ids in encoded(model, prompts)
    ]
    return list(source.generate(requests))


def encoded(model: ModelCopies, prompts: Sequence[int]) -> list[list[int]]:
    return [encode_prompt(model.tokenizer, PROMPTS[index]) for index in prompts]


def short(model: ModelCopies) -> str:
    return model.name.rpartition("/")[2]
