"""Time and memory to compare two columns of logprobs with no model."""

import json
import multiprocessing
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import torch

from benchmarks.common import table, write_report
from losscheck import audit, check_rollouts

ROLLOUTS, LENGTH = 1000, 1000  # a million tokens
NOISE = 0.1  # in log-odds, as in bfloat16


def step(millions):
    """Honest columns. Each million repeats the first after other prompts, so all are distinct."""
    random = np.random.default_rng(0)
    odds = random.normal(0, 3, (ROLLOUTS, LENGTH)).astype(np.float32)
    other = odds + random.normal(0, NOISE, odds.shape).astype(np.float32)
    columns = {
        "responses": random.integers(100, 150_000, odds.shape),
        "response_mask": np.ones(odds.shape, np.int8),
        "rollout_log_probs": -np.logaddexp(0, -odds),
        "old_log_probs": -np.logaddexp(0, -other),
    }
    return np.arange(100, 100 + millions * ROLLOUTS * 8).reshape(-1, 8), columns


def from_tensors(millions, folder):
    prompts, columns = step(millions)
    ids, mask, sampler, trainer = (
        torch.from_numpy(c).repeat(millions, 1) for c in columns.values()
    )
    keywords = {"mask": mask, "token_ids": ids, "prompt_token_ids": prompts}
    return partial(check_rollouts, sampler, trainer, **keywords)


def from_json_lines(millions, folder):
    prompts, columns = step(millions)
    rows = [{name: c[at].tolist() for name, c in columns.items()} for at in range(ROLLOUTS)]
    bodies = [json.dumps(row)[1:] for row in rows]
    with open(path := folder / "step.jsonl", "w") as file:
        for prompt, body in zip(prompts.tolist(), bodies * millions, strict=True):
            print(f'{{"prompts": {prompt}, {body}', file=file)
    return partial(audit, path)


def from_parquet(millions, folder):
    prompts, columns = step(millions)
    rows = pyarrow.concat_tables([pyarrow.table({n: [*c] for n, c in columns.items()})] * millions)
    path = folder / "step.parquet"
    pyarrow.parquet.write_table(rows.append_column("prompts", [[*prompts]]), path)
    return partial(audit, path)


def cost(run):
    """In a process of its own, whose peak starts at what it inherits."""
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    verdict = run().verdict
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return verdict, f"{time.process_time() - started:.1f}", f"{grown / 1024:.0f}"


def main():
    torch.set_num_threads(1)
    rows, context = [], multiprocessing.get_context("fork")
    sources = {"tensors": from_tensors, "JSON Lines": from_json_lines, "Parquet": from_parquet}
    for name, prepare in sources.items():
        for millions in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                run, queue = prepare(millions, Path(folder)), context.SimpleQueue()
                child = context.Process(target=lambda r, q: q.put(cost(r)), args=(run, queue))
                child.start()
                child.join()
                assert child.exitcode == 0
                rows.append([name, f"{millions * ROLLOUTS * LENGTH:,}", *queue.get()])
    write_report(
        "rollouts-speed",
        "Comparing rollouts' logprobs",
        f"Honest synthetic rollouts of {LENGTH:,} tokens in verl's shape, with ids, a mask and two "
        "columns of logprobs, and no model. Tensors go to `check_rollouts`, and files to `audit`. "
        "Each figure is one run in a forked process, after the imports. Memory is the growth of "
        "its peak resident size, so it leaves out the caller's tensors, and any freed memory that "
        "the process reuses.",
        table(["From", "Tokens", "Verdict", "CPU seconds", "MB"], rows),
    )


if __name__ == "__main__":
    main()
