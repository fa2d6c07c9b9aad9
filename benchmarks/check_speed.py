"""How long the default checks, the suites and `--help` take. Run it on an idle machine."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import losscheck
from benchmarks.common import ROOT, table, write_report
from losscheck import reference
from losscheck.checks.harness.pool import cores
from losscheck.models.toy import toy_model
from losscheck.reference.verifiers import assemble, chance, leading, residual, row_at
from losscheck.report import Report

STARTS, RUNS = 5, 3


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, capture_output=True)


def with_multinomial(draft_tokens: Tensor, target_probs: Tensor, draft_probs: Tensor) -> Tensor:
    """A verifier as they are usually batched."""
    x, p, q = draft_tokens, target_probs, pad(draft_probs, (0, 0, 0, 1))
    n = leading(torch.rand(x.shape) * chance(q, x) < chance(p, x))
    return assemble(x, n, torch.multinomial(residual(row_at(p, n), row_at(q, n)), 1)[:, 0])


def checked(name: str, subject: Callable[..., Any]) -> Report:
    toy_model(2)  # imports transformers, which a decoder's author has already done
    report = getattr(losscheck, name)(subject)
    report.assert_passed()
    return report


def check_row(name: str, subject: Callable[..., Any], target: str) -> list[str]:
    # Each in a new process, which has not yet built a model or remembered a row.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        reports = list(pool.map(checked, [name] * RUNS, [subject] * RUNS))
    scenarios = {finding.scenario for finding in reports[0].findings} - {""}
    what = f"`{name}({subject.__name__})`, {len(scenarios)} scenarios"
    return [what, spread([report.seconds for report in reports]), target]


def command_row() -> list[str]:
    command = partial(python, "-m", "losscheck", "check", "losscheck/reference/decoders.py:decode")
    what = f"`losscheck check` on `decode`, {cores()} workers"
    return [what, spread([seconds(command) for _ in range(RUNS)]), "45 s"]


def spread(times: list[float]) -> str:
    return f"{statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})"


def help_row() -> list[str]:
    commands = (("-m", "losscheck", "--help"), ("-c", "import torch"))
    runs = [[seconds(partial(python, *command)) for command in commands] for _ in range(STARTS)]
    ours, importing = map(statistics.median, zip(*runs, strict=True))
    measured = f"{ours:.2f} s, {ours / importing:.2f} of the time to import torch"
    return ["`losscheck --help`", measured, "0.4 of it"]


def main() -> None:
    suites = seconds(partial(python, "-m", "pytest", "suites/", "-n", "auto"))
    rows = [
        check_row("check_verifier", reference.verify, "10 s"),
        check_row("check_verifier", with_multinomial, "10 s"),
        check_row("check_decoder", reference.decode, "60 s"),
        check_row("check_sampler", reference.sample, "none"),
        command_row(),
        ["`pytest suites/ -n auto`", f"{suites:.0f} s", "300 s"],
        help_row(),
    ]
    write_report(
        "check-speed",
        "The speed of the checks",
        "Time on the clock, with default options and the models already downloaded. "
        "The subjects are those of `losscheck.reference`, whose `decode` names every setting, and "
        "a verifier in plain batched torch. That one spends most of its time in `multinomial`, on "
        "the thousands of rows that a pass takes at each real vocabulary. The functions run in one "
        "process, after their imports; the command is timed whole. A check's figure is the "
        f"median of {RUNS} runs, with their range; that of `--help` is the median of {STARTS}.",
        table(["What", "Measured", "Target"], rows),
    )


if __name__ == "__main__":
    main()
