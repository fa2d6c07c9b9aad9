"""One line of a transcript."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Generation(BaseModel):
    """What a subject produced for one prompt. Text may stand in for either list of ids."""

    model_config = ConfigDict(frozen=True, extra="ignore", ser_json_inf_nan="constants")

    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    prompt: str | None = None
    text: str | None = None
    settings: dict[str, Any] = {}  # those of `Settings`, `max_new_tokens` and `seed`
    logprobs: list[float | None] | None = None
    top_logprobs: list[dict[int, float] | None] | None = None  # by id, in the order reported
    ranks: list[int | None] | None = None
    prompt_logprobs: list[float | None] | None = None  # one for each prompt token
    token_bytes: list[list[int] | None] | None = None
    finish_reason: str | None = None
    retokenised: bool = False  # the ids come from the text, not from the subject
