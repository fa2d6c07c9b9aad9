"""`losscheck.diagnose`: the command's flags as keywords."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from losscheck.diagnosis import run
from losscheck.diagnosis.plan import DiagnoseOptions
from losscheck.errors import UsageError
from losscheck.judges.options import Options
from losscheck.keywords import Progress, names_its_keywords
from losscheck.models.devices import resolve_dtype
from losscheck.models.loading import Loading
from losscheck.report import Report
from losscheck.subjects.prompts import gather_prompts
from losscheck.subjects.server import ServerOptions

Numbers = int | str | Sequence[int]  # a string lists them with commas, as the flag does


@names_its_keywords
def diagnose(
    *,
    baseline: Any = None,
    candidate: Any = None,
    control: Any = None,
    model: Any = None,
    draft: Any = None,
    tokenizer: Any = None,
    revision: str | None = None,
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
    max_memory: int | str | None = None,
    prompt: str | Sequence[str] | None = None,
    prompts: str | Path | Sequence[str] | None = None,
    chat: bool = False,
    dtype: str | torch.dtype | Sequence[str | torch.dtype] | None = None,
    logit_tolerance: float | None = None,
    batch_sizes: Numbers = 1,
    max_new_tokens: int | None = None,
    num_draft_tokens: int = 4,
    explain: int = 1,
    layers: bool = False,
    save_baseline: str | Path | None = None,
    save_candidate: str | Path | None = None,
    record_only: bool = False,
    resume: bool = False,
    concurrency: Numbers = 1,
    served_model: str | None = None,
    api_key_env: str | None = None,
    timeout: float = 120.0,
    device: str | torch.device = "auto",
    seed: int = 0,
    alpha: float = 1e-6,
    strict: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Find where two greedy outputs part, and say why: tie, rounding, fault or unknown.

    Each side is anything that `losscheck diagnose` takes, a decoder function, a `transformers`
    model or a `vllm.LLM`. `model` and `draft` may be in memory, with `tokenizer` to read prompts.
    """
    first, second = (Path(path) if path else None for path in (save_baseline, save_candidate))
    dtypes = [] if dtype is None else [resolve_dtype(name) for name in _listed(dtype)]
    loading = Loading.of(
        model,
        device,
        dtypes,
        revision=revision,
        adapter=adapter,
        trust_remote_code=trust_remote_code,
        max_memory=max_memory,
    )
    plan = DiagnoseOptions(
        baseline=baseline,
        candidate=candidate,
        control=control,
        prompts=gather_prompts(() if prompt is None else prompt, prompts or ()),
        model=model,
        draft=draft,
        tokenizer=tokenizer,
        loading=loading,
        dtypes=dtypes,
        logit_tolerance=logit_tolerance,
        batch_sizes=_numbers("--batch-sizes", batch_sizes),
        concurrency=_numbers("--concurrency", concurrency),
        max_new_tokens=max_new_tokens,
        num_draft_tokens=num_draft_tokens,
        chat=chat,
        explain=explain,
        layers=layers,
        saves=(first, second),
        resume=resume,
        record_only=record_only,
        server=ServerOptions(
            model=served_model, key_variable=api_key_env, timeout=timeout, chat=chat
        ),
        options=Options(seed=seed, alpha=alpha, device=device, strict=strict),
    )
    return run.diagnose(plan, progress or (lambda *_: None))


def _listed(value: Any) -> Sequence[Any]:
    if isinstance(value, str):
        return value.split(",")
    return value if isinstance(value, Sequence) else [value]


def _numbers(flag: str, listed: Numbers) -> list[int]:
    try:
        numbers = [int(str(number)) for number in _listed(listed)]
    except ValueError:
        numbers = []
    if not numbers:
        raise UsageError(f"{flag} takes whole numbers and commas, not {listed!r}")
    return list(dict.fromkeys(numbers))
