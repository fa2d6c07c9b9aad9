"""Measure whatever the kept results lack, and write the report once they are whole."""

import argparse
import shutil

import torch

from benchmarks.mutation.measuring import QUOTAS, Bench, bench
from benchmarks.mutation.report import misses, write
from benchmarks.mutation.results import FOLDER, Results
from benchmarks.mutation.scope import PARTS


def measure(tools: Bench, results: Results) -> None:
    tools.screen(results)
    for record in results.wrong():
        if "check" not in record:
            results.add(record["name"], check=tools.check(record, results.wrong()))


def compare(tools: Bench, results: Results) -> None:
    """Unmutated subjects are run too: a test that failed everything would catch every mutant."""
    for subject, part in PARTS.items():
        if part == results.part and subject not in results.records:
            control = {"name": subject, "subject": subject}
            results.add(subject, subject=subject, check=tools.check(control, []))
    for record in results.checked():
        if "rivals" not in record:
            results.add(record["name"], rivals=tools.rivals(record))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=QUOTAS, help="to share out the work")
    parser.add_argument("--first", action="store_true", help="list the first sample's survivors")
    given = parser.parse_args()
    torch.set_num_threads(1)
    with bench() as tools:
        for part in given.part or QUOTAS:
            results = Results("first" if given.first else "fresh", part)
            measure(tools, results)
            if not given.first:
                compare(tools, results)
            print(misses([results]))
    if not (given.first or given.part):
        write([Results("fresh", part) for part in QUOTAS])
        shutil.rmtree(FOLDER / "fresh")  # the next run measures the code as it is then


if __name__ == "__main__":
    main()
