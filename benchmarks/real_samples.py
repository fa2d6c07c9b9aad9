"""Transcripts from real models in bfloat16, by a sampler that shares no code with the judge.

It decodes a token at a time with a cache and eager attention, where the judge's low-precision copy
makes one pass with fused attention, so the two round differently. Its top-p cuts through ties.
"""

import functools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from losscheck.models.compat import cache_keyword
from losscheck.models.loading import load_model, load_tokenizer
from losscheck.transcript import Generation, read_transcript, write_transcript

CACHE = Path(os.environ.get("LOSSCHECK_BENCH_CACHE", f"{tempfile.gettempdir()}/losscheck-bench"))
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTS = {GPT2: "distilbert/distilgpt2", SMOL: "HuggingFaceTB/SmolLM2-360M-Instruct"}

LENGTH, BATCH, PROMPT_TOKENS = 100, 100, 6
PROMPTS = (  # model-written
    "The city council voted on Tuesday to approve",
    "Once upon a time, in a small village",
    "To make a good loaf of bread, you",
    "Scientists have long wondered why some birds",
    "The history of the printing press begins with",
    "I had never been to the coast before",
    "In the second half of the match, the",
    "The main difference between a list and a",
    "When the stock market opened on Monday,",
    "She opened the letter and read it twice",
)


@dataclass(frozen=True)
class Run:
    model: str
    name: str
    tokens: int
    stated: dict = field(default_factory=dict)  # beside temperature 1
    temperature: float = 1.0  # the one that the sampler really uses
    resamples_from_p: bool = False

    @property
    def key(self) -> str:
        return f"{self.model.split('/')[1]}-{self.name}-{self.tokens}".replace(" ", "-")


RUNS = [
    run
    for model in (GPT2, SMOL)
    for run in (
        Run(model, "unfiltered", 20_000),
        Run(model, "top_k 50", 20_000, {"top_k": 50}),
        Run(model, "top_p 0.9", 20_000, {"top_p": 0.9}),
        Run(model, "temperature 1.1", 3_000, temperature=1.1),
        Run(model, "resampling from p", 2_000, resamples_from_p=True),
    )
]


def transcript(run: Run) -> list[Generation]:
    """The run's lines, generated on first use and then read from the cache."""
    path = CACHE / f"{run.key}.jsonl"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        write_transcript(path, list(_generate(run)))
    return list(read_transcript(path))


@functools.lru_cache(maxsize=2)
def _engine(name: str):
    model = load_model(name, "bfloat16")
    model.config._attn_implementation = "eager"
    return model


def _generate(run: Run) -> Iterator[Generation]:
    tokenizer = load_tokenizer(run.model)
    prompts = [tokenizer.encode(text)[:PROMPT_TOKENS] for text in PROMPTS]
    rng = np.random.default_rng(RUNS.index(run))
    lines = run.tokens // LENGTH
    for first in range(0, lines, BATCH):
        batch = [prompts[line % len(prompts)] for line in range(first, min(first + BATCH, lines))]
        for prompt, tokens in zip(batch, _decode(run, torch.tensor(batch), rng), strict=True):
            settings = {"temperature": 1.0} | run.stated
            yield Generation(prompt_token_ids=prompt, token_ids=tokens, settings=settings)


@torch.no_grad()
def _decode(run: Run, prompts: torch.Tensor, rng: np.random.Generator) -> list[list[int]]:
    names = [run.model, DRAFTS[run.model]] if run.resamples_from_p else [run.model]
    caches = dict.fromkeys(names)
    fresh, columns = prompts, []
    for _ in range(LENGTH):
        logits = []
        for name in names:
            output = _engine(name)(fresh, use_cache=True, **{cache_keyword(): caches[name]})
            caches[name] = output[cache_keyword()]
            logits.append(output.logits[:, -1].float().numpy())
        columns.append([_choose(run, rng, *rows) for rows in zip(*logits, strict=True)])
        fresh = torch.tensor(columns[-1])[:, None]
    return np.transpose(columns).tolist()


def _choose(run: Run, rng: np.random.Generator, target, draft=None) -> int:
    p = _distribution(run, target)
    if draft is not None:
        q = _distribution(run, draft)
        token = _draw(q, rng)
        if rng.random() * q[token] < p[token]:
            return token
    return _draw(p, rng)


def _distribution(run: Run, logits: np.ndarray) -> np.ndarray:
    weights = np.exp((logits - logits.max()) / run.temperature)
    if top_k := run.stated.get("top_k"):
        weights[logits < np.partition(logits, -top_k)[-top_k]] = 0
    if top_p := run.stated.get("top_p"):
        order = np.argsort(-weights)
        total = weights[order].cumsum(dtype=np.float64)
        weights[order[np.searchsorted(total, top_p * total[-1]) + 1 :]] = 0
    return weights / weights.sum()


def _draw(distribution: np.ndarray, rng: np.random.Generator) -> int:
    total = distribution.cumsum(dtype=np.float64)
    return int(np.searchsorted(total, rng.random() * total[-1], side="right"))
