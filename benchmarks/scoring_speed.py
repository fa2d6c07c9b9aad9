"""Scoring against the bare forward passes, and how it grows with the tokens and the vocabulary."""

import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

from benchmarks.common import table, write_report
from losscheck.models.loading import load_model
from losscheck.models.scoring import Scored, score

PROMPT, NEW, ROUNDS = 16, 112, 3
REAL = [("distilgpt2", "float32"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "float32")]
GROWTH = [(10_000, 32_768), (100_000, 32_768), (10_000, 131_072), (10_000, 262_144)]


def sequences(tokens: int, vocabulary: int) -> Iterator[Scored]:
    generator = torch.Generator().manual_seed(0)
    for _ in range(-(-tokens // NEW)):
        ids = torch.randint(vocabulary, (PROMPT + NEW,), generator=generator).tolist()
        yield ids[:PROMPT], ids[PROMPT:]


def seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def scoring(model: Any, tokens: int) -> float:
    chunks = score(model, sequences(tokens, model.config.vocab_size))
    return seconds(lambda: sum(len(chunk.logits) for chunk in chunks))


@torch.inference_mode()
def bare(model: Any, tokens: int, batch: int) -> float:
    rows = [[*prompt, *new[:-1]] for prompt, new in sequences(tokens, model.config.vocab_size)]
    batches = torch.tensor(rows).split(batch)
    return seconds(lambda: sum(len(model(ids, use_cache=False).logits) for ids in batches))


def overhead(name: str, model: Any, tokens: int) -> list[str]:
    scoring(model, NEW)
    rounds = [
        (scoring(model, tokens), min(bare(model, tokens, batch) for batch in (1, 8)))
        for _ in range(ROUNDS)
    ]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return [name, f"{tokens:,}", f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"]


def small(kind: str, vocabulary: int) -> Any:
    """Two narrow layers, so that the logits are nearly all of the work and the memory."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=vocabulary, **sizes, **heads)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def growth(tokens: int, vocabulary: int) -> list[str]:
    model = small("llama", vocabulary)
    before = _peak_mebibytes()
    taken = scoring(model, tokens)
    per_logit = 1e9 * taken / (tokens * vocabulary)
    added = _peak_mebibytes() - before
    return [f"{tokens:,}", f"{vocabulary:,}", f"{taken:.1f}", f"{per_logit:.2f}", f"{added:.0f}"]


def _peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    # Each in a process of its own, since a peak never falls.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        grown = list(pool.map(growth, *zip(*GROWTH, strict=True)))
    rows = [overhead(f"{name}, {dtype}", load_model(name, dtype), 8 * NEW) for name, dtype in REAL]
    rows.append(
        overhead("a small Gemma 2, which caps its logits", small("gemma2", 65_536), 32 * NEW)
    )
    write_report(
        "scoring-speed",
        "The speed and memory of scoring",
        f"Sequences of {PROMPT} prompt tokens and {NEW} new ones; seconds are processor time, the "
        f"best of {ROUNDS} turns each. The "
        "target is at most 1.3 times the bare forward passes, at their best of batches 1 and 8.",
        table(["Model", "Tokens", "Scoring, s", "Bare passes, s", "Ratio"], rows),
        "Time should be linear and memory flat. The model has two narrow layers, so that the "
        "logits are nearly all of both.",
        table(["Tokens", "Vocabulary", "Seconds", "ns a logit", "Peak memory added, MiB"], grown),
    )


if __name__ == "__main__":
    main()
