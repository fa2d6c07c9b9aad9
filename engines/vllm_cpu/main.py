"""vLLM's command line, on the build of build.py, less the faults that VLLM_FAULTS does not name."""

import gc
import multiprocessing
import os
import sys
from unittest.mock import MagicMock

import torch
from repairs import repair_all_but

# What `serve` needs on this build. Each is added unless the command has it.
SERVE_DEFAULTS = {
    "--host": ["127.0.0.1"],
    "--enforce-eager": [],
    "--distributed-executor-backend": ["uni"],
    "--kv-cache-memory-bytes": ["300000000"],
    "--max-num-seqs": ["64"],
    "--max-num-batched-tokens": ["512"],
}


def choose_avx2() -> None:
    """On a newer processor vLLM would ask for kernels that were not compiled."""
    for feature in ("avx512", "avx512_bf16", "amx_tile", "amx_fp16"):
        setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)


def do_without_torchvision() -> None:
    """Qwen3.5's text model imports image code. PyPI has no torchvision for torch's CPU build."""
    sys.modules["torchvision.transforms.v2"] = MagicMock()


def import_once() -> None:
    """Spare the two new interpreters that vLLM starts: for the engine, and to inspect a model."""
    from vllm.model_executor.models import registry
    from vllm.v1.engine import utils

    utils.get_mp_context = lambda: multiprocessing.get_context("fork")
    registry._run_in_subprocess = lambda inspect: inspect()


def with_defaults(arguments: list[str]) -> list[str]:
    given = {argument.split("=")[0].replace("_", "-") for argument in arguments}
    missing = [[flag, *value] for flag, value in SERVE_DEFAULTS.items() if flag not in given]
    return sum(missing, arguments) if arguments[:1] == ["serve"] else arguments


def main() -> None:
    gc.disable()  # The imports make millions of objects, and no garbage.
    choose_avx2()
    do_without_torchvision()
    from vllm.entrypoints.cli.main import main as command_line

    repair_all_but(os.environ.get("VLLM_FAULTS", "").replace(",", " ").split())
    import_once()
    gc.freeze()
    gc.enable()
    sys.argv[1:] = with_defaults(sys.argv[1:])
    command_line()


if __name__ == "__main__":
    main()
