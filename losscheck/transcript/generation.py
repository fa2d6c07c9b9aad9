"""One line of a transcript."""

from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, model_validator

FORMAT_VERSION = 1

TokenId = Annotated[int, Field(ge=0, lt=2**63)]
Count = Annotated[int, Field(ge=0)]
Byte = Annotated[int, Field(ge=0, le=255)]
Flag = Annotated[int, Field(ge=0, le=1)]
Keyword = Annotated[str, AfterValidator(lambda word: word.strip().lower())]
Mismatch = Literal["entries", "count", "ids"]


class Generation(BaseModel):
    """What a subject produced for one prompt. Text may stand in for either list of ids."""

    model_config = ConfigDict(frozen=True, extra="ignore", ser_json_inf_nan="constants")

    format_version: Annotated[int, Field(ge=1)] = FORMAT_VERSION

    prompt_token_ids: list[TokenId] | None = None
    token_ids: list[TokenId] | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None  # a chat, in place of `prompt`
    text: str | None = None
    reasoning: str | None = None  # what a chat reply keeps apart from its text
    settings: dict[str, Any] = {}  # those of `Settings`, `max_new_tokens`, `seed` and `stop`
    finish_reason: Keyword | None = None

    # One entry for each new token.
    logprobs: list[float | None] | None = None
    top_logprobs: list[dict[TokenId, float] | None] | None = None  # in the order reported
    ranks: list[int | None] | None = None
    token_bytes: list[list[Byte] | None] | None = None
    token_texts: list[str] | None = None  # where the subject named its tokens by text, not by id
    top_logprobs_by_text: list[dict[str, float] | None] | None = None
    # 0 marks a token that the model did not sample, such as a tool's result. It is only context.
    mask: list[Flag] | None = Field(
        default=None, validation_alias=AliasChoices("mask", "response_mask", "loss_mask")
    )
    trainer_logprobs: list[float | None] | None = Field(
        default=None, validation_alias=AliasChoices("trainer_logprobs", "old_log_probs")
    )

    # One entry for each prompt token.
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[TokenId, float] | None] | None = None
    prompt_ranks: list[int | None] | None = None

    # How far the ids can be trusted.
    retokenised: bool = False  # some ids come from the text, not from the subject
    prompt_retokenised: bool = False  # the prompt's ids are among them
    exact_tokens: Count | None = None  # of a retokenised output, this many lead with their own ids
    prompt_token_count: Count | None = None  # as the subject counted them
    # Why tokens that came with the text were dropped: the logprob entries name other tokens,
    # or are not one for each token, or the ids spell another text.
    mismatch: Mismatch | None = None
    defaults_of: str | None = None  # the engine whose defaults stand for settings left out

    # What happened on the way.
    drafted: Count | None = None  # draft tokens, where the subject claims to speculate
    accepted: Count | None = None  # of those
    cached_tokens: Count | None = None  # prompt tokens that the prefix cache served
    redraws: Count = 0  # attempts that failed after the subject may have begun to generate
    failure: str | None = None  # why there is no output at all
    refused: str | None = None  # the field that the server turned down, or "context length"
    request_key: str | None = None  # matches the line to its request when a recording is resumed

    @model_validator(mode="after")
    def _columns_pair_off(self) -> Self:
        """Elsewhere a wrong count is the subject's fault. Here it leaves each entry in doubt."""
        if self.mask is None and self.trainer_logprobs is None:
            return self
        names = ("token_ids", "logprobs", "trainer_logprobs", "mask")
        sizes = {name: len(each) for name in names if (each := getattr(self, name)) is not None}
        if len(set(sizes.values())) > 1:
            raise ValueError(describe_unequal(sizes))
        return self

    @property
    def masked(self) -> bool:
        """Whether some of its tokens were not sampled."""
        return self.mask is not None and 0 in self.mask

    def is_sampled(self, index: int) -> bool:
        return not self.mask or index >= len(self.mask) or bool(self.mask[index])

    def turns(self) -> list[range]:
        """Each run of sampled tokens."""
        if self.mask is None:
            return [range(len(self.token_ids or ()))]
        turns, start = [], 0
        for sampled, run in groupby(self.mask):
            stop = start + sum(1 for _ in run)
            turns += [range(start, stop)] * sampled
            start = stop
        return turns

    def as_evidence(self) -> "Generation":
        """Without the values at masked tokens, and without the masked tokens that end it."""
        if not (self.mask and self.masked):
            return self
        kept = self.head(max((turn.stop for turn in self.turns()), default=0))
        blanked = {
            name: [value if flag else None for value, flag in zip(values, self.mask, strict=False)]
            for name in _VALUES
            if (values := getattr(kept, name))
        }
        return kept.model_copy(update=blanked)

    @property
    def output_is_exact(self) -> bool:
        """Whether `token_ids` is all of the output, and the subject's own."""
        guessed = self.exact_tokens is not None or self.retokenised > self.prompt_retokenised
        return self.token_ids is not None and not guessed

    @property
    def only_message(self) -> str | None:
        """The text of a chat that has just one message."""
        messages = self.messages or []
        content = messages[0].get("content") if len(messages) == 1 else None
        return content if isinstance(content, str) else None

    def head(self, count: int) -> "Generation":
        """The first `count` new tokens, without what describes the whole output."""
        kept = {name: value[:count] for name in PER_TOKEN if (value := getattr(self, name))}
        return self.model_copy(update=kept | dict.fromkeys(("text", "reasoning", "finish_reason")))

    def without_start(self, *, prompt: int = 0, output: int = 0) -> "Generation":
        """Without that many first tokens of each. A list that never covered them stays whole."""
        kept: dict[str, Any] = {}
        for names, count in ((PER_PROMPT_TOKEN, prompt), (PER_TOKEN, output)):
            lists = {name: getattr(self, name) or () for name in names}
            size = len(lists[names[0]])
            kept |= {name: each[count:] for name, each in lists.items() if 0 < len(each) == size}
        return self.model_copy(update=kept)

    def text_alone(self, mismatch: Mismatch) -> "Generation":
        """Without its tokens, which cannot be trusted."""
        return self.model_copy(update=dict.fromkeys(PER_TOKEN) | {"mismatch": mismatch})

    def plus(self, token: int) -> "Generation":
        """With one more token, of which nothing else is known."""
        lists = {name: [*value, None] for name in PER_TOKEN if (value := getattr(self, name))}
        unknown = {"token_texts": None, "token_bytes": self.token_bytes and [*self.token_bytes, []]}
        lists["mask"] = self.mask and [*self.mask, 1]  # type: ignore[assignment]
        return self.model_copy(
            update=lists | unknown | {"token_ids": [*(self.token_ids or ()), token]}
        )


def describe_unequal(sizes: dict[str, int]) -> str:
    listed = ", ".join(f"{name} has {size:,}" for name, size in sizes.items())
    return f"the columns are of unequal length: {listed}; each needs one entry for each new token"


_VALUES = ("logprobs", "top_logprobs", "ranks", "top_logprobs_by_text", "trainer_logprobs")
PER_PROMPT_TOKEN = ("prompt_token_ids", "prompt_logprobs", "prompt_top_logprobs", "prompt_ranks")
PER_TOKEN = (
    "token_ids",
    "logprobs",
    "top_logprobs",
    "ranks",
    "token_bytes",
    "token_texts",
    "top_logprobs_by_text",
    "mask",
    "trainer_logprobs",
)
