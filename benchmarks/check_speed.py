"""How long the default checks, the suites and `--help` take. Run it on an idle machine."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import losscheck
from benchmarks.common import ROOT, table, write_report
from losscheck import reference
from losscheck.models.toy import toy_model

STARTS = 5


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, capture_output=True)


def check_row(name: str, subject: str, target: str) -> list[str]:
    report = getattr(losscheck, name)(getattr(reference, subject))
    report.assert_passed()
    scenarios = {finding.scenario for finding in report.findings} - {""}
    what = f"`{name}(reference.{subject})`, {len(scenarios)} scenarios"
    return [what, f"{report.seconds:.1f} s", target]


def help_row() -> list[str]:
    commands = (("-m", "losscheck", "--help"), ("-c", "import torch"))
    runs = [[seconds(partial(python, *command)) for command in commands] for _ in range(STARTS)]
    ours, torch = map(statistics.median, zip(*runs, strict=True))
    measured = f"{ours:.2f} s, {ours / torch:.2f} of the time to import torch"
    return ["`losscheck --help`", measured, "0.4 of it"]


def main() -> None:
    toy_model(2)  # imports transformers, which a decoder's author has already done
    suites = seconds(partial(python, "-m", "pytest", "suites/", "-n", "auto"))
    rows = [
        check_row("check_verifier", "verify", "10 s"),
        check_row("check_decoder", "decode", "60 s"),
        check_row("check_sampler", "sample", "none"),
        ["`pytest suites/ -n auto`", f"{suites:.0f} s", "300 s"],
        help_row(),
    ]
    write_report(
        "check-speed",
        "The speed of the checks",
        "Time on the clock, with default options and the models already downloaded. "
        "`reference.decode` names every setting. Each figure is one run, but that of `--help`, "
        f"which is the median of {STARTS}.",
        table(["What", "Measured", "Target"], rows),
    )


if __name__ == "__main__":
    main()
