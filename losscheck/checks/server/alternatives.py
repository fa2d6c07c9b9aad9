"""Whether a server lists as many top logprobs as it is asked for."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from losscheck.judges.sampled.lines import listings
from losscheck.report import Finding
from losscheck.serving.workload import Exchange
from losscheck.subjects.dialects import alternatives_asked
from losscheck.subjects.server import Server
from losscheck.transcript import Generation

_WHOLE = 0.98  # a list with this much mass may hold every token that the settings allow
_FEW = 4  # so few lists show no habit


def judge_counts(server: Server, exchanges: Sequence[Exchange]) -> Iterator[Finding]:
    """OpenAI's API allows a short list now and then, so most lists must be short.

    A list that is too long misleads nobody, and an unknown engine has promised no length.
    """
    lengths = defaultdict[tuple[str, int], list[tuple[int, int]]](list)
    for exchange in exchanges:
        asked = alternatives_asked(exchange.request, server.form)
        for what, least, most in _lengths(exchange.generation):
            lengths[what, asked].append((least, most))
    for (what, asked), own in sorted(lengths.items()):
        short, long = sum(most < asked for _, most in own), sum(least > asked for least, _ in own)
        fewer = short > max(len(own) / 2, _FEW)
        if fewer or long > _FEW:
            off = f"fewer in {short:,}" if fewer else f"more in {long:,}"
            yield Finding(
                check="logprobs",
                verdict="fail" if fewer and server.engine else "warning",
                message=f"Asked for the top {asked} {what}, it gave {off} of {len(own):,} lists.",
                cause="the number of top logprobs that a request asks for is not applied",
            )
            return


def _lengths(line: Generation) -> Iterator[tuple[str, int, int]]:
    """The least and the most that each list may count as: a chosen token may be an extra."""
    kinds = {
        "logprobs": listings(line),
        "prompt logprobs": (line.prompt_token_ids or (), line.prompt_top_logprobs or ()),
    }
    for what, (tokens, lists) in kinds.items():
        for token, listed in zip(tokens, lists, strict=False):
            if listed and sum(math.exp(min(value, 0)) for value in listed.values()) < _WHOLE:
                yield what, len(listed) - (listed.get(token) == min(listed.values())), len(listed)
