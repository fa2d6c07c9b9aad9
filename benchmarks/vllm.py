"""vLLM's own kernels under losscheck. Each release is measured in a process of its own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.common import ROOT, table, write_report
from losscheck import check_ranks, check_verifier
from losscheck.subjects import vllm_kernels
from losscheck.subjects.vllm_kernels import reported_rank, verify, verify_legacy

# The release, the kernel, its mode, and the most rows to sample. The interpreter is slow.
CASES = [
    ("0.35.0", "standard", verify, 1500),
    ("0.35.0", "block verification", partial(verify, block=True), 300),
    ("0.35.0", "synthetic, rate 0.9", partial(verify, synthetic_rate=0.9), 300),
    ("0.33.0", "standard", verify, 300),
    ("0.33.0", "legacy, standard", verify_legacy, 12_000),
    ("0.33.0", "legacy, synthetic, rate 0.9", partial(verify_legacy, synthetic_rate=0.9), 300),
]


def verifier_rows(release: str) -> Iterator[list[str]]:
    for name, subject, most in (case[1:] for case in CASES if case[0] == release):
        started = time.process_time()
        report = check_verifier(subject, only="all[plain]", max_samples=most)
        finding = next(each for each in report.findings if each.verdict == report.verdict)
        seconds = f"{time.process_time() - started:.0f}"
        yield [release, name, report.verdict, " ".join(finding.message.split()), seconds]


def rank_rows() -> Iterator[list[str]]:
    one, three = (partial(reported_rank, alternatives=count) for count in (1, 3))
    for name, subjects in (
        ("the kernel", [vllm_kernels.rank]),
        ("as reported with `logprobs=3`", [three]),
        ("`logprobs=1` against `logprobs=3`", [one, three]),
    ):
        report = check_ranks(*subjects)
        failed = [each for each in report.findings if each.verdict == "fail"]
        yield [name, report.verdict, (failed or report.findings[-1:])[0].message]


def measured(release: str) -> dict:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "engines/vllm.sh", "--run", release, "-m", "benchmarks.vllm", release]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PATH": path}, text=True)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    new, old = measured("0.35.0"), measured("0.33.0")
    where = "on a GPU" if torch.cuda.is_available() else "on a CPU, under Triton's interpreter"
    write_report(
        "vllm",
        "vLLM's rejection and rank kernels",
        f"The kernels ran {where}. No vLLM server or `LLM` ran.",
        "## Rejection sampling",
        "One scenario of `check_verifier`, `plain`: 3 tokens and 2 drafts. Inconclusive means that "
        "no fault showed, in too few rows to rule out a total variation of 0.05.",
        table(["Release", "Kernel", "Verdict", "Finding", "CPU s"], new["verify"] + old["verify"]),
        "## Ranks on ties, in 0.35.0",
        "A token's position among the alternatives overwrites the kernel's count, so a tied "
        "token's rank depends on how many alternatives were asked for.",
        table(["Rank", "Verdict", "Finding"], new["ranks"]),
    )


if __name__ == "__main__":
    if release := next(iter(sys.argv[1:]), None):
        ranks = [*rank_rows()] if release == "0.35.0" else []
        print(json.dumps({"verify": [*verifier_rows(release)], "ranks": ranks}))
    else:
        main()
