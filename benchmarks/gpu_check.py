"""Measure the checks on a GPU and run the device tests there, within 4 minutes.

`--device cpu` rehearses the same steps on the CPU. It prints its figures and writes no report.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence

import torch

from benchmarks import faint_bias, reference_speed
from benchmarks.common import ROOT, table, write_report
from benchmarks.faint_bias import Measured
from losscheck import check_decoder, reference
from losscheck.models.loading import quiet_transformers
from losscheck.models.toy import toy_model

SECONDS = 230  # and 10 for the imports
SEEDS = 3
# A sampled scenario, a greedy one and a padded batch. Nearly all the others repeat their work.
DECODER_SCENARIOS = ("plain", "greedy", "greedy ragged batch")


def run_tests(device: torch.device, seconds: float) -> Measured:
    chosen = "gpu" if device.type == "cuda" else "not gpu"
    command = [sys.executable, "-m", "pytest", "tests/devices", "-m", chosen]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        run = subprocess.run(
            command, cwd=ROOT, env=offline, capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return Measured(f"stopped after the {seconds:.0f} s that were left", right=False)
    print(run.stdout, run.stderr, sep="")
    summary = (run.stdout or run.stderr).strip().splitlines()[-1].strip("= ")
    return Measured(summary, run.returncode == 0)


def decoder_times(device: torch.device, scenarios: Sequence[str] = DECODER_SCENARIOS) -> Measured:
    places = (device, torch.device("cpu"))
    for place in places:  # the first pass loads the libraries
        reference.decode_plain(toy_model(2, device=place), [0], 1)
    rows, right = [], True
    for name in scenarios:
        runs = [
            faint_bias.timed(check_decoder, reference.decode_batch, place, only=f"all[{name}]")
            for place in places
        ]
        rows.append([name, *(f"{report.verdict}, {seconds:.1f} s" for report, seconds in runs)])
        right &= all(report.verdict == "pass" for report, _ in runs)
    return Measured(table(["Scenario", f"On `{device}`", "On the CPU"], rows), right)


@quiet_transformers()
def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = torch.device(parser.parse_args(arguments).device)
    if device.type == "cuda" and not torch.cuda.is_available():
        print("There is no CUDA device: nothing was measured, and reports/gpu.md is unchanged.")
        return 1
    torch.manual_seed(0)
    torch.set_num_threads(1)  # so that CPU time is time on the clock
    start = time.perf_counter()
    verification = reference_speed.one_verification(device)
    whole, repeated = faint_bias.whole_checks(device), faint_bias.detection(device, SEEDS)
    decoder = decoder_times(device)
    tests = run_tests(device, max(0, SECONDS - (time.perf_counter() - start)))
    sections = [
        *faint_bias.sections(device, whole, repeated),
        *verification,
        "## The check of a decoder",
        "`check_decoder(reference.decode_batch)`, with default options. On the CPU it is "
        "enumerated where it can be.",
        decoder.text,
        "## Tests",
        f"`pytest tests/devices`: {tests.text}.",
        f"The whole run took {time.perf_counter() - start:.0f} s.",
    ]
    if device.type == "cuda":
        card = f"On one {torch.cuda.get_device_name(device)}, with CUDA {torch.version.cuda}."
        write_report("gpu", "On a GPU", card, *sections, command="make gpu-check")
    else:
        print("A rehearsal on the CPU; no report is written.", *sections, sep="\n\n")
    return 0 if all(each.right for each in (whole, repeated, decoder, tests)) else 1


if __name__ == "__main__":
    sys.exit(main())
