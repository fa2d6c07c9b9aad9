"""How time and memory grow with the length of a line, with stop strings and without."""

import json
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import losscheck
from benchmarks.common import table, write_report
from losscheck.models.loading import ModelCopies

USUAL = 1600
LETTERS = "abcdefghijklmnopqrstuvwxyz"
REPEATS = 3
STOP = {"stop": ["ZZ"]}
PENALTIES = {"presence_penalty": 1e-9, "repetition_penalty": 1 + 1e-9}


def positional_model() -> ModelCopies:
    """A GPT-2 with no layers, so that attention, which is quadratic, takes no part."""
    torch.manual_seed(0)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(LETTERS)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    config = transformers.GPT2Config(
        vocab_size=len(LETTERS),
        n_embd=16,
        n_layer=0,
        n_head=1,
        n_positions=10 * USUAL + 1,
        bos_token_id=None,
        eos_token_id=None,
        initializer_range=0.3,
    )
    model = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(len(LETTERS), 16) / 3, False)
    model.transformer.wte.weight.zero_()  # the position alone decides each row
    return ModelCopies.of(model, transformers.PreTrainedTokenizerFast(tokenizer_object=backend))


def honest_line(model: ModelCopies, length: int, settings: dict[str, Any]) -> dict[str, Any]:
    ids = torch.zeros((1, length), dtype=torch.long)
    rows = model.precise(input_ids=ids, use_cache=False).logits[0].log_softmax(-1)
    drawn = rows.exp().multinomial(1) if settings["temperature"] else rows.argmax(-1)[:, None]
    values, best = rows.topk(5)
    return {
        "prompt_token_ids": [0],
        "token_ids": drawn[:, 0].tolist(),
        "text": model.tokenizer.decode(drawn[:, 0]),
        "logprobs": rows.gather(1, drawn)[:, 0].tolist(),
        "top_logprobs": [
            dict(zip(*row, strict=True)) for row in zip(best.tolist(), values.tolist(), strict=True)
        ],
        "settings": settings | {"max_new_tokens": length},
    }


def cost(run: Callable[[], losscheck.Report]) -> tuple[str, float, float]:
    """The verdict, the least CPU seconds of a few runs, and the peak MB of one more."""
    seconds = []
    for _ in range(REPEATS):
        started = time.process_time()
        verdict = run().verdict
        seconds.append(time.process_time() - started)
    tracemalloc.start()
    run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return verdict, min(seconds), peak / 2**20


def main() -> None:
    torch.set_num_threads(1)
    model = positional_model()
    options: dict[str, Any] = {"model": model, "dtype": "float32"}
    commands: dict[str, Callable[[Path], losscheck.Report]] = {
        "audit": lambda path: losscheck.audit(path, **options),
        "audit --baseline": lambda path: losscheck.audit(path, baseline=path, dtype="float32"),
        "diagnose": lambda path: losscheck.diagnose(baseline=path, candidate=path, **options),
    }
    cases = [
        ("audit", "sampled", {"temperature": 1}),
        ("audit", "sampled, stop string", {"temperature": 1} | STOP),
        ("audit", "greedy, penalties", {"temperature": 0} | PENALTIES),
        ("audit --baseline", "greedy, stop string", {"temperature": 0} | STOP),
        ("diagnose", "greedy, stop string", {"temperature": 0} | STOP),
    ]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "line.jsonl")
        for command, name, settings in cases:
            costs = []
            for length in (USUAL, 10 * USUAL):
                path.write_text(json.dumps(honest_line(model, length, settings)))
                costs.append(cost(partial(commands[command], path)))
            (_, seconds, memory), (verdict, more_seconds, more_memory) = costs
            rows.append(
                [
                    *(f"`{command}`", name, verdict),
                    f"{seconds:.2f} to {more_seconds:.2f} ({more_seconds / seconds:.1f}x)",
                    f"{memory:.1f} to {more_memory:.1f} ({more_memory / memory:.1f}x)",
                ]
            )
    write_report(
        "long-lines",
        "Long lines",
        f"One honest line with five top logprobs for each token, of {USUAL:,} tokens and then of "
        f"{10 * USUAL:,}. Linear growth is 10x, and quadratic 100x. The model has no layers, so "
        "the figures are losscheck's own: a real model's attention adds its quadratic time. Time "
        f"is the least of {REPEATS} runs. Memory is the peak that `tracemalloc` sees, which covers "
        "Python and numpy and leaves out torch.",
        table(["Command", "Line", "Verdict", "CPU seconds", "MB"], rows),
    )


if __name__ == "__main__":
    main()
