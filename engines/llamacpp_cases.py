"""llama.cpp's real server, as engines/llamacpp.sh installs it, and the runs that we put it to."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import httpx

from losscheck.auditing import audit
from losscheck.diagnosis.plan import DiagnoseOptions
from losscheck.diagnosis.run import diagnose
from losscheck.models.loading import ModelCopies
from losscheck.report import Report

HOME = Path(__file__).parents[1] / ".engines" / "llamacpp"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DRAFT = "--spec-type draft-simple -md q8.gguf -td 1 --spec-draft-p-min 0 --spec-draft-n-max"
SERVERS = {
    "plain": "-m f32.gguf",
    "speculative": f"-m f32.gguf {_DRAFT} 4",
    "unpermuted": "-m unpermuted.gguf",
    "q8": "-m q8.gguf",
    "q8 with 40 drafts": f"-m q8.gguf {_DRAFT} 40",
}


@contextmanager
def llama_server(name: str) -> Iterator[str]:
    """Yield the URL of a server on loopback, which is stopped afterwards."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --offline -t 1 -c 2048 -np 1 {SERVERS[name]}"
    command, url = [HOME / "env/bin/llama-server", *flags.split()], f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=HOME, stdout=log, stderr=log)
        try:
            if not _comes_up(url, process):
                log.seek(0)
                raise RuntimeError(f"llama-server did not start:\n{log.read()[-2000:]}")
            yield url
        finally:
            process.kill()
            process.wait()


def _comes_up(url: str, process: subprocess.Popen) -> bool:
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            if httpx.get(f"{url}/health", trust_env=False).status_code == 200:
                return True
        time.sleep(0.2)
    return False


@cache
def model() -> ModelCopies:
    return ModelCopies(MODEL, "cpu")


def audited(name: str, **options: Any) -> Report:
    with llama_server(name) as url:
        return audit(url, **{"model": model()} | options)


def diagnosed(**options: Any) -> Report:
    """Q8_0 with 40 drafts against Q8_0 with none."""
    with llama_server("q8") as baseline, llama_server("q8 with 40 drafts") as candidate:
        return diagnose(
            DiagnoseOptions(baseline=baseline, candidate=candidate, **options), lambda *_: None
        )
