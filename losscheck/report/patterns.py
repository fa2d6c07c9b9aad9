"""Divergences in words: each one, and what those of several prompts have in common."""

from collections import Counter
from collections.abc import Iterator, Sequence

from losscheck.report.divergence import Divergence, Side
from losscheck.report.text import Line, one_line

VERDICT_OF_CAUSE = {"fault": "fail", "unknown": "inconclusive", "rounding": "pass", "tie": "pass"}

_ALL = {2: "both", 3: "all three", 4: "all four", 5: "all five", 6: "all six", 7: "all seven"}
_CLOSE = 4  # tokens: a wrong cache entry or position may take a round to change the best token


def worst_first(divergences: Sequence[Divergence]) -> list[Divergence]:
    """Among the harmless ones, those that were reproduced in a table come first."""
    order = ("fail", "inconclusive", "pass")
    return sorted(divergences, key=lambda d: (order.index(verdict_of(d)), -len(d.tables)))


def verdict_of(divergence: Divergence) -> str:
    return VERDICT_OF_CAUSE[divergence.cause]


def describe_pattern(divergences: Sequence[Divergence]) -> str:
    """For example "5 prompts diverge by a fault, all five at token 12 or 13"."""
    count, causes = len(divergences), Counter(each.cause for each in divergences)
    why = {"fault": "by a fault", "unknown": "for an unknown reason"}.get(divergences[0].cause)
    why = why or "by " + " or ".join(
        {"tie": "a tie"}.get(cause, cause) + f" ({times})" * (len(causes) > 1)
        for cause, times in causes.items()
    )
    places = describe_places([(each.index, each.prompt_tokens) for each in divergences])
    prompts = "1 prompt diverges" if count == 1 else f"{count:,} prompts diverge"
    return "; ".join([f"{prompts} {why}, {places}", *_in_common(divergences)]) + "."


def describe_places(places: Sequence[tuple[int, int | None]]) -> str:
    """Where several outputs go wrong. Each place is a new token's index, and its prompt's length.

    A fault in a window or a block keeps to one position of the sequence, whatever the prompt.
    """
    count, indexes = len(places), [index for index, _ in places]
    positions = [index + length for index, length in places if length is not None]
    if count == 1:
        return f"at token {indexes[0]:,}"
    every = _ALL.get(count, f"all {count:,}")
    if len(positions) == count and _spread(positions) < min(_spread(indexes), _CLOSE + 1):
        return f"{every} at position {_among(positions)}, counting the prompt"
    if _spread(indexes) <= _CLOSE:
        return f"{every} at token {_among(indexes)}"
    return f"at tokens {min(indexes):,} to {max(indexes):,}"


def _spread(values: Sequence[int]) -> int:
    return max(values) - min(values)


def _among(values: Sequence[int]) -> str:
    distinct = [f"{value:,}" for value in sorted(set(values))]
    return " or ".join(distinct) if len(distinct) <= 2 else f"{distinct[0]} to {distinct[-1]}"


def _in_common(divergences: Sequence[Divergence]) -> Iterator[str]:
    first = divergences[0]

    def shared(field: str) -> bool:
        return all(getattr(each, field) == getattr(first, field) for each in divergences)

    if first.scenario and shared("scenario"):
        yield f"first seen in [{first.scenario}]"
    if first.side_at_fault and shared("side_at_fault"):
        yield f"at fault: {first.side_at_fault}"
    if len(divergences) > 2 and len({sides_of(each)[1][2] for each in divergences}) == 1:
        yield f"in the candidate, each time: {sides_of(first)[1][2]}"


def heading_of(divergence: Divergence) -> str:
    facts = [f"prompt {divergence.prompt_index} diverges at token {divergence.index}"]
    if divergence.margin is not None:
        facts.append(f"margin {divergence.margin:.3g} nats")
    if divergence.side_at_fault:
        facts.append(f"at fault: {divergence.side_at_fault}")
    return ", ".join(facts)


def sides_of(divergence: Divergence) -> list[tuple[str, Side, str]]:
    """For each output: its role, its side, and its token in words."""
    return [
        (role, side, _token_in_words(token, side))
        for role, side, token in (
            ("baseline", divergence.baseline, divergence.baseline_token),
            ("candidate", divergence.candidate, divergence.candidate_token),
        )
    ]


def outputs_of(divergence: Divergence, context: int) -> list[Line]:
    """The prompt and the two outputs, with `context` characters around the token in brackets."""
    rows = [("prompt", _tail(divergence.prompt_text, 2 * context))]
    for role, side, token in sides_of(divergence):
        after = one_line(side.rest_text[:context]) + "..." * (len(side.rest_text) > context)
        text = f"{_tail(divergence.shared_text, context)}[{one_line(side.token_text or '')}]{after}"
        ends = f" ({token})" * (side.token_text is None)
        rows.append((role, token if text == "[]" else text + ends))
    return [Line("", f"  {role:<11}{text}", verbatim=True) for role, text in rows if text]


def _tail(text: str, length: int) -> str:
    return "..." * (len(text) > length) + one_line(text[-length:])


def _token_in_words(token: int | None, side: Side) -> str:
    if token is None:
        return "the output ends" if side.token_text is None else repr(side.token_text)
    return f"token {token}" + ("" if side.token_text is None else f" {side.token_text!r}")
