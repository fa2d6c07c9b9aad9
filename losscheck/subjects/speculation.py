"""What a server did in a stretch of time: whether it speculated, used its cache, or preempted."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Protocol

from losscheck.engines import SGLANG, VLLM, Engine
from losscheck.errors import SubjectError
from losscheck.settings import Settings
from losscheck.subjects.http import Client
from losscheck.subjects.recognition import Identity, dig
from losscheck.subjects.source import Counts, Request
from losscheck.transcript import Generation

_SAMPLE = re.compile(r"^\w+:(\w+)(?:\{.*\})? +([\d.]+(?:e\+?\d+)?)", re.M)
# An n-gram drafter finds a match in only some outputs, so several are tried, the longest first.
_MOST_RESENT, _RESENT_AT_ONCE = 32, 4


class Watched(Protocol):
    client: Client
    identity: Identity
    sent: int  # generations asked for so far

    @property
    def engine(self) -> Engine | None: ...
    def counters(self) -> Counts: ...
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


class Watch:
    """Made before the requests that it is asked about, since a counter holds earlier ones too."""

    def __init__(self, server: Watched) -> None:
        self._server = server
        self._before, self._sent = server.counters(), server.sent

    def counts(self, generations: Iterable[Generation] = ()) -> Counts:
        """What the replies tell of themselves, and for the rest, what the counters have gained."""
        gained = self._server.counters().since(self._before)
        rows = [(each.drafted, each.accepted, each.cached_tokens) for each in generations]
        told = {
            name: sum(filter(None, column))
            for name, *column in zip(("drafted", "accepted", "cached"), *rows, strict=True)
            if any(value is not None for value in column)
        }
        return replace(gained, **told)

    def speculated(self, judged: Iterable[Generation] | None = None) -> bool | None:
        """Whether it drafted for these generations, or for any. None: it makes no claim to.

        Greedy requests can be verified by other code, so they count only if none is sampled.
        Where only a counter tells, and it covers other requests too, a few are sent again alone.
        """
        answered = [each for each in judged or () if not each.failure]
        counted = [each for each in answered if each.settings.get("temperature") != 0] or answered
        if any(each.drafted is not None for each in answered):
            return any(each.drafted for each in counted)
        drafted = self.counts().drafted
        if not drafted:
            return self._by_claim(drafted)
        if judged is None or self._server.sent - self._sent == len(counted):
            return True
        return self._drafts_for(counted)

    def _by_claim(self, drafted: int | None) -> bool | None:
        server, engine = self._server, self._server.engine or VLLM
        counted = drafted is not None or self._before.drafted is not None
        if not (
            server.identity.claims_speculation or (counted and engine.counter_claims_speculation)
        ):
            return None
        if engine is SGLANG and not counted:  # without metrics, it shows only a running average
            info = server.client.look_up("/server_info") or server.client.look_up(
                "/get_server_info"
            )
            return bool(dig(info, "internal_states", 0, "avg_spec_accept_length"))
        return False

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
            if watch.counts().drafted:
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
