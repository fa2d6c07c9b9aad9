"""The whole server suite on real engines: its time, and the faintest fault that it must find."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import losscheck
from benchmarks.common import table, write_report
from engines.serving import llamacpp_command, serving, vllm_command
from losscheck.serving import running
from losscheck.subjects import dialects

ENGINES = {"vLLM 0.32.0": vllm_command(), "llama.cpp 9222": llamacpp_command("-c", "8192")}
ERROR = 1.03


@contextmanager
def judging_time() -> Iterator[list[float]]:
    spent = [0.0]
    judge: Callable = running.judge

    def timed(*args: object) -> object:
        started = time.perf_counter()
        try:
            return judge(*args)
        finally:
            spent[0] += time.perf_counter() - started

    with mock.patch.object(running, "judge", timed):
        yield spent


@contextmanager
def too_warm() -> Iterator[None]:
    """The server is sent a temperature that is `ERROR` times the one that is judged."""
    body_for = dialects.body_for

    def warmer(request: losscheck.Request, *args: object) -> object:
        settings = replace(request.settings, temperature=request.settings.temperature * ERROR)
        return body_for(replace(request, settings=settings), *args)

    with mock.patch.object(dialects, "body_for", warmer):
        yield


def measure(command: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        probe = losscheck.write_probe(folder)
        with serving(command, **probe.paths) as url:
            with judging_time() as judging:
                report = losscheck.check_server(url, probe=folder)
            seconds = time.perf_counter() - started
            with too_warm():
                warm = losscheck.check_server(url, probe=folder, only="all[plain]")
    tokens = sum(each.tokens for each in report.coverage)
    failed = next((each for each in warm.findings if each.verdict == "fail"), None)
    found = f"fail: {failed.cause}" if failed else warm.verdict
    return [report.verdict, f"{tokens:,}", f"{seconds:.0f}", f"{judging[0] / seconds:.0%}", found]


def main() -> None:
    load = os.getloadavg()[0]
    rows = []
    for name, command in ENGINES.items():
        rows.append([name, *measure(command)])
        print(rows[-1], flush=True)
    columns = ["Engine", "Verdict", "Tokens judged", "Seconds", "Judging", "Temperature 3% off"]
    write_report(
        "server-speed",
        "The server suite on real engines",
        "The whole suite at its defaults, on the attention probe, without speculation. Each engine "
        "has one thread. The time includes writing the probe and starting the server. The target "
        "is 300,000 tokens in 300 seconds, with judging under a third of that.",
        table(columns, rows),
        f"For the last column the server is sent each temperature times {ERROR}, and only the "
        f"scenario `plain` runs. Each figure is from one run, begun at a load of {load:.1f}.",
    )


if __name__ == "__main__":
    main()
