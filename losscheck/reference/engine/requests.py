"""What a client asks for, and the state of one output."""

import random
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Annotated

from pydantic import BaseModel, Field

from losscheck.probes.tokens import EOS_ID, VOCABULARY_SIZE

Token = Annotated[int, Field(ge=0, lt=VOCABULARY_SIZE)]
Listed = dict[int, tuple[float, int]]  # by token, its logprob and its rank


class Structure(BaseModel):
    regex: str = Field(pattern=r"^(\(\w+(\|\w+)*\)|(\[\w+\])+)$")  # a choice, or sets in a row


class Params(BaseModel):
    """The body of a request, with vLLM's names and defaults."""

    prompt: Annotated[list[Token] | str, Field(min_length=1)]
    max_tokens: int = Field(16, ge=1)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1)
    seed: int | None = None
    temperature: float = Field(1.0, ge=0)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    logit_bias: dict[Token, float] = {}
    repetition_penalty: float = Field(1.0, gt=0)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    structured_outputs: Structure | None = None
    stop: list[str] = []
    stop_token_ids: list[Token] = []
    logprobs: int | None = Field(None, ge=0)
    prompt_logprobs: int | None = Field(None, ge=0)
    stream: bool = False
    cache_salt: str | None = None

    @property
    def prompt_ids(self) -> list[int]:
        return list(self.prompt.encode() if isinstance(self.prompt, str) else self.prompt)

    @property
    def end_ids(self) -> list[int]:
        return [EOS_ID, *self.stop_token_ids]


@dataclass(eq=False)
class Sequence:
    params: Params
    index: int  # among the request's choices
    rng: random.Random
    updates: "SimpleQueue[Update]"
    prompt: list[int]

    output: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[Listed] = field(default_factory=list)
    prompt_logprobs: list[Listed] = field(default_factory=list)  # from the second token on
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    cancelled: bool = False

    blocks: list[int] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)  # of its full blocks, in the prefix cache
    computed: int = 0  # positions whose cache entries are valid
    cached: int = 0  # prompt tokens that the prefix cache served

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)


@dataclass(frozen=True)
class Update:
    """How much of a sequence may be sent."""

    sequence: Sequence
    tokens: int
    text: str
    finish_reason: str | None


def spelling(token: int) -> str:
    return chr(token) if token < 128 else "\ufffd" * (token < EOS_ID)
