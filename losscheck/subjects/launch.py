"""Starting a server's process, waiting until it answers, and always ending it."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from losscheck.errors import SubjectError, UsageError

START_SECONDS = 600.0  # an engine may compile its kernels first
_GRACE_SECONDS = 0.5  # between the request to end and the kill, so that Ctrl-C answers in a second
_LOG_LINES, _LOG_BYTES = 30, 6000

# This process holds the other end of its input, which closes however this process ends.
_WATCHDOG = """
import os, signal, sys
sys.stdin.read()
os.killpg(int(sys.argv[1]), signal.SIGKILL)
"""

# llama.cpp keeps the states of past prompts, up to 8 GiB, and searches and logs them all at each
# request. A probe's are so small that it would keep thousands, and slow down fivefold.
_ENVIRONMENT = {"LLAMA_ARG_CACHE_RAM": "1"}


@dataclass(frozen=True)
class Launched:
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def end_of_log(self) -> str:
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - _LOG_BYTES))
            lines = log.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
        return "The end of its log:\n" + "\n".join(lines) if lines else "Its log is empty."


@contextmanager
def launch(
    command: str, values: Mapping[str, str | Path], start_timeout: float = START_SECONDS
) -> Iterator[Launched]:
    """Run `command`, with no shell, until the block ends. `{port}` and `values` are filled in."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    words = _filled(command, {**values, "port": str(port)})
    with ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
        process = _start(words, log)
        watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(process.pid)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.enter_context(watchdog)
        stack.callback(watchdog.kill)
        stack.callback(_end, process)
        launched = Launched(f"http://127.0.0.1:{port}", process, log)
        _wait(launched, words[0], start_timeout)
        yield launched


def _filled(command: str, values: Mapping[str, str | Path]) -> list[str]:
    """Split first, so that a path with a space stays one word. Other braces, as in JSON, stay."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"the server's command cannot be split into words: {error}") from None
    if "{port}" not in command:
        raise UsageError("the server's command must hold {port}, where losscheck puts a free port")
    for name, value in values.items():
        words = [word.replace(f"{{{name}}}", str(value)) for word in words]
    return words


def _start(words: list[str], log: Path) -> subprocess.Popen[bytes]:
    try:
        with log.open("ab") as sink:
            return subprocess.Popen(
                words,
                env={**_ENVIRONMENT, **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                start_new_session=True,
            )
    except OSError as error:
        hint = " No shell runs it: set a variable with `env NAME=VALUE ...`." * ("=" in words[0])
        raise UsageError(f"cannot start {words[0]!r}: {error.strerror}.{hint}") from None


def _wait(launched: Launched, program: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with httpx.Client(base_url=launched.url, trust_env=False, timeout=5) as client:
        while (status := launched.process.poll()) is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                # While they load, servers give 503 here. One that has no such page is up too.
                if client.get("/health").status_code != httpx.codes.SERVICE_UNAVAILABLE:
                    return
            time.sleep(0.1)
    what = f"ended with status {status} before it answered"
    if status is None:
        what = f"did not answer at {launched.url} within {seconds:g} s (--start-timeout)"
    raise SubjectError(f"the server {program!r} {what}. {launched.end_of_log()}")


def _end(process: subprocess.Popen[bytes]) -> None:
    """End its whole group: engines start workers of their own."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
