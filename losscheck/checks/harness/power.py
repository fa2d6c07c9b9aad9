"""How far a main scenario samples beyond what a pass needs, in order to find a faint bias."""

import gc
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from losscheck.checks.harness.run import Run
from losscheck.stats.sequential import samples_to_refute

# The total variation to find. The rows that it takes grow as its inverse square: about a million
# for the first, which is a second on one core, and 25 times as many for the second.
CPU_BIAS, GPU_BIAS = 0.005, 0.001
POWER = 0.99

# A loop over the rows runs one line of Python for each at the very least. Half of that leaves room
# for a loop over the rejected rows alone, and is far above what batched code adds by chance.
_FEW_ROWS, _MANY_ROWS, _LINES_A_ROW = 64, 256, 0.5

LOOPS = (
    "The subject runs Python for each row of a batch, so it got only the samples that a pass "
    "needs. A finer `resolution` draws more."
)


def sought_bias(device: torch.device) -> float:
    return CPU_BIAS if device.type == "cpu" else GPU_BIAS


def samples_for_power(run: Run, cells: int, tallies: int, tolerance: float) -> int:
    """Enough to refute a bias over so many `cells`, whatever its shape. 0 if none is sought."""
    if not run.scenario.main or run.options.shard:
        return 0
    # Where rounding is allowed more than the bias, far less than it is not worth seeking.
    bias = max(sought_bias(run.device), tolerance)
    wanted = samples_to_refute(cells, bias, tallies, run.alpha / 2, POWER)
    return min(wanted, run.options.max_samples or wanted)


def loops_over_rows(run: Run, call: Callable[[int], object]) -> bool:
    """Whether the subject runs more Python for more rows, in which case a million take minutes.

    Lines are counted and not seconds, so that a seed gives the same report on any machine.
    """

    def lines(rows: int, most: float) -> int:
        call(rows)  # a new shape may be compiled
        return _lines_run(run, lambda: call(rows), most)

    limit = lines(_FEW_ROWS, math.inf) + _LINES_A_ROW * (_MANY_ROWS - _FEW_ROWS)
    return lines(_MANY_ROWS, limit) > limit


def _lines_run(run: Run, call: Callable[[], object], most: float) -> int:
    """The lines of Python that `call` runs within the subject, counted to a little over `most`."""
    lines, watch, collecting = 0, run.calls.watch, gc.isenabled()
    here, in_new_threads = sys.gettrace(), threading.gettrace()  # a debugger's, or coverage's

    def count(frame: Any, event: str, _: Any) -> Any:
        nonlocal lines
        lines += event == "line"
        return count if lines <= most else None

    def trace(positions: int | None) -> None:
        watch(positions)
        threading.settrace(in_new_threads if positions is None else count)
        sys.settrace(here if positions is None else count)

    run.calls.watch = trace
    gc.disable()  # a collection runs the Python of others
    try:
        call()
    finally:
        run.calls.watch = watch
        if collecting:
            gc.enable()
    return lines
