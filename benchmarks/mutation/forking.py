"""Running a mutant in a fork of this process, where it can crash, hang or run out of memory."""

import json
import os
import resource
import signal
import threading
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

_MEMORY = 3 * 2**30  # bytes beyond what the parent holds


def limit_cpu(seconds: float) -> None:
    """From now on. The kernel ends the process, so a call that holds the GIL is no bar."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def in_fork(work: Callable[[], dict[str, Any]], seconds: float) -> dict[str, Any]:
    """What `work` returns, or the outcome "crash" or "hang"; with its CPU `seconds`."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        _work(work, seconds, writer)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        message = pipe.readline()
    _, status, usage = os.wait4(child, 0)
    hung = os.waitstatus_to_exitcode(status) in (-signal.SIGPROF, -signal.SIGALRM)
    result = json.loads(message) if message else {"outcome": "hang" if hung else "crash"}
    return result | {"seconds": round(usage.ru_utime + usage.ru_stime, 2)}


def _work(work: Callable[[], dict[str, Any]], seconds: float, writer: int) -> None:
    def end(result: dict[str, Any]) -> None:
        os.write(writer, f"{json.dumps(result)}\n".encode())
        os._exit(0)

    def crash(error: BaseException) -> None:
        end({"outcome": "crash", "error": traceback.format_exception_only(error)[-1][:200].strip()})

    try:
        threading.excepthook = lambda thread: crash(thread.exc_value)  # an engine's worker
        held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (held + _MEMORY,) * 2)
        signal.alarm(round(10 * seconds))  # for one that waits, and so uses no CPU
        warnings.simplefilter("ignore")
        limit_cpu(seconds)
        end(work())
    except KeyboardInterrupt:
        os._exit(1)
    except BaseException as error:
        crash(error)
