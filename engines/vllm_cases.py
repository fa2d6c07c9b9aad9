"""vLLM's real server, as engines/vllm_server.sh builds it."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from engines.serving import ENGINES, serving

VLLM = ENGINES / "vllm-server" / "bin" / "vllm"


def speculation(method: str, **fields: str | int | Path) -> list[str]:
    """The flags for three drafts a step."""
    config = {"method": method, "num_speculative_tokens": 3, **fields}
    return ["--speculative-config", json.dumps(config, default=str)]


def vllm_server(
    model: str | Path, *flags: str, dtype: str = "float32", faults: Sequence[str] = ()
) -> AbstractContextManager[str]:
    """`faults` are put back, by their names in engines/vllm_cpu/repairs.py."""
    command = [VLLM, "serve", model, "--dtype", dtype, "--enable-prompt-tokens-details", *flags]
    return serving(
        lambda port: [*command, "--port", str(port)], env={"VLLM_FAULTS": ",".join(faults)}
    )
