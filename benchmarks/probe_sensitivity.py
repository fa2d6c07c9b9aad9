"""How far a wrong cache moves each probe, beside rounding, and what scoring one costs."""

import tempfile
import time
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.common import table, write_report
from losscheck import Generation, write_probe
from losscheck.judges.judge import SampledJudge
from losscheck.judges.options import Options
from losscheck.models.devices import one_thread
from losscheck.models.loading import load_model
from losscheck.models.scoring import score
from losscheck.probes import Probe
from losscheck.probes.tokens import LETTER_IDS

FAMILIES = ("attention", "window", "hybrid", "moe")
CONTEXTS, TRIALS, OUTPUT, BLOCK = (512, 2048, 7900), 25, 256, 16
ROWS, LENGTH, MOST_TOKENS = 256, 32, 150_000


def letters(generator: np.random.Generator, count: int) -> list[int]:
    return generator.choice(LETTER_IDS, count).tolist()


def logprobs(model, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    rows = torch.cat([chunk.logits for chunk in score(model, [(prompt, tokens)])])
    return rows[:, LETTER_IDS].double().log_softmax(1)


def cache_rows(probe: Probe) -> Iterator[list[str]]:
    exact, generator = probe.copies().precise, np.random.default_rng(0)
    half = load_model(str(probe.paths["target"]), "bfloat16")
    for context in CONTEXTS:
        prompt, tokens = letters(generator, context), letters(generator, OUTPUT)
        right = logprobs(exact, prompt, tokens)

        def move(model, start=0, wrong=(), prompt=prompt, tokens=tokens, right=right):
            changed = [*prompt[:start], *wrong, *prompt[start + len(wrong) :]]
            return (logprobs(model, changed, tokens) - right).abs().max().item()

        others = [letter for letter in LETTER_IDS if letter != prompt[-2]]
        recent = [move(exact, context - 2, [letter]) for letter in others]
        starts = BLOCK * generator.integers(context // 2 // BLOCK, size=TRIALS)
        distant = [move(exact, start, letters(generator, BLOCK)) for start in starts]
        spreads = (f"{np.median(each):.2f} ({min(each):.2f})" for each in (recent, distant))
        yield [probe.family, f"{context:,}", f"{move(half):.2f}", *spreads]


@torch.no_grad()
def sampled(model, temperature: float, seed: int) -> list[Generation]:
    """Outputs that are drawn at this temperature, and claim to be drawn at 1."""
    torch.manual_seed(seed)
    prompts = torch.tensor(LETTER_IDS)[torch.randint(len(LETTER_IDS), (ROWS, 8))]
    outputs = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        temperature=temperature,
        top_k=0,
        max_new_tokens=LENGTH,
        pad_token_id=0,
    )
    return [
        Generation(prompt_token_ids=row[:8], token_ids=row[8:], settings={"temperature": 1})
        for row in outputs.tolist()
    ]


def temperature_row(probe: Probe) -> list[str]:
    copies, half = probe.copies(), load_model(str(probe.paths["target"]), "bfloat16")
    cells = []
    for temperature in (1.0, 0.97, 1.03):
        judge = SampledJudge(target=copies.precise, options=Options(dtype="bfloat16"))
        for seed in range(MOST_TOKENS // (ROWS * LENGTH) + 1):
            judge.add(sampled(half, temperature, seed))
            if judge.verdict == "fail":
                break
        cells.append(f"{judge.verdict}, {judge.tokens:,}")
    return [probe.family, *cells]


def speed_row(probe: Probe) -> list[str]:
    generator = np.random.default_rng(0)
    work = [(letters(generator, 8), letters(generator, 32)) for _ in range(8500)]
    work += [(letters(generator, 2000), letters(generator, 128)) for _ in range(100)]
    for _ in range(10):
        shared = letters(generator, 8000)
        work += [
            (shared[:n] + letters(generator, 8), letters(generator, 100))
            for n in range(1750, 8001, 400)
        ]
    copies, cells = probe.copies(), []
    for model in (copies.precise, copies.at("bfloat16")):
        started = time.process_time()
        for _ in score(model, work):
            pass
        cells.append(f"{time.process_time() - started:.0f}")
    return [probe.family, *(f"{sum(map(len, part)):,}" for part in zip(*work, strict=True)), *cells]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, one_thread():
        probes = [write_probe(f"{folder}/{family}", family) for family in FAMILIES]
        caches = [row for probe in probes for row in cache_rows(probe)]
        temperatures = [temperature_row(probe) for probe in probes]
        speeds = [speed_row(probe) for probe in probes[:2]]
    write_report(
        "probe-sensitivity",
        "What moves a probe",
        "The `eagle3` family computes what `attention` does, so it has no rows of its own.",
        "## A wrong cache, beside rounding",
        f"The largest change in a letter's logprob, in nats, over {OUTPUT} given tokens after a "
        "prompt of random letters. Rounding is transformers in bfloat16. A wrong entry is that of "
        "another letter, just before the prompt's last token, as a rejected draft would leave it. "
        f"A wrong block is {BLOCK} other letters in the prompt's first half, as a false hit in a "
        f"prefix cache would give. Each shows the median, and in brackets the least, of all 15 "
        f"letters or of {TRIALS} blocks.",
        table(
            ["Family", "Prompt tokens", "bfloat16", "One wrong entry", "One wrong block"], caches
        ),
        "## A wrong temperature, in bfloat16",
        f"transformers samples {LENGTH} tokens after 8. The judge is told that the temperature is "
        f"1. It sees tokens and no logprobs, {ROWS * LENGTH:,} at a time, and stops at a fail or "
        f"past {MOST_TOKENS:,}. Each cell is one run: the verdict, and the tokens judged.",
        table(["Family", "Temperature 1", "0.97", "1.03"], temperatures),
        "## The cost of scoring",
        "CPU seconds on one thread, for 8,500 short lines, 100 prompts of 2,000 tokens, and 10 "
        "groups of 16 prompts that share up to 7,750 tokens. The draft adds only its output layer. "
        "`window` is the slowest family.",
        table(["Family", "Prompt tokens", "Scored tokens", "float64", "bfloat16 copy"], speeds),
    )


if __name__ == "__main__":
    main()
