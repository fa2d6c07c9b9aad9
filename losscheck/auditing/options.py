"""What an audit was asked to do, and what it has found so far."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from losscheck.errors import UsageError
from losscheck.judges.judge import SampledJudge
from losscheck.judges.logprobs.values import CONVENTIONS
from losscheck.judges.options import Options
from losscheck.judges.rounding import Precision
from losscheck.keywords import given
from losscheck.models.compat import has_router
from losscheck.models.devices import dtype_name, resolve_device, resolve_dtype
from losscheck.models.loading import Loading, ModelCopies, copies_of
from losscheck.models.padding import padded_alike
from losscheck.settings import SETTING_NAMES
from losscheck.subjects.prompts import gather_prompts
from losscheck.subjects.server import ServerOptions
from losscheck.transcript import Generation
from losscheck.transcript.batches import field_names
from losscheck.transcript.file import tidy_settings

# The parts of alpha. They add up to 1, and a part that does not run leaves its share unspent.
SHARES = {
    "tokens": 0.4,
    "tokens after losses": 0.1,
    "no seed": 0.05,
    "greedy": 0.15,
    "serving": 0.15,
    "trials": 0.05,
    "seeds": 0.05,
    "baseline": 0.05,
}


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    model: Any = None  # a hub name, a folder, a `transformers` model or a ModelPair
    draft: Any = None
    tokenizer: Any = None  # for a model that is in memory
    revision: str | None = None
    adapter: str | Path | None = None
    trust_remote_code: bool = False
    max_memory: int | str | None = None
    baseline: Any = None  # a source
    dtype: str | torch.dtype | None = None
    logit_tolerance: float | None = None
    convention: str = "auto"  # when the subject claims to take its logprobs
    prompt: str | Sequence[str] = ()  # put in front of `prompts`
    prompts: Sequence[str] = ()  # may be given as a file's name
    chat: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    max_new_tokens: int | None = None
    max_tokens: int = 8000  # about four times what a pass takes
    fill_budget: bool = False  # draw all of `max_tokens`, also once the verdict is settled
    max_context: int = 8192
    stress: bool = True  # whether a server is sent the serving scenarios too
    record: str | Path | None = None
    resume: bool = False
    resend: str | Path | None = None
    concurrency: int | None = None  # the user's limit, if there is one
    served_model: str | None = None
    api_key_env: str | None = None
    timeout: float | None = None
    server: ServerOptions = field(default_factory=ServerOptions)  # takes in the four above
    seed: int = 0
    alpha: float = 1e-6
    resolution: float | None = None
    device: Any = "auto"
    strict: bool = False
    progress: Callable[[str, int, int | None], None] = lambda *_: None
    field: Any = ()  # a file's names for fields, under ours; may be given as OURS=THEIRS

    def __post_init__(self) -> None:
        Options(seed=self.seed, alpha=self.alpha, resolution=self.resolution)
        resolve_device(self.device)
        Precision.of(self.dtype, self.logit_tolerance)
        for name in ("max_new_tokens", "max_tokens", "max_context"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"{name} must be 1 or more, not {value}")
        if unknown := self.settings.keys() - {*SETTING_NAMES, "order"}:
            known = ", ".join((*SETTING_NAMES, "order"))
            raise UsageError(f"unknown setting {min(unknown)!r}; known: {known}")
        object.__setattr__(self, "settings", tidy_settings(self.settings))
        object.__setattr__(self, "field", field_names(self.field))
        if self.convention not in (known_conventions := ("auto", *CONVENTIONS)):
            listed = ", ".join(known_conventions)
            raise UsageError(f"unknown convention {self.convention!r}; known: {listed}")
        if not self.model and (self.draft or self.convention != "auto"):
            raise UsageError(f"--{'draft' if self.draft else 'convention'} needs --model")
        _ = self.loading  # refuses a bad size before any work
        if self.resume and not self.record:
            raise UsageError("--resume needs --record FILE")
        object.__setattr__(self, "prompts", gather_prompts(self.prompt, self.prompts))
        object.__setattr__(self, "prompt", ())
        if self.resend and (self.prompts or self.settings or self.max_new_tokens):
            raise UsageError("--resend takes the prompts, settings and lengths from its file")
        for_server = {
            "concurrency": self.concurrency,
            "model": self.served_model,
            "key_variable": self.api_key_env,
            "timeout": self.timeout,
        }
        object.__setattr__(self, "server", replace(self.server, **given(for_server)))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "AuditOptions":
        known = [item.name for item in fields(cls)]
        if unknown := keywords.keys() - set(known):
            raise UsageError(f"unknown option {min(unknown)!r}; audit takes {', '.join(known)}")
        return cls(**keywords)

    @cached_property
    def loading(self) -> Loading:
        return Loading.of(
            self.model,
            self.device,
            [self.dtype],
            revision=self.revision,
            adapter=self.adapter,
            trust_remote_code=self.trust_remote_code,
            max_memory=self.max_memory,
        )

    @cached_property
    def target(self) -> ModelCopies | None:
        return copies_of(self.model, self.device, self.tokenizer, self.loading)

    @cached_property
    def drafter(self) -> ModelCopies | None:
        loading = self.target.loading if self.target else self.loading
        draft = copies_of(self.draft, self.device, self.tokenizer, loading.for_draft())
        if draft and self.target and not padded_alike(draft.vocabulary, self.target.vocabulary):
            raise UsageError(f"the draft {draft.name} has another vocabulary than the target")
        return draft

    @property
    def path_tolerance(self) -> float:
        return Precision.of(self.dtype, self.logit_tolerance).unmeasured

    @property
    def router(self) -> bool:
        return self.target is not None and has_router(self.target.config)

    @property
    def folder(self) -> Path | None:
        """Where to save requests for `resend`: beside the recording."""
        return Path(self.record).parent if self.record else None

    def share(self, part: str) -> float:
        return self.alpha * SHARES[part]

    def judge(self, logit_tolerance: float | None, shard: tuple[int, int]) -> SampledJudge:
        tolerance = self.logit_tolerance if logit_tolerance is None else logit_tolerance
        dtype, target = resolve_dtype(self.dtype or "bfloat16"), self.target
        return SampledJudge(
            target=target.precise if target else None,
            low_precision=target.at(dtype) if target and tolerance is None else None,
            draft=self.drafter.precise if self.drafter else None,
            options=Options(
                alpha=self.share("tokens"), dtype=self.dtype, resolution=self.resolution
            ),
            logit_tolerance=tolerance,
            order=self.settings.get("order", "auto"),
            convention=self.convention,
            shard=shard,
            tokenizer=target.tokenizer if target else None,
        )

    def log_chance(self, generation: Generation) -> float:
        """The most that the model gives to an output; 0 without a model."""
        return self.judge(None, (0, 1)).log_chance(generation) if self.target else 0.0

    def described(self) -> dict[str, Any]:
        """The options as they go into a report."""
        plain: tuple[str, ...]
        plain = ("logit_tolerance", "max_new_tokens", "max_tokens", "seed", "alpha", "resolution")
        plain += ("max_context", "stress")
        return {name: getattr(self, name) for name in plain} | {
            "model": self.target and self.target.name,
            "draft": self.drafter and self.drafter.name,
            "dtype": dtype_name(resolve_dtype(self.dtype)) if self.dtype else None,
            "device": str(self.device),
            "settings": {name: str(value) for name, value in self.settings.items()},
            **self.loading.flags(),
        }
