"""What must hold among one generation's own logprobs, whatever the model."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TypeVar

from losscheck.judges.sampled.lines import Line, Listing, listings
from losscheck.judges.sums import Example, Occurrences
from losscheck.judges.totals import StructureTotals
from losscheck.subjects.spelling import PART_OF_A_CHARACTER
from losscheck.transcript import Generation

FAULTS = {
    "count": "the entries do not pair off with the tokens",
    "spelling": "the entries name tokens that were not sampled",
    "range": "a value is not a log-probability",
    "placeholder": "speculated tokens report a placeholder of 0.0",
    "mass": "the alternatives are not one distribution",
    "entry": "the chosen token's logprob and its alternatives come from different rows",
    "bytes": "tokens that hold part of a character lose their bytes",
    "overrun": "the text is cut at a stop string, but the ids and logprobs are not",
}
WARNINGS = {
    # Harmless to a reader that pairs entries by id, and a JSON tool may have reordered them.
    "order": "the alternatives are not sorted",
    "ids": "the ids belong to another output, or the subject has another tokenizer",
}
_MISMATCHES = {
    "entries": ("spelling", "the logprob entries do not spell the output, so they were not used"),
    "ids": ("ids", "the ids do not spell the text, so the text was judged in their place"),
}

NOT_REPORTED = -9999.0  # what OpenAI's shape puts for "too low to say"
_MASS_SLACK = 0.02  # probabilities that were rounded to bfloat16, or to two decimals, add up so

Flaw = tuple[str, int, str]
"""Its kind, the index of the token, and what is wrong."""

Entry = TypeVar("Entry")


def entry_at(entries: Sequence[Entry | None] | None, index: int) -> Entry | None:
    return entries[index] if entries and index < len(entries) else None


def logprob_at(generation: Generation, index: int) -> float | None:
    value = entry_at(generation.logprobs, index)
    return None if value is None or value == NOT_REPORTED else value


def same_value(first: float, second: float) -> bool:
    """Equal, but for being written to two decimals or held in bfloat16."""
    return first == second or abs(first - second) <= 0.01 + min(abs(first), abs(second)) / 128


def record_structure(totals: StructureTotals, line: Line) -> None:
    generation = line.generation
    values = [value for value in generation.logprobs or () if value is not None]
    tokens, lists = listings(generation)
    totals.values += max(len(values), sum(map(bool, lists)))
    totals.bare_zeros += 0 if any(lists) else values.count(0.0)
    for kind, index, text in (
        *_counts(generation, tokens),
        *_values(generation),
        *_bytes(generation),
    ):
        totals.unusable += kind in FAULTS and kind not in ("bytes", "overrun", "spelling")
        flaws = totals.flaws.setdefault(kind, Occurrences())
        if flaws.first and (flaws.first.line, flaws.first.index) <= (line.number, index):
            example = None  # an example copies its prefix, which is too slow for every token
        elif index < len(line.tokens):
            example = line.example(index, text, observed=entry_at(generation.logprobs, index))
        else:
            example = Example(line=line.number, index=index, text=text)
        flaws.add(Occurrences(1, example))


def _counts(generation: Generation, tokens: list[int]) -> Iterator[Flaw]:
    if generation.mismatch in _MISMATCHES:
        kind, text = _MISMATCHES[generation.mismatch]
        yield kind, 0, text
    expected = {
        ("logprobs", "top_logprobs", "ranks"): tokens,
        ("prompt_logprobs",): generation.prompt_token_ids,
    }
    for names, ids in expected.items():
        for name in names if ids and not generation.retokenised else ():
            entries = getattr(generation, name)
            if ids and entries and len(entries) != len(ids):
                index = min(len(entries), len(ids)) if ids is tokens else 0
                yield "count", index, f"{name} has {len(entries)} entries for {len(ids)} tokens"


def _values(generation: Generation) -> Iterator[Flaw]:
    tokens, lists = listings(generation)
    by_id = generation.token_texts is None or not generation.top_logprobs_by_text
    has_lists = any(lists)
    for index, token in enumerate(tokens):
        value, entry = logprob_at(generation, index), entry_at(lists, index)
        reported = [*([] if value is None else [value]), *(entry or {}).values()]
        if wrong := [each for each in reported if not each <= 1e-4]:
            yield "range", index, f"a logprob is {wrong[0]}"
        elif entry:
            for kind, text in _against_list(token, value, entry, by_id):
                yield kind, index, text
        elif value == 0 and has_lists:
            yield "placeholder", index, "the logprob is 0.0 and, unlike others, has no alternatives"


def _against_list(
    token: int, value: float | None, entry: Listing, by_id: bool
) -> Iterator[tuple[str, str]]:
    own = entry.get(token)
    mass = sum(map(math.exp, entry.values()))
    if value is not None and own is None and by_id:
        mass += math.exp(value)
    if value == 0 and own is not None and not same_value(value, own):
        yield "placeholder", f"the logprob is 0.0, but {own:.4g} in its own list"
    elif mass > 1 + _MASS_SLACK:
        yield "mass", f"the probabilities add up to {mass:.3f}"
    elif value is not None and by_id:  # two ids may share one text
        lowest = min(entry.values())
        if own is not None and not same_value(value, own):
            yield "entry", f"the logprob is {value:.4g}, but {own:.4g} in its own list"
        elif own is None and value > lowest and not same_value(value, lowest):
            yield "entry", f"the logprob is {value:.4g}, yet the list omits it for {lowest:.4g}"
    others = [logprob for other, logprob in entry.items() if other != token]  # it may come first
    in_key_order = list(entry) in (sorted(entry), sorted(entry, key=str))
    if not in_key_order and any(a < b and not same_value(a, b) for a, b in pairwise(others)):
        yield "order", "a likelier alternative comes after a less likely one"


def _bytes(generation: Generation) -> Iterator[Flaw]:
    listed, text = generation.token_bytes, generation.text
    if not listed or text is None or None in listed:
        return
    pieces = [bytes(piece or ()) for piece in listed]
    stops = generation.settings.get("stop") or []
    for stop in [stops] if isinstance(stops, str) else stops:
        if stop and stop not in text and stop.encode() in b"".join(pieces[:-1]):
            yield "overrun", len(pieces) - 1, f"tokens go on after the stop string {stop!r}"
    # The text may lack special tokens, a stop string, or a reasoning section at the start.
    ordinary = [piece for piece in pieces if not (piece[:1] == b"<" and piece[-1:] == b">")]
    wanted = text.replace(PART_OF_A_CHARACTER, "").strip()
    joined = [b"".join(each).decode(errors="replace") for each in (pieces, ordinary)]
    if all(wanted not in each.replace(PART_OF_A_CHARACTER, "") for each in joined):
        lost = PART_OF_A_CHARACTER.encode()
        odd = [i for i, piece in enumerate(pieces) if not piece or lost in piece]
        yield (
            "bytes",
            odd[0] if odd else 0,
            f"the bytes spell {joined[0][:60]!r}, not {text[:60]!r}",
        )
