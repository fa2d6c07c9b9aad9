"""The bias that a default check finds in a kernel that cannot be enumerated, and in what time."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

from benchmarks.common import table, write_report
from benchmarks.reference_speed import now
from losscheck import check_sampler, check_verifier, reference
from losscheck.checks.harness.power import sought_bias
from losscheck.faults.kernels import tilted_sampler, tilted_verifier
from losscheck.report import Report

SECONDS, SEEDS = 40, 20
PLAIN = "distribution[plain]"


@dataclass(frozen=True)
class Measured:
    text: str
    right: bool  # whether each verdict was the one expected; times are only reported


def timed(
    check: Callable[..., Report], subject: Callable[..., Any], device: torch.device, **options: Any
) -> tuple[Report, float]:
    start = now(device)
    return check(subject, device=device, **options), now(device) - start


def whole_checks(device: torch.device, only: str | None = None) -> Measured:
    bias, rows, right = sought_bias(device), [], True
    for check, name, subject, method, expected in (
        (check_verifier, "`reference.verify`", reference.verify, "sample", "pass"),
        (check_verifier, "`tilted_verifier(0)`", tilted_verifier(0), "auto", "pass"),
        (check_verifier, f"`tilted_verifier({bias})`", tilted_verifier(bias), "auto", "fail"),
        (check_sampler, "`reference.sample`", reference.sample, "sample", "pass"),
        (check_sampler, f"`tilted_sampler({bias})`", tilted_sampler(bias), "auto", "fail"),
    ):
        report, seconds = timed(check, subject, device, method=method, only=only)
        plain: Any = next(each.details for each in report.findings if each.label == PLAIN)
        bound = f"{plain['bound']:.2g}" if "bound" in plain else "-"
        rows.append([name, report.verdict, f"{plain['samples']:,}", bound, f"{seconds:.1f}"])
        right &= report.verdict == expected
    columns = ["Subject", "Verdict", "Rows in `plain`", "Bias ruled out there", "Seconds"]
    return Measured(table(columns, rows), right)


def detection(device: torch.device, seeds: int) -> Measured:
    bias, rows, right = sought_bias(device), [], True
    for check, tilted in ((check_verifier, tilted_verifier), (check_sampler, tilted_sampler)):
        for size in (bias, bias / 2, 0):
            reports = [check(tilted(size), only=PLAIN, seed=i, device=device) for i in range(seeds)]
            fails = sum(report.verdict == "fail" for report in reports)
            drawn: list[Any] = [report.findings[0].details["samples"] for report in reports]
            name = f"`{tilted.__name__}({size})`"
            rows.append([name, f"{fails} of {seeds}", f"{median(drawn):,.0f}"])
            right &= fails == {bias: seeds, 0: 0}.get(size, fails)
    return Measured(table(["Subject", "Fails", "Median rows"], rows), right)


def sections(device: torch.device, whole: Measured, repeated: Measured) -> list[str]:
    return [
        "## Whole checks",
        f"The target is to find a total variation of {sought_bias(device)}, with the whole check "
        f"inside {SECONDS} s. The tilted subjects, from `losscheck.faults.kernels`, cannot be "
        "enumerated. They move so much probability from the even ids to the odd ones, which is "
        'the hardest bias of its size to see. The references run with `method="sample"`. All other '
        "options are the defaults. One run each.",
        whole.text,
        "## One scenario, with many seeds",
        f"`{PLAIN}` alone, with seeds from 0. Half the bias is no target.",
        repeated.text,
    ]


def main() -> None:
    torch.set_num_threads(1)
    cpu = torch.device("cpu")
    write_report(
        "faint-bias",
        "A faint bias in a kernel",
        "CPU time on one thread, after the imports.",
        *sections(cpu, whole_checks(cpu), detection(cpu, SEEDS)),
    )


if __name__ == "__main__":
    main()
