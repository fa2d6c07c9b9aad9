"""llama.cpp's real server, as engines/llamacpp.sh installs it, and the runs that we put it to."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from engines.serving import ENGINES, llamacpp_command, serving
from losscheck.auditing import audit
from losscheck.diagnosis.plan import DiagnoseOptions
from losscheck.diagnosis.run import diagnose
from losscheck.models.loading import ModelCopies
from losscheck.report import Report

HOME = ENGINES / "llamacpp"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DRAFT = "--spec-type draft-simple -md q8.gguf -td 1 --spec-draft-p-min 0 --spec-draft-n-max"
SERVERS = {
    "plain": "-m f32.gguf",
    "speculative": f"-m f32.gguf {_DRAFT} 4",
    "unpermuted": "-m unpermuted.gguf",
    "q8": "-m q8.gguf",
    "q8 with 40 drafts": f"-m q8.gguf {_DRAFT} 40",
}


def llama_server(name: str) -> AbstractContextManager[str]:
    _, model, *flags = (HOME / w if w.endswith(".gguf") else w for w in SERVERS[name].split())
    return serving(llamacpp_command("-c", "2048", "-np", "1", *flags, model=model))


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
