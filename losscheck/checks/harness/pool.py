"""Running a check's scenarios in worker processes, so that a subject cannot take it down.

A pool of `concurrent.futures` is lost with any one of its workers, and can time only whole tasks.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import torch

from losscheck.checks.harness.calls import BEYOND_PROMISE, PROMISED_POSITIONS, too_long
from losscheck.checks.harness.conclusion import Outline, report_of
from losscheck.checks.harness.outcome import Outcome, broken_off
from losscheck.checks.harness.plan import CheckPlan, carry_out
from losscheck.checks.harness.worker import BEGAN, CALLS, POSITIONS, serve
from losscheck.errors import SubjectError, UsageError
from losscheck.keywords import Progress
from losscheck.report import Coverage, Report
from losscheck.report.interrupted import Interrupted

_TICK = 0.1  # seconds between two looks at the calls in progress
_LONG_CALL = 10.0  # seconds; a call on toys takes milliseconds, and a first one may compile
_GRACE = 2.0  # seconds for a worker to end by itself


def run_check(planner: Callable[..., CheckPlan], *subjects: Any, **keywords: Any) -> Report:
    """The check that `planner` makes. It runs in this process, unless a keyword needs workers."""
    plan = planner(*subjects, **keywords)
    options = plan.options
    if not (options.workers or options.timeout):
        return carry_out(plan)
    plan.outline()  # refuses a bad device, and shows whether this process has taken a GPU
    make_plan = partial(planner, *subjects, **keywords | {"progress": None})
    return in_workers(make_plan, options.workers or 1, options.timeout, options.progress)


def in_workers(
    make_plan: Callable[[], CheckPlan],
    workers: int | None,
    timeout: float | None,
    progress: Progress | None,
) -> Report:
    """Each worker calls `make_plan`. By default there is one for each core, or one on a GPU."""
    started, pool = time.perf_counter(), _Pool(make_plan, workers, timeout)
    try:
        pool.run(progress or (lambda *_: None))
    except KeyboardInterrupt:
        if pool.outline is None:
            raise
        so_far = report_of(pool.outline, pool.outcomes, time.perf_counter() - started)
        raise Interrupted(so_far) from None
    finally:
        for worker in pool.workers:
            worker.kill()
    assert pool.outline
    return report_of(pool.outline, pool.outcomes, time.perf_counter() - started)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class _Worker:
    def __init__(self, make_plan: Callable[[], CheckPlan]) -> None:
        # A fork starts at once, and keeps closures. It is safe on Linux, until CUDA has started.
        forks = sys.platform == "linux" and not torch.cuda.is_initialized()
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        self.connection, theirs = context.Pipe()
        self.state = context.RawArray("d", 3)
        self.scenario: str | None = None  # None while it loads the subject
        self.started = time.monotonic()
        self.process = context.Process(target=serve, args=(make_plan, theirs, self.state))
        try:
            self.process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"here `workers` and `timeout` need a subject that can be imported: {error}"
            ) from error
        theirs.close()

    @property
    def call_seconds(self) -> float:
        began = self.state[BEGAN]
        return time.monotonic() - began if began else 0.0

    def send(self, scenario: str | None) -> None:
        self.scenario, self.state[CALLS] = scenario, 0
        with contextlib.suppress(ConnectionError):  # its end is noticed at the next look
            self.connection.send(scenario)

    def ending(self) -> str:
        self.process.join(_GRACE)
        if (code := self.process.exitcode) is None:
            return "closed the files of its process"
        if code < 0:
            return f"ended its process with signal {-code} ({signal.strsignal(-code)})"
        return f"ended its process with exit code {code}"

    def kill(self) -> None:
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join(_TICK)
        self.connection.close()


@dataclass
class _Pool:
    make_plan: Callable[[], CheckPlan]
    size: int | None
    timeout: float | None
    outline: Outline | None = None  # from the first worker, which starts alone
    workers: list[_Worker] = field(default_factory=list)
    waiting: deque[str] = field(default_factory=deque)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    idle: list[_Worker] = field(default_factory=list)

    def run(self, progress: Progress) -> None:
        self.workers.append(_Worker(self.make_plan))
        shown = None
        while self.outline is None or len(self.outcomes) < len(self.outline.scenarios):
            if not (busy := [each for each in self.workers if each not in self.idle]):
                break  # the scenarios that are left are reported as not run
            wait([worker.connection for worker in busy], _TICK)
            for worker in busy:
                self._look_at(worker)
            if self.outline and self.outline.ends_at(self.outcomes):
                break
            self._fill()
            if (now := self._progress()) != shown or now[0] != "Scenarios":
                progress(*(shown := now))
        deadline = time.monotonic() + _GRACE
        for worker in self.idle:
            worker.process.join(max(0, deadline - time.monotonic()))

    def _look_at(self, worker: _Worker) -> None:
        alive = worker.process.is_alive()
        try:
            message = worker.connection.recv() if worker.connection.poll() else None
        except (EOFError, OSError):
            message, alive = None, False
        if message is not None:
            self._take(worker, message)
        elif not alive:
            self._lose(worker, worker.ending(), crashed=True)
        elif self.timeout and worker.call_seconds > self.timeout:
            self._lose(worker, f"did not return within the timeout of {self.timeout:g} s")

    def _take(self, worker: _Worker, message: Outline | Outcome | UsageError) -> None:
        if isinstance(message, Outcome):
            self.outcomes[str(worker.scenario)] = message
        elif isinstance(message, UsageError):
            if worker.scenario is not None or self.outline is None:
                raise message
            return self._lose(worker, str(message))
        elif self.outline is None:
            self.outline = message
            self.waiting.extend(message.scenarios)
            self.size = self.size or (cores() if message.blank.options["device"] == "cpu" else 1)
        worker.send(self.waiting.popleft() if self.waiting else None)
        if worker.scenario is None:
            self.idle.append(worker)

    def _lose(self, worker: _Worker, what: str, crashed: bool = False) -> None:
        worker.kill()
        self.workers.remove(worker)
        if self.outline is None:
            raise SubjectError(f"while it was being imported, the subject {what}")
        if (name := worker.scenario) is None:
            # Two copies may not fit, in memory or on one port. Those that did load go on.
            self.size = len(self.workers)
            return
        check, answered = self.outline.scenarios[name], int(worker.state[CALLS])
        if crashed and worker.state[BEGAN] and worker.state[POSITIONS] > PROMISED_POSITIONS:
            counts = Coverage(scenario=name, check=check, planned=1, declined=BEYOND_PROMISE)
            self.outcomes[name] = Outcome(counts, [], [BEYOND_PROMISE], [too_long(what)])
            return
        when = "In" if worker.state[BEGAN] else "Just before"
        message = f"{when} call {answered + 1:,} of scenario {name!r}, the subject {what}."
        self.outcomes[name] = broken_off(name, check, message, answered)

    def _fill(self) -> None:
        if self.outline is not None:
            left = len(self.outline.scenarios) - len(self.outcomes)
            while self.waiting and len(self.workers) < min(self.size or 0, left):
                self.workers.append(_Worker(self.make_plan))

    def _progress(self) -> tuple[str, int, int | None]:
        if self.outline is None:
            return "Loading the subject", 0, None
        slow = [repr(each.scenario) for each in self.workers if each.call_seconds > _LONG_CALL]
        long = f" (a call in {', '.join(slow)} has run for over {_LONG_CALL:g} s)" if slow else ""
        return f"Scenarios{long}", len(self.outcomes), len(self.outline.scenarios)
