"""The tokens needed to see a quantised engine that claims to be bfloat16, on llama.cpp."""

import bisect
import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from transformers import AutoModelForCausalLM

from benchmarks.auditing import audit_lines
from benchmarks.common import ROOT, table, write_report
from engines.llamacpp_cases import HOME, MODEL, model
from engines.serving import llamacpp_command, serving
from losscheck import Generation, Request
from losscheck.settings import Settings
from losscheck.subjects.server import Server, ServerOptions

ALPHA, LENGTH, SLOTS = 1e-6, 50, 16
LINES = (1, 2, 4, 8, 16, 32, 64)
# The type of the weights, and of the cache.
ENGINES = {
    "honest: bfloat16": ("BF16", "bf16"),
    "8-bit weights": ("Q8_0", "bf16"),
    "5-bit weights": ("Q5_0", "bf16"),
    "4-bit weights": ("Q4_0", "bf16"),
    "8-bit cache": ("BF16", "q8_0"),
    "4-bit cache": ("BF16", "q4_0"),
}

METHOD = f"""\
llama.cpp serves SmolLM2-135M-Instruct, and answers {LINES[-1]} model-written prompts twice, with up
to {LENGTH} tokens: greedy, and at temperature 1. Each figure is the fewest tokens, in steps of a
factor of 2, on which a test fails at alpha {ALPHA:g}. It comes from one run. losscheck is told
`--dtype bfloat16`, and shares no seed with the engine.

The match rate is the share of greedy tokens that are the float32 model's best. Its test is
binomial, against the rate of transformers in bfloat16 on all the same tokens. That favours it: it
allows nothing for an honest engine that rounds more."""

COLUMNS = [
    "Engine",
    "Sampled, with logprobs",
    "Sampled, without",
    "Greedy, without",
    "The match rate's test",
    "Match rate",
    "The same in bfloat16",
]


def generated(weights: str, cache: str) -> Iterator[list[Generation]]:
    """The sampled lines, with logprobs, and then the greedy ones."""
    texts = (ROOT / "fixtures/prompts.txt").read_text().splitlines()[: LINES[-1]]
    chats = ([{"role": "user", "content": text}] for text in texts)
    template = functools.partial(model().tokenizer.apply_chat_template, add_generation_prompt=True)
    prompts = [template(chat, return_dict=False) for chat in chats]
    flags = ("-np", str(SLOTS), "-c", str(256 * SLOTS), "-fa", "on", "-ctk", cache, "-ctv", cache)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        quantise = [HOME / "env/bin/llama-quantize", HOME / "f32.gguf", file, weights, "1"]
        subprocess.run(quantise, check=True, capture_output=True)
        with serving(llamacpp_command(*flags, model=file)) as url:
            server = Server(url, ServerOptions(concurrency=SLOTS), model())
            for temperature, listed in ((1.0, 5), (0.0, None)):
                settings = Settings(temperature=temperature)
                yield list(
                    server.generate(
                        Request(prompt, settings, LENGTH, seed=seed, top_logprobs=listed)
                        for seed, prompt in enumerate(prompts)
                    )
                )
            server.close()


def tokens_to_fail(lines: Sequence[Generation], fails: Callable[[int], bool]) -> str:
    """`fails` judges so many of the first lines."""
    found = bisect.bisect_left(LINES, True, key=fails)
    tokens = sum(len(line.token_ids) for line in lines[: LINES[min(found, len(LINES) - 1)]])
    return f"{tokens:,}" if found < len(LINES) else f"not in {tokens:,}"


def by_audit(lines: Sequence[Generation]) -> str:
    def fails(count: int) -> bool:
        report = audit_lines(lines[:count], model=model(), dtype="bfloat16", alpha=ALPHA)
        print(count, report, file=sys.stderr, flush=True)
        return report.verdict == "fail"

    return tokens_to_fail(lines, fails)


@torch.inference_mode()
def best_tokens(lines: Sequence[Generation], dtype: str) -> list[np.ndarray]:
    plain = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    return [
        plain(
            torch.tensor([line.prompt_token_ids + line.token_ids[:-1]]),
            logits_to_keep=len(line.token_ids),
        )
        .logits[0]
        .argmax(-1)
        .numpy()
        for line in lines
    ]


def by_match_rate(lines: Sequence[Generation]) -> list[str]:
    best = best_tokens(lines, "float32")
    wrong = [line.token_ids != each for line, each in zip(lines, best, strict=True)]
    honest = np.mean(np.concatenate(best_tokens(lines, "bfloat16")) != np.concatenate(best))

    def fails(count: int) -> bool:
        seen = np.concatenate(wrong[:count])
        return stats.binom.sf(seen.sum() - 1, len(seen), honest) <= ALPHA

    rates = (np.concatenate(wrong).mean(), honest)
    return [tokens_to_fail(lines, fails), *(f"{1 - rate:.1%}" for rate in rates)]


def measure(name: str) -> list[str]:
    sampled, greedy = generated(*ENGINES[name])
    unlisted = dict.fromkeys(("logprobs", "top_logprobs", "ranks", "token_bytes"))
    bare = [line.model_copy(update=unlisted) for line in sampled]
    row = [name, by_audit(sampled), by_audit(bare), by_audit(greedy), *by_match_rate(greedy)]
    print(row, file=sys.stderr, flush=True)
    return row


def main() -> None:
    rows = [measure(name) for name in ENGINES]
    write_report("quantisation", "Tokens to see a quantised engine", METHOD, table(COLUMNS, rows))


if __name__ == "__main__":
    main()
