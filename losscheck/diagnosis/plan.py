"""What `diagnose` is asked to do, and the requests that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from losscheck.errors import UsageError
from losscheck.judges.greedy.outputs import completed, greedy_settings, has_prompt
from losscheck.judges.options import Options
from losscheck.models.loading import Loading, ModelCopies, encode_prompt, require_fit
from losscheck.settings import Settings
from losscheck.subjects.local import is_local
from losscheck.subjects.prompts import built_in_prompts
from losscheck.subjects.server import ServerOptions
from losscheck.subjects.source import ALTERNATIVES, Request
from losscheck.transcript import Generation

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BUDGET = 64

_MOST_NEW_TOKENS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class DiagnoseOptions:
    baseline: Any = None  # a source, as are the next two
    candidate: Any = None
    control: Any = None  # a second run of plain decoding, where there is no model
    prompts: Sequence[str] = ()
    model: Any = None  # a hub name, a folder or a `transformers` model
    draft: Any = None
    tokenizer: Any = None  # for a model that is in memory
    loading: Loading = field(default_factory=Loading)
    dtypes: Sequence[torch.dtype] = ()
    logit_tolerance: float | None = None
    batch_sizes: Sequence[int] = (1,)
    concurrency: Sequence[int] = (1,)
    max_new_tokens: int | None = None
    num_draft_tokens: int = 4
    chat: bool = False
    explain: int = 1  # so many harmless divergences are reproduced
    layers: bool = False
    saves: tuple[Path | None, Path | None] = (None, None)
    resume: bool = False
    record_only: bool = False
    server: ServerOptions = field(default_factory=ServerOptions)
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        counts = {
            "--batch-sizes": self.batch_sizes,
            "--concurrency": self.concurrency,
            "--num-draft-tokens": [self.num_draft_tokens],
            "--max-new-tokens": [] if self.max_new_tokens is None else [self.max_new_tokens],
        }
        for flag, values in counts.items():
            most = _MOST_NEW_TOKENS if flag == "--max-new-tokens" else 1024
            if not all(1 <= value <= most for value in values):
                raise UsageError(f"{flag} must be from 1 to {most:,}")
        if self.explain < 0:
            raise UsageError("--explain must be 0 or more")
        if not all(prompt.strip() for prompt in self.prompts):
            raise UsageError("a prompt is empty")
        if self.record_only and not any(self.saves):
            raise UsageError("--record-only needs --save-baseline or --save-candidate")
        if all(self.saves) and len({path.resolve() for path in self.saves if path}) == 1:
            raise UsageError("--save-baseline and --save-candidate name the same file")

    @property
    def specs(self) -> tuple[Any, Any]:
        return (
            "plain" if self.baseline is None else self.baseline,
            "reference" if self.candidate is None else self.candidate,
        )

    @property
    def model_names(self) -> tuple[Any, Any]:
        """The target and the draft. The default pair serves only where everything runs here."""
        used = [s for s, save in zip(self.specs, self.saves, strict=True) if save]
        specs = used if self.record_only else self.specs
        here = all(isinstance(spec, str) and is_local(spec) for spec in specs)
        model = DEFAULT_MODEL if self.model is None and here else self.model
        return model, DEFAULT_DRAFT if self.draft is None and model == DEFAULT_MODEL else self.draft


def fresh_requests(plan: DiagnoseOptions, model: ModelCopies | None) -> list[Request]:
    """A greedy request for each prompt."""
    settings = Settings(temperature=0, eos_token_ids=model.eos_token_ids if model else ())
    budget = plan.max_new_tokens or DEFAULT_BUDGET
    requests = []
    prompts = plan.prompts or built_in_prompts(plan.chat, plan.saves if plan.resume else ())
    for index, text in enumerate(prompts):
        ids = None
        if model:
            ids = encode_prompt(model.tokenizer, text, plan.chat)
            require_fit(model.config, ids, [0] * budget, f"prompt {index}")
        requests.append(_request(plan, index, ids, text, settings, budget))
    return requests


def repeated_requests(
    saved: Sequence[Generation], plan: DiagnoseOptions, model: ModelCopies | None
) -> list[Request]:
    """The requests that `saved` answers, for the other side to answer too."""
    requests = []
    for index, given in enumerate(saved):
        if not has_prompt(given):
            raise UsageError(f"the saved output {index} has no prompt; give it with --prompt")
        if given.messages and not (model or plan.chat):
            raise UsageError(f"the saved output {index} answers a chat; pass --chat")
        generation = completed(given, model) if model else given
        tokens, settings = generation.token_ids or [], greedy_settings(generation)
        budget = generation.settings.get("max_new_tokens")
        cut_short = len(tokens) != budget and generation.finish_reason != "length"
        if model and not settings.eos_token_ids and cut_short:
            ignores_eos = not set(tokens[:-1]).isdisjoint(model.eos_token_ids) and budget is None
            settings = replace(settings, eos_token_ids=() if ignores_eos else model.eos_token_ids)
        budget = budget or plan.max_new_tokens or len(tokens) or DEFAULT_BUDGET
        ids, text = generation.prompt_token_ids, generation.prompt or generation.only_message
        if ids is None and text is None:
            raise UsageError(f"the saved output {index} is a conversation, which needs --model")
        if model and ids is not None:
            require_fit(model.config, ids, [0] * budget, f"prompt {index}")
        stop = tuple(generation.settings.get("stop", ()))
        requests.append(
            _request(plan, index, ids, text, replace(settings, order=Settings.order), budget, stop)
        )
    return requests


def with_prompts(saved: Sequence[Generation], plan: DiagnoseOptions, name: str) -> list[Generation]:
    """`saved`, where each output that lacks a prompt gets the one given on the command line."""
    if plan.prompts and len(plan.prompts) != len(saved):
        raise UsageError(
            f"{name} holds {len(saved)} generations, but {len(plan.prompts)} prompts were given"
        )
    found = []
    for index, generation in enumerate(saved):
        text = plan.prompts[index] if plan.prompts else generation.prompt
        if generation.prompt not in (None, text):
            raise UsageError(f"generation {index + 1} of {name} has another prompt than was given")
        if generation.prompt_token_ids is None and generation.messages is None and text:
            messages = [{"role": "user", "content": text}] if plan.chat else None
            generation = generation.model_copy(update={"prompt": text, "messages": messages})
        found.append(generation)
    return found


def _request(
    plan: DiagnoseOptions,
    index: int,
    ids: list[int] | None,
    text: str | None,
    settings: Settings,
    budget: int,
    stop: tuple[str, ...] = (),
) -> Request:
    seed = (plan.options.seed + index) % 2**31
    return Request(
        ids, settings, budget, prompt=text, seed=seed, top_logprobs=ALTERNATIVES, stop=stop
    )
