"""Run the device tests and the benchmarks that need no download on a GPU, and report them.

`--device cpu` rehearses the same steps on the CPU. It prints its figures and writes no report.
"""

import argparse
import os
import subprocess
import sys
import time

import torch

import losscheck
from benchmarks import reference_speed
from benchmarks.common import ROOT, table, write_report
from losscheck import reference
from losscheck.models.loading import quiet_transformers

TEST_SECONDS = 300  # of the 8 minutes that the whole run may take


def run_tests(device: torch.device) -> tuple[bool, str]:
    """Whether the tests in tests/devices passed, and pytest's summary."""
    chosen = "gpu" if device.type == "cuda" else "not gpu"
    command = [sys.executable, "-m", "pytest", "tests/devices", "-q", "-m", chosen]
    try:
        run = subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, timeout=TEST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False, f"stopped after {TEST_SECONDS} s"
    print(run.stdout, run.stderr, sep="")
    return run.returncode == 0, (run.stdout or run.stderr).strip().splitlines()[-1]


def time_checks(device: torch.device) -> tuple[bool, str]:
    """Whether the references pass their default checks on `device`, and how long those take."""

    def verify(draft_tokens, target_probs, draft_probs, draft_lengths, generator, device):
        return reference.verify(draft_tokens, target_probs, draft_probs, draft_lengths, generator)

    def sample(logits, temperature, top_k, top_p, min_p, generator, device):
        return reference.sample(logits, temperature, top_k, top_p, min_p, generator)

    def decode(target, draft, prompts, max_new_tokens, num_draft_tokens, seed, device):
        return reference.decode_batch(
            target, draft, prompts, max_new_tokens, num_draft_tokens, seed=seed, device=device
        )

    rows = []
    for check, subject in (
        (losscheck.check_verifier, verify),
        (losscheck.check_sampler, sample),
        (losscheck.check_decoder, decode),
    ):
        start = time.perf_counter()
        verdict = check(subject, device=device).verdict
        rows.append([f"`{check.__name__}`", verdict, f"{time.perf_counter() - start:.1f}"])
    return all(row[1] == "pass" for row in rows), table(["Check", "Verdict", "Seconds"], rows)


@quiet_transformers()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = torch.device(parser.parse_args().device)
    if device.type == "cuda" and not torch.cuda.is_available():
        print("There is no CUDA device: nothing was measured, and reports/gpu.md is unchanged.")
        return 1
    os.environ["HF_HUB_OFFLINE"] = "1"  # for the tests
    torch.manual_seed(0)
    start = time.perf_counter()
    tests_passed, summary = run_tests(device)
    checks_passed, checks = time_checks(device)
    sections = [
        "## Tests",
        f"`pytest tests/devices`: {summary}",
        "## Checks",
        "Each check with its default options, on the reference of its kind.",
        checks,
        *reference_speed.sections(device),
        reference_speed.decoding_table(reference_speed.small_llama_rows(device)),
        f"The whole run took {time.perf_counter() - start:.0f} s.",
    ]
    if device.type == "cuda":
        card = f"On one {torch.cuda.get_device_name(device)}, with CUDA {torch.version.cuda}."
        write_report("gpu", "On a GPU", card, *sections, command="make gpu-check")
    else:
        print("A rehearsal on the CPU; no report is written.", *sections, sep="\n\n")
    return 0 if tests_passed and checks_passed else 1


if __name__ == "__main__":
    sys.exit(main())
