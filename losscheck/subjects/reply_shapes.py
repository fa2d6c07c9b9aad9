"""The shapes of servers' replies, as far as losscheck reads them."""

import math
import re
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

# mlx-lm's own version, that of MLX, and the platform.
MLX_FINGERPRINT = re.compile(r"(\d[\w.]*)-\d\S*?-(macOS|Darwin|Linux|Windows)")
_MODEL_AT_REVISION = re.compile(r".+@(main|[0-9a-f]{40})")  # as `transformers serve` names it


class Entry(BaseModel):
    """A token in the chat shape of logprobs, which llama.cpp uses on every route."""

    id: int | None = Field(default=None, validation_alias=AliasChoices("id", "token_id"))
    token: str = ""
    bytes: list[int] | None = None
    logprob: float | None = None
    prob: float | None = None  # llama.cpp, with `post_sampling_probs`
    top: "list[Entry] | None" = Field(
        default=None, validation_alias=AliasChoices("top_logprobs", "top_probs")
    )

    @property
    def value(self) -> float | None:
        if self.prob is None:
            return self.logprob
        return math.log(self.prob) if self.prob > 0 else -math.inf


class Logprobs(BaseModel):
    """The chat shape fills `content`; the legacy shape fills the rest."""

    content: list[Entry] | None = None
    tokens: list[str | int] | None = None
    token_ids: list[int] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class Ranked(BaseModel):
    logprob: float
    rank: int | None = None


class Message(BaseModel):
    content: str | None = None
    reasoning: str | None = Field(
        default=None, validation_alias=AliasChoices("reasoning", "thinking")
    )
    reasoning_content: str | None = None


class Choice(BaseModel):
    index: int = 0
    text: str | None = None
    message: Message | None = Field(default=None, validation_alias=AliasChoices("message", "delta"))
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = Field(
        default=None, validation_alias=AliasChoices("token_ids", "response_token_ids")
    )
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[int, Ranked] | None] | None = None
    stop_reason: int | str | None = None  # vLLM: the stop token or string
    matched_stop: Any = None  # SGLang


class PromptDetails(BaseModel):
    cached_tokens: int | None = None


class Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class Timings(BaseModel):
    draft_n: int | None = None
    draft_n_accepted: int | None = None
    cache_n: int | None = None


class Reply(BaseModel):
    """A reply of the completions or the chat route."""

    choices: list[Choice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[int, Ranked] | None] | None = None
    timings: Timings | None = None  # llama.cpp
    sglext: dict[str, Any] | None = None  # SGLang
    metrics: Any = None  # vLLM
    kv_transfer_params: Any = None  # vLLM
    model: Any = None
    system_fingerprint: Any = None

    @property
    def engine(self) -> str | None:
        """The engine that sent it, where the reply shows that."""
        mark = str(self.system_fingerprint)
        signs = {
            "ollama": mark == "fp_ollama",
            "llama.cpp": self.timings is not None,
            "vllm": mark.startswith("vllm") or "kv_transfer_params" in self.model_fields_set,
            "sglang": self.sglext
            or any("matched_stop" in c.model_fields_set for c in self.choices),
            "mlx-lm": MLX_FINGERPRINT.match(mark),
            "transformers": _MODEL_AT_REVISION.fullmatch(str(self.model)),
        }
        return next((name for name, seen in signs.items() if seen), None)


class NativeReply(BaseModel):
    """A reply of llama.cpp's own /completion route."""

    content: str
    tokens: list[int] | None = None
    completion_probabilities: list[Entry] | None = None
    prompt: Any = None
    generation_settings: dict[str, Any] = {}
    stop_type: str | None = None
    tokens_evaluated: int | None = None
    tokens_predicted: int | None = None
    timings: Timings | None = None

    def as_reply(self) -> Reply:
        entries = self.completion_probabilities
        reasons = {"limit": "length", "eos": "stop", "word": "stop"}
        choice = Choice(
            text=self.content,
            token_ids=self.tokens or None,
            logprobs=None if entries is None else Logprobs(content=entries),
            finish_reason=reasons.get(self.stop_type or ""),
        )
        usage = Usage(prompt_tokens=self.tokens_evaluated, completion_tokens=self.tokens_predicted)
        timings = self.timings or Timings()
        if self.generation_settings.get("speculative.types", "none") != "none":
            timings.draft_n = timings.draft_n or 0  # it leaves out a count of 0
        return Reply(choices=[choice], usage=usage, timings=timings)


class OllamaReply(BaseModel):
    """A reply of Ollama's own /api/generate or /api/chat."""

    done: bool
    done_reason: str | None = None
    response: str | None = None
    thinking: str | None = None
    message: Message | None = None
    logprobs: list[Entry] | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None

    def as_reply(self) -> Reply:
        if not self.done or self.done_reason in ("load", "unload"):
            raise ValueError("the reply ends before its output does")
        if self.response is None and self.message is None:
            raise ValueError("field response is missing")
        choice = Choice(
            message=self.message or Message(content=self.response, reasoning=self.thinking),
            logprobs=Logprobs(content=self.logprobs),
            finish_reason=self.done_reason,
        )
        usage = Usage(prompt_tokens=self.prompt_eval_count, completion_tokens=self.eval_count)
        return Reply(choices=[choice], usage=usage, system_fingerprint="fp_ollama")
