"""What a server did in a stretch of time: whether it speculated, used its cache, or preempted."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Protocol

from losscheck.engines import ENGINES, LLAMA_CPP, SGLANG, VLLM, Engine
from losscheck.errors import SubjectError
from losscheck.settings import Settings
from losscheck.subjects.http import Client
from losscheck.subjects.recognition import Identity, dig, sglang_info
from losscheck.subjects.source import Counts, Request
from losscheck.transcript import Generation

_SAMPLE = re.compile(r"^\w+:(\w+)(?:\{.*\})? +([\d.]+(?:e\+?\d+)?)", re.M)
# An n-gram drafter finds a match in only some outputs, so several are tried, the longest first.
_MOST_RESENT, _RESENT_AT_ONCE = 32, 4


class Watched(Protocol):
    client: Client
    identity: Identity
    sent: int  # generations asked for so far

    def generate(self, requests: Iterable[Request]) -> Iterable[Generation]: ...
    def wait_until_idle(self) -> None: ...


def read_counters(client: Client, engine: Engine | None) -> Counts:
    """A server of no known engine may be a fork of vLLM, with a prefix of its own."""
    totals: dict[str, float] = {}
    for name, value in _SAMPLE.findall(dig(client.look_up("/metrics"), kind=str) or ""):
        totals[name] = totals.get(name, 0) + float(value)

    def total(names: Sequence[str]) -> int | None:
        shown = [totals[bare] for name in names if (bare := name.partition(":")[2]) in totals]
        return round(sum(shown)) if shown else None

    return Counts(
        **{kind: total(names) for kind, names in asdict((engine or VLLM).counters).items()}
    )


def told_of_drafts(judged: Iterable[Generation]) -> bool | None:
    """Whether these generations had drafts, by their own counts. None: they give none.

    Greedy requests can be verified by other code, so they count only if none is sampled.
    """
    answered = [each for each in judged if not each.failure]
    if all(each.drafted is None for each in answered):
        return None
    return any(each.drafted for each in _counted(answered))


def _counted(answered: list[Generation]) -> list[Generation]:
    return [each for each in answered if each.settings.get("temperature") != 0] or answered


class SpeculationWatch:
    """What the server's own pages show from here on. They count the requests of every client."""

    def __init__(self, client: Client, dialect: str) -> None:
        self._client, self._engine = client, ENGINES.get(dialect)
        self._before = read_counters(client, self._engine)

    def gained(self) -> Counts:
        return read_counters(self._client, self._engine).since(self._before)

    def ran(self) -> bool | None:
        """None: it shows no drafts, and makes no claim to speculate."""
        if drafted := self.gained().drafted:
            return True
        counted = drafted is not None or self._before.drafted is not None
        if counted and (self._engine or VLLM).counter_claims_speculation:
            return False
        if self._engine is LLAMA_CPP:  # a slot can only claim; proof comes with each reply
            slots = dig(self._client.look_up("/slots"), kind=list) or ()
            return False if any(dig(slot, "speculative") for slot in slots) else None
        info = sglang_info(self._client) if self._engine is SGLANG else None
        if not dig(info, "speculative_algorithm"):
            return None
        # Without metrics, it shows only a running average.
        return not counted and bool(dig(info, "internal_states", 0, "avg_spec_accept_length"))


class Watch(SpeculationWatch):
    """Made before the requests that it is asked about."""

    def __init__(self, server: Watched) -> None:
        super().__init__(server.client, server.identity.dialect)
        self._server, self._sent = server, server.sent

    def counts(self, generations: Iterable[Generation] = ()) -> Counts:
        """What the replies tell of themselves, and for the rest, what the counters have gained."""
        rows = [(each.drafted, each.accepted, each.cached_tokens) for each in generations]
        told = {
            name: sum(filter(None, column))
            for name, *column in zip(("drafted", "accepted", "cached"), *rows, strict=True)
            if any(value is not None for value in column)
        }
        return replace(self.gained(), **told)

    def speculated(self, judged: Iterable[Generation]) -> bool | None:
        """Whether it drafted for these generations. None: it makes no claim to speculate.

        Where only a counter tells, and it covers other requests too, a few are sent again alone.
        """
        answered = [each for each in judged if not each.failure]
        if (told := told_of_drafts(answered)) is not None:
            return told
        ran, counted = self.ran(), _counted(answered)
        alone = self._server.sent - self._sent == len(counted)
        return self._drafts_for(counted) if ran and not alone else ran

    def _drafts_for(self, generations: list[Generation]) -> bool:
        longest = sorted(generations, key=lambda each: -len(each.token_ids or each.text or ()))
        requests = [_request_of(each) for each in longest[:_MOST_RESENT]]
        self._server.wait_until_idle()
        watch = Watch(self._server)
        for start in range(0, len(requests), _RESENT_AT_ONCE):
            try:
                list(self._server.generate(requests[start : start + _RESENT_AT_ONCE]))
            except SubjectError:
                return False
            if watch.ran():
                return True
        return False


def _request_of(generation: Generation) -> Request:
    stated, listed = generation.settings, generation.top_logprobs or generation.top_logprobs_by_text
    return Request(
        generation.prompt_token_ids,
        Settings.from_mapping(stated),
        stated["max_new_tokens"],
        prompt=generation.prompt,
        seed=stated.get("seed"),
        top_logprobs=None if generation.logprobs is None else int(bool(listed)),
    )
