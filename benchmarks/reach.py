"""Where detection ends: one fault for each trigger, made harder to reach until it is missed."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.figure import Figure

import losscheck
from benchmarks import sized_faults as faults
from benchmarks.causeless import without_causes
from benchmarks.common import ROOT, table, write_report
from losscheck.reference.engine import serve

METHOD = """\
Each fault is planted in the reference decoder or the reference engine, with a trigger of a given
size. The size is made harder until the fault is missed. Only the scenarios that aim at the trigger
run, at their default sizes, so a whole check reaches at least as far. Each size is run once.

![The sizes at which each fault was caught, and the first at which it was missed](reach.svg)"""


@dataclass(frozen=True)
class Sweep:
    subject: str  # "decoder", "sampled decoder" or "server"
    trigger: str
    fault: Callable[[Any], Any]
    sizes: Sequence[float]  # from easy to hard
    scenarios: Sequence[str]

    def catches(self, size: float) -> bool:
        reports = (self._check(size, f"all[{name}]") for name in self.scenarios)
        return any(report.verdict == "fail" for report in reports)

    def _check(self, size: float, only: str) -> losscheck.Report:
        if self.subject != "server":
            method = "sample" if self.subject == "sampled decoder" else "auto"
            return losscheck.check_decoder(self.fault(size), only=only, method=method)
        with tempfile.TemporaryDirectory() as folder:
            paths = losscheck.write_probe(folder).paths
            with serve(paths["target"], paths["draft"], parts=self.fault(size)) as url:
                return losscheck.check_server(url, probe=folder, only=only)


_LENGTHS = (64, 512, 2048, 4096, 6144, 8192)
_ROWS = (2, 8, 16, 32, 64, 128)
_SHARES = (0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5)
SWEEPS = (
    Sweep("decoder", "prompt tokens", faults.prompt_cut, _LENGTHS, ["very long prompts"]),
    Sweep("decoder", "new tokens", faults.late_rows_shifted, _LENGTHS, ["very long outputs"]),
    Sweep("decoder", "window", faults.old_entries_lost, _LENGTHS, ["very long prompts"]),
    Sweep(
        "decoder",
        "window of a penalty",
        faults.penalties_forget,
        (32, 64, 128, 256),
        ["long penalties"],
    ),
    Sweep("decoder", "rows at once", faults.rows_wrap, _ROWS, ["greedy ragged batch"]),
    Sweep(
        "decoder",
        "depth of draft",
        faults.deep_drafts_unverified,
        (1, 2, 4, 7, 8, 16),
        ["greedy at every depth", "greedy"],
    ),
    Sweep("decoder", "size of bias", faults.draft_leaks, _SHARES, ["residual"]),
    Sweep("sampled decoder", "size of bias", faults.draft_leaks, _SHARES, ["residual", "long"]),
    Sweep("server", "prompt tokens", faults.served_prompt_lost, _LENGTHS, ["prompt lengths"]),
    Sweep(
        "server", "new tokens", faults.served_late_drafts_unverified, _LENGTHS, ["output lengths"]
    ),
    Sweep("server", "window", faults.served_window, _LENGTHS, ["prompt lengths"]),
    Sweep("server", "rows at once", faults.served_rows_wrap, _ROWS, ["mixed batch"]),
    Sweep("server", "size of bias", faults.served_leak, _SHARES, ["top_k", "plain"]),
)


def caught_sizes(sweep: Sweep) -> list[float]:
    caught = []
    for size in sweep.sizes:
        if not sweep.catches(size):
            break
        caught.append(size)
    print(sweep.subject, sweep.trigger, caught, file=sys.stderr, flush=True)
    return caught


def plot(found: Sequence[Sequence[float]]) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "reach", "font.size": 9}):
        figure = Figure(figsize=(7, 5.5), layout="constrained")
        shares = [sweep.sizes is _SHARES for sweep in SWEEPS]
        panels = figure.subplots(2, height_ratios=[shares.count(False), shares.count(True)])
        for sweep, caught, is_share in zip(SWEEPS, found, shares, strict=True):
            axes, name = panels[int(is_share)], f"{sweep.subject}: {sweep.trigger}"
            missed = sweep.sizes[len(caught) :][:1]
            (hits,) = axes.semilogx(caught, [name] * len(caught), "o-", color="#2b8cce")
            (misses,) = axes.semilogx(missed, [name] * len(missed), "x", color="#d55e00")
        for axes in panels:
            axes.margins(y=0.15)
            axes.invert_yaxis()
        panels[0].set_xlabel("the fault needs more than this many")
        panels[0].legend([hits, misses], ["caught", "missed"], loc="upper left")
        panels[1].set_xlabel("the share of tokens that the fault touches")
        panels[1].invert_xaxis()
        figure.savefig(ROOT / "reports/reach.svg", metadata={"Date": None, "Creator": None})


def row(sweep: Sweep, caught: Sequence[float]) -> list[str]:
    ends = (caught[-1:], sweep.sizes[len(caught) :][:1])
    shown = (f"{end[0]:,g}" if end else "none" for end in ends)
    return [sweep.subject, sweep.trigger, sweep.fault.__doc__ or "", *shown]


def main() -> None:
    with without_causes():
        found = [caught_sizes(sweep) for sweep in SWEEPS]
    plot(found)
    columns = ["Subject", "Trigger", "Fault", "Last caught", "First missed"]
    write_report("reach", "Where detection ends", METHOD, table(columns, map(row, SWEEPS, found)))


if __name__ == "__main__":
    main()
