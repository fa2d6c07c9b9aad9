"""Start an installed engine's server for a test or a benchmark: on loopback, with one thread.

A command is what `losscheck check --serve` takes, and by default it serves a probe's target.
"""

import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from losscheck.subjects.launch import launch

ENGINES = Path(__file__).parents[1] / os.environ.get("LOSSCHECK_ENGINES", ".engines")
START_SECONDS = 300
_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # The installs compile nothing, so the first start has to.
}
_ADDRESS = ("--host", "127.0.0.1", "--port", "{port}")

Word = str | Path


def _command(program: str, *words: Word, **environment: str) -> str:
    variables = (f"{name}={value}" for name, value in (_ENVIRONMENT | environment).items())
    return shlex.join(["env", *variables, *map(str, (ENGINES / program, *words))])


@contextmanager
def serving(command: str, **paths: Word) -> Iterator[str]:
    """Yield the server's URL, and then end it. `paths` fill `{target}` and the like."""
    with launch(command, paths, START_SECONDS) as launched:
        yield launched.url


def vllm_command(
    *flags: Word, model: Word = "{target}", dtype: str = "float32", faults: Sequence[str] = ()
) -> str:
    """`faults` are put back, by their names in vllm_cpu/repairs.py."""
    words = ("serve", model, *_ADDRESS, "--dtype", dtype, "--enable-prompt-tokens-details", *flags)
    return _command("vllm-server/bin/vllm", *words, VLLM_FAULTS=",".join(faults))


def vllm_speculation(method: str, **fields: Word | int) -> list[str]:
    """The flags for three drafts a step."""
    config = {"method": method, "num_speculative_tokens": 3, **fields}
    return ["--speculative-config", json.dumps(config, default=str)]


def llamacpp_command(*flags: Word, model: Word = "{target_gguf}") -> str:
    words = ("-m", model, *_ADDRESS, "--offline", "-t", "1", *flags)
    return _command("llamacpp/env/bin/llama-server", *words)


def mlx_lm_command(*flags: Word, model: Word = "{target}") -> str:
    return _command("mlx-lm/env/bin/mlx_lm.server", "--model", model, *_ADDRESS, *flags)


def mlx_lm_server(model: Word, *flags: Word) -> AbstractContextManager[str]:
    return serving(mlx_lm_command(*flags, model=model))


def transformers_server(model: Word, *flags: Word) -> AbstractContextManager[str]:
    words = ("-m", "transformers.cli.transformers", "serve", model, *_ADDRESS, "--device", "cpu")
    return serving(_command("transformers-serve/env/bin/python", *words, *flags))


@contextmanager
def ollama_server(gguf: Word, *modelfile: str, **environment: str) -> Iterator[str]:
    """Ollama, holding this one model as `target`. `modelfile` has more lines for its Modelfile."""
    program = "ollama/env/bin/ollama"
    with tempfile.TemporaryDirectory() as home:
        own = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_NO_CLOUD": "1"}
        file = Path(home, "Modelfile")
        lines = (f'FROM "{Path(gguf).resolve()}"', "PARAMETER num_thread 1", *modelfile)
        file.write_text("\n".join(lines))
        serve = _command(program, "serve", OLLAMA_HOST="127.0.0.1:{port}", **own, **environment)
        with serving(serve) as url:
            create = _command(program, "create", "target", "--file", file, OLLAMA_HOST=url, **own)
            made = subprocess.run(shlex.split(create), capture_output=True)
            if made.returncode:
                raise RuntimeError(f"Ollama did not take {gguf}: {made.stderr[-400:]!r}")
            yield url
