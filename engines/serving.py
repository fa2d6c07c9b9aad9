"""Start an installed engine's server for a test or a benchmark."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import httpx

ENGINES = Path(__file__).parents[1] / os.environ.get("LOSSCHECK_ENGINES", ".engines")
START_SECONDS = 300
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # The installs compile nothing, so the first start has to.
}


@contextmanager
def serving(
    command: Callable[[int], Sequence[str | Path]],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    health: str = "/health",
) -> Iterator[str]:
    """Run `command(port)`, yield its URL on loopback, and then end its whole process group."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command(port),
            cwd=cwd,
            env={**os.environ, **ENVIRONMENT, **(env or {})},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            if not _comes_up(url + health, process):
                log.seek(0)
                raise RuntimeError(f"{command(port)[0]} did not start:\n{log.read()[-4000:]}")
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _comes_up(url: str, process: subprocess.Popen) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            if httpx.get(url, trust_env=False).status_code == 200:
                return True
        time.sleep(0.2)
    return False


@contextmanager
def ollama_server(gguf: str | Path, name: str = "target", **env: str) -> Iterator[str]:
    """Ollama, holding this one model under `name`. `env` takes OLLAMA_NUM_PARALLEL and the like."""
    program = ENGINES / "ollama/env/bin/ollama"
    with tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_NO_CLOUD": "1", **env}
        modelfile = Path(home, "Modelfile")
        modelfile.write_text(f'FROM "{Path(gguf).resolve()}"\nPARAMETER num_thread 1\n')
        with serving(
            lambda port: ["env", f"OLLAMA_HOST=127.0.0.1:{port}", program, "serve"],
            env=env,
            health="/api/version",
        ) as url:
            create = [program, "create", name, "--file", modelfile]
            made = subprocess.run(create, env={**env, "OLLAMA_HOST": url}, capture_output=True)
            if made.returncode:
                raise RuntimeError(f"Ollama did not take {gguf}: {made.stderr[-400:]!r}")
            yield url


def mlx_lm_server(model: str | Path, *flags: str | Path) -> AbstractContextManager[str]:
    command = [ENGINES / "mlx-lm/env/bin/mlx_lm.server", "--host", "127.0.0.1", "--model", model]
    return serving(lambda port: [*command, *flags, "--port", str(port)])


def transformers_server(model: str | Path, *flags: str) -> AbstractContextManager[str]:
    python = ENGINES / "transformers-serve/env/bin/python"
    command = [python, "-m", "transformers.cli.transformers", "serve", model, "--host", "127.0.0.1"]
    return serving(lambda port: [*command, "--device", "cpu", *flags, "--port", str(port)])
