"""The shapes of servers' replies, as far as losscheck reads them."""

import math
from typing import Any

from pydantic import AliasChoices, BaseModel, Field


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
        default=None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )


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
    stop_reason: int | str | None = Field(
        default=None, validation_alias=AliasChoices("stop_reason", "matched_stop")
    )


class Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Timings(BaseModel):
    draft_n: int | None = None


class Reply(BaseModel):
    """A reply of the completions or the chat route."""

    choices: list[Choice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[int, Ranked] | None] | None = None
    timings: Timings | None = None  # llama.cpp
    sglext: dict[str, Any] | None = None  # SGLang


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
            timings = Timings(draft_n=timings.draft_n or 0)  # it leaves out a count of 0
        return Reply(choices=[choice], usage=usage, timings=timings)
