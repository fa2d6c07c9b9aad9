"""Where two greedy outputs part, and why."""

from typing import Literal

from losscheck.report.exhibits import Chart, Record, Table

Cause = Literal["tie", "rounding", "fault", "unknown"]


class Side(Record):
    """One of the two outputs, from the divergence on."""

    name: str
    token_text: str | None = None
    rest_text: str = ""  # what follows that token


class Divergence(Record):
    prompt_index: int
    index: int  # 0 is the first new token; the shorter length if one output is a prefix
    baseline_token: int | None  # None where that output had ended
    candidate_token: int | None
    margin: float | None  # in nats, between the two tokens
    side_at_fault: Literal["baseline", "candidate", "both"] | None
    cause: Cause
    scenario: str = ""  # the dtype, batch size or concurrency, where a run tried several
    prompt_tokens: int | None = None  # the prompt's length, where its ids are known
    prompt_text: str = ""
    shared_text: str = ""  # the output before the divergence
    baseline: Side
    candidate: Side
    explanation: str = ""
    next_step: str = ""
    tables: list[Table] = []
    charts: list[Chart] = []
