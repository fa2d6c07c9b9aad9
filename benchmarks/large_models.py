"""An audit of SmolLM2-1.7B, whole in memory and under a cap, and what larger models would cost."""

import math
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import losscheck
from benchmarks.common import table, write_report
from losscheck.models.checkpoints import Checkpoint
from losscheck.models.loading import load_model, load_tokenizer, quiet_transformers
from losscheck.models.placement import describe_size
from losscheck.models.scoring import score

MODEL, CAP = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "1GB"
ROWS, NEW, PROMPT = 40, 16, "Once upon a"

# The models on paper: the parameters in all, and those that one token uses.
LARGER = {"70B": (70e9, 70e9), "700B, dense": (700e9, 700e9), "700B, 37B active": (700e9, 37e9)}
TOKENS = 8160
# Release 0.1.0 audited so many tokens of a 14B model on one H200 in 18 s, with the same two passes.
GPU_SECONDS = 18 / 14e9
# For each machine: its room for weights (80% of its memory), and the passes that the file takes.
CPU_CORES, CPU_ROOM, CPU_PASSES = 16, 0.8 * 128 * 2**30, 4
GPU_ROOM, GPU_PASSES = 0.8 * 139 * 2**30, 2


@dataclass(frozen=True)
class Run:
    wall: float
    processor: float
    peak: int  # resident bytes of the whole process
    before: int  # the same, once the libraries were imported
    result: Any


def measured(work: Callable[[], Any]) -> Run:
    before, wall, processor = _peak(), time.perf_counter(), time.process_time()
    result = work()
    return Run(time.perf_counter() - wall, time.process_time() - processor, _peak(), before, result)


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def sample_and_score(path: Path) -> Run:
    """Write honest samples, and time one pass over them with ordinary float32 weights."""
    model, prompt = load_model(MODEL), load_tokenizer(MODEL).encode(PROMPT)
    model.generation_config = type(model.generation_config)(do_sample=True, top_k=0)
    torch.manual_seed(0)
    with quiet_transformers():
        ids = model.generate(torch.tensor([prompt] * ROWS), max_new_tokens=NEW)
    outputs, settings = ids[:, len(prompt) :].tolist(), {"temperature": 1, "eos_token_ids": []}
    lines = (
        losscheck.Generation(prompt_token_ids=prompt, token_ids=each, settings=settings)
        for each in outputs
    )
    path.write_text("".join(f"{line.model_dump_json(exclude_defaults=True)}\n" for line in lines))
    chunks = score(model, [(prompt, each) for each in outputs])
    return measured(lambda: sum(len(chunk.logits) for chunk in chunks))


def audited(path: Path, cap: str | None) -> Run:
    from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401  imports are not timed

    audit, options = losscheck.audit, {"model": MODEL, "dtype": "bfloat16", "device": "cpu"}
    return measured(lambda: audit(path, max_memory=cap, **options).verdict)


def disk_rate(path: Path) -> float:
    """Bytes a second, with the file first dropped from the operating system's cache."""
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        buffer, start = bytearray(2**24), time.perf_counter()
        while file.readinto(buffer):
            pass
    return path.stat().st_size / (time.perf_counter() - start)


def on_paper(core_seconds: float, rate: float) -> str:
    """`core_seconds` is for one parameter and one token."""
    rows = []
    for name, (count, active) in LARGER.items():
        size = 2 * count
        cpu = core_seconds * active * TOKENS / CPU_CORES, CPU_PASSES * (size - CPU_ROOM) / rate
        gpu = GPU_SECONDS * active, GPU_PASSES * (size - GPU_ROOM) / rate
        rows.append([name, describe_size(size), *map(_duration, (*cpu, *gpu))])
    columns = ["CPU: computing", "CPU: reading", "GPU: computing", "GPU: reading"]
    return table(["Model", "Weights", *columns], rows)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def main() -> None:
    checkpoint = Checkpoint(MODEL)
    count = sum(size for _, size in checkpoint.floats().values())
    rate = disk_rate(checkpoint.file("model.safetensors"))
    spawn = multiprocessing.get_context("spawn")  # a process for each, since a peak never falls
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        path = Path(folder, "samples.jsonl")
        scoring = pool.submit(sample_and_score, path).result()
        whole, capped = pool.map(audited, [path] * 2, [None, CAP])

    def row(name: str, run: Run) -> list[str]:
        memory = [describe_size(run.peak), describe_size(run.peak - run.before)]
        return [name, run.result, f"{run.processor:.1f}", f"{run.wall:.1f}", *memory]

    def ratios(run: Run, other: Run) -> str:
        return f"{run.processor / other.processor:.2f}; {run.wall / other.wall:.2f} by the clock"

    runs = [row("audit", whole), row(f"audit, `--max-memory {CAP}`", capped)]
    runs.append(["one float32 pass", "", f"{scoring.processor:.1f}", f"{scoring.wall:.1f}", "", ""])
    each = f"{(whole.peak - whole.before) / count:.2f}; {whole.peak / count:.2f} with the libraries"
    targets = [
        ["Resident bytes a parameter, at the peak", each, "2.5"],
        ["Time under the cap, over the time without", ratios(capped, whole), "2"],
        ["Time of the audit, over one float32 pass", ratios(whole, scoring), "4"],
    ]
    core_seconds = capped.processor / (count * scoring.result)
    write_report(
        "large-models",
        "Large models",
        f"{MODEL} has {count / 1e9:.2f} billion parameters, in bfloat16. Its {ROWS} samples of "
        f"{NEW} tokens are audited with `--dtype bfloat16`; a pass takes more tokens than that. "
        "An audit's time includes loading; the "
        "single pass has ordinary float32 weights, already loaded. Memory is the resident set, "
        "which counts the mapped pages of the checkpoint.",
        table(["Run", "Verdict", "Processor, s", "Clock, s", "Peak memory", "Added by it"], runs),
        table(["Measure", "Result", "Target, at most"], targets),
        "Under the cap the weights came from the operating system's cache. From this disk, which "
        f"reads {describe_size(rate)} a second, the two passes would add up to "
        f"{math.ceil(4 * count / rate)} s.",
        "## Larger models, on paper",
        f"None of these was run. Each is an audit of a file of {TOKENS:,} tokens, with weights of "
        "two bytes. Its time is the sum of computing and reading.",
        on_paper(core_seconds, rate),
        f"- **CPU** is {CPU_CORES} cores like these and 128 GiB. It computes at the capped audit's "
        f"rate above, {core_seconds * 1e9:.3f} core-seconds for a token and a billion parameters, "
        f"and reads what does not fit {CPU_PASSES} times.\n"
        "- **GPU** is one H200. It computes at the rate of a 14B audit on that card, 18 s, which "
        f"was measured with release 0.1.0 and a whole float32 copy. It reads {GPU_PASSES} times.\n"
        "- **Reading** is all charged at this disk's rate, even where the CPU's memory would hold "
        "the weights, and falls in proportion on a faster disk. "
        "An FP8 or mixture-of-experts checkpoint is first written out once more.",
    )


if __name__ == "__main__":
    main()
