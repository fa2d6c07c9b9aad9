"""Whether a mutant changes the output, by running it beside the original. It uses no check."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.mutation.forking import limit_cpu
from benchmarks.mutation.mutants import Copy
from benchmarks.mutation.oracle import decoder, engine, sampler, verifier
from benchmarks.mutation.oracle.cases import Case, differ, frequencies_differ
from benchmarks.mutation.scope import PARTS


def cases_of(subject: str, probe: Path | None) -> list[Case]:
    if subject == "engine":
        return engine.cases(probe)
    if PARTS[subject] == "verifier":
        return verifier.cases(subject)
    return sampler.cases() if subject == "sample" else decoder.cases()


@dataclass
class Oracle:
    cases: list[Case]
    original: Copy
    expected: dict[tuple[str, int], tuple[np.ndarray, float]] = field(default_factory=dict)

    def prepare(self) -> None:
        """Run the original once, so that no fork has to."""
        for case in self.cases:
            for rows in case.sizes:
                started = time.process_time()
                outputs = case.run(self.original, rows)
                self.expected[case.name, rows] = outputs, time.process_time() - started

    def judge(self, mutant: Copy) -> dict[str, Any]:
        """For a fork: a crash raises, and a hang ends the process.

        The outcome is "same", "wrong", or "reshuffled" where only the use of the stream differs.
        """
        changed = [case for case in self.cases if differ(*self._both(case, case.sizes[0], mutant))]
        for case in sorted(changed, key=lambda case: case.random):
            pairs = (self._both(case, rows, mutant) for rows in case.sizes)
            if not case.random or any(frequencies_differ(*pair) for pair in pairs):
                return {"outcome": "wrong", "case": case.name, "changed": [c.name for c in changed]}
        return {"outcome": "reshuffled" if changed else "same"}

    def _both(self, case: Case, rows: int, mutant: Copy) -> tuple[np.ndarray, np.ndarray]:
        expected, seconds = self.expected[case.name, rows]
        limit_cpu(0.5 + 8 * seconds)  # one that never accepts a draft takes four times as long
        return expected, case.run(mutant, rows)
