"""A worker process: it makes the plan itself, then runs the scenarios whose names it is sent."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from losscheck.checks.harness.outcome import broken_off, outcome_of
from losscheck.checks.harness.plan import CheckPlan
from losscheck.errors import UsageError
from losscheck.models.devices import one_thread

# The slots of the array through which the parent watches, since a dead worker tells nothing.
BEGAN, POSITIONS, CALLS = range(3)  # of the call in progress (0 if none); the calls that are over


def serve(make_plan: Callable[[], CheckPlan], connection: Connection, state: Any) -> None:
    """Send the plan's outline, then an outcome for each name received. None ends it."""
    _end_with_parent()
    # The parent's streams may lead through its progress bar, whose thread is not in this process.
    sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    faulthandler.enable(2, all_threads=False)
    try:
        with one_thread():  # however many workers there are, so that their sums round alike
            _run_scenarios(make_plan(), connection, state)
    except UsageError as error:
        connection.send(UsageError(str(error)))


def _run_scenarios(plan: CheckPlan, connection: Connection, state: Any) -> None:
    def watch(positions: int | None) -> None:
        if positions is None:
            state[BEGAN], state[CALLS] = 0, state[CALLS] + 1
        else:
            state[POSITIONS], state[BEGAN] = positions, time.monotonic()

    connection.send(plan.outline())
    scenarios = {scenario.name: scenario for scenario in plan.scenarios}
    while (name := connection.recv()) is not None:
        run = plan.run_of(scenarios[name], watch)
        try:
            outcome = outcome_of(run)
        except UsageError:
            raise
        except BaseException:  # the subject's, or ours if it has changed torch's defaults
            message = f"An exception broke off scenario {name!r}.\n{traceback.format_exc(-8)}"
            outcome = broken_off(name, run.check, message.rstrip(), run.calls.answered)
        connection.send(outcome)


def _end_with_parent() -> None:
    """Also when the parent is killed. Ctrl-C is left to the parent."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform != "win32":
        os.setsid()  # the subject's own processes join this group, and are ended with it
    if sys.platform == "linux":
        import fcntl

        # The kernel does it as the parent's pipe closes, so a call that holds the GIL is no bar.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def wait() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
