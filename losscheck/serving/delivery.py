"""Scenarios on how an output is delivered: streamed, and as one of several choices."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, cycle

from losscheck.judges.probe_text import wrong_text
from losscheck.report import Finding, Witness
from losscheck.serving.workload import Workload

_OUTPUT = 32
_PROMPT = 10


def streaming(load: Workload) -> Iterator[Finding]:
    """The same greedy requests whole and streamed, some with a stop string; then sampled ones."""
    tokens = load.length(8, _OUTPUT)
    greedy = (load.request(_PROMPT, tokens, temperature=0) for _ in count())
    whole = load.send(greedy, share=0.25)
    again = []
    for number, each in enumerate(whole):
        middle = (each.generation.text or "")[tokens // 2 :][:3]
        stops = number % 2 and middle.isascii() and middle.isalpha()
        again.append(replace(each.request, stream=True, stop=(middle,) if stops else ()))
    replies = {repr(each.request.prompt_token_ids): each.generation for each in whole}
    for each in load.send(again):
        one, other = replies[repr(each.request.prompt_token_ids)], each.generation
        # Rounding may part two greedy outputs. The same tokens, though, have one text and one end.
        comparable = one.output_is_exact and other.output_is_exact and not each.request.stop
        differs = (one.text, one.finish_reason) != (other.text, other.finish_reason)
        if comparable and differs and one.token_ids == other.token_ids:
            message = (
                f"The same tokens are {one.text!r} ({one.finish_reason}) in a whole reply, and "
                f"{other.text!r} ({other.finish_reason}) when they are streamed."
            )
            witness = Witness(prompt=one.prompt_token_ids or [], prefix=one.token_ids or [])
            yield wrong_text(message, witness)
            break
    sampled = (load.request(_PROMPT, tokens, seeded=n % 2 == 0, top_k=4) for n in count())
    load.send(replace(request, stream=True) for request in sampled)


def choices(load: Workload) -> None:
    """`n` above 1. Choices that copy each other are improbable repeats, which the judge prices."""
    tokens = load.length(11, _OUTPUT)
    kinds = cycle(
        [(4, False, {}), (3, True, {}), (2, False, {"top_k": 3}), (2, True, {"top_k": 3})]
    )
    slots = max(load.subject.server.capabilities.slots or 4, 2)  # llama.cpp refuses more than these
    requests = (
        replace(load.request(_PROMPT + 30, tokens, seeded=seeded, **values), n=min(n, slots))
        for n, seeded, values in kinds
    )
    load.send(requests, 8)
