"""Two paths through one engine must give the same logprobs. None of this needs a model."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from losscheck.judges.logprobs.structure import NOT_REPORTED, entry_at, logprob_at
from losscheck.judges.logprobs.verdicts import by_rate
from losscheck.judges.rounding import FAULT_FACTOR, JUMP_RATE, STRAY_RATE
from losscheck.judges.sampled.lines import Listing, listings
from losscheck.report import Finding, Witness
from losscheck.transcript import Generation


class _Gap(NamedTuple):
    """The largest difference at one position."""

    size: float
    number: int  # of its pair
    position: int
    context: int  # a hash of the prompt and the prefix
    token: int
    values: tuple[float, float]


def compare_logprobs(
    first: Iterable[Generation],
    second: Iterable[Generation],
    *,
    tolerance: float,
    scenario: str = "two paths",
    alpha: float = 1e-6,
    router: bool = False,
) -> Finding:
    """Pair generations by position, and hold their logprobs together while their prefixes agree.

    `tolerance` is the difference, in nats, that rounding may make. With a `router` in the model,
    honest values jump, and only their rate counts.
    """
    pairs = list(zip(first, second, strict=True))
    gaps = [gap for number, pair in enumerate(pairs) for gap in _gaps(number, *pair)]
    fields: dict[str, Any] = {"check": "logprobs", "scenario": scenario}
    if not gaps:
        message = "The two paths report no logprob for the same token after the same prefix."
        return Finding(verdict="inconclusive", message=message, **fields)
    largest = max(gaps, key=lambda gap: gap.size)
    strays = [gap for gap in gaps if gap.size > tolerance]
    faults = {gap.context for gap in strays if gap.size > FAULT_FACTOR * tolerance}
    rate = JUMP_RATE if router else STRAY_RATE
    if faults and (not router or by_rate(len(faults), len(gaps), alpha, rate) == "fail"):
        fields["verdict"] = "fail"
    else:
        few = by_rate(len({gap.context for gap in strays}), len(gaps), alpha, rate) == "pass"
        fields["verdict"] = "pass" if few else "inconclusive"
    message = (
        f"Logprobs differ by more than {tolerance:.2g} at {len(strays):,} of {len(gaps):,} "
        f"positions, and by {largest.size:.2g} at most."
    )
    if fields["verdict"] != "pass":
        one, (expected, observed) = pairs[largest.number][0], largest.values
        fields["witness"] = Witness(
            prompt=one.prompt_token_ids or [],
            prefix=listings(one)[0][: largest.position],
            token=largest.token,
            expected=expected,
            observed=observed,
        )
        message += (
            f" In generation {largest.number + 1}, token {largest.position}, one path gives "
            f"{expected:.4f} and the other {observed:.4f}."
        )
    details: dict[str, Any] = {"positions": len(gaps), "largest": largest.size}
    return Finding(message=message, details=details, **fields)


def _gaps(number: int, one: Generation, other: Generation) -> Iterator[_Gap]:
    (tokens, lists), (other_tokens, other_lists) = listings(one), listings(other)
    context = hash(tuple(one.prompt_token_ids or ()))
    for index, (token, other_token) in enumerate(zip(tokens, other_tokens, strict=False)):
        ours = _known(one, token, lists, index)
        theirs = _known(other, other_token, other_lists, index)
        if shared := sorted(ours.keys() & theirs.keys()):
            worst = max(shared, key=lambda key: abs(ours[key] - theirs[key]))
            values = ours[worst], theirs[worst]
            yield _Gap(abs(values[0] - values[1]), number, index, context, worst, values)
        if token != other_token:
            return
        context = hash((context, token))


def _known(
    generation: Generation, token: int, lists: Sequence[Listing | None], index: int
) -> Listing:
    if not generation.is_sampled(index):
        return {}
    known = dict(entry_at(lists, index) or {})
    if (value := logprob_at(generation, index)) is not None:
        known[token] = value
    return {key: value for key, value in known.items() if value > NOT_REPORTED}


def same_tokens(
    asked: list[Generation], silent: list[Generation], tolerance: float, router: bool = False
) -> Finding:
    """Greedy outputs may part only at a near-tie. Seeded samples may part anywhere: an engine
    that stops speculating for the sake of logprobs uses its random numbers differently."""
    fields: dict[str, Any] = {"check": "logprobs", "scenario": "asking changes nothing"}
    both = enumerate(zip(asked, silent, strict=True))
    answered = [(n, one, other) for n, (one, other) in both if not (one.failure or other.failure)]
    if not answered:
        message = "No greedy request was answered both with logprobs and without."
        return Finding(verdict="inconclusive", message=message, **fields)
    ties = 0
    for number, one, other in answered:
        if one.retokenised or other.retokenised or not one.token_ids or not other.token_ids:
            index = _parting_in_text(one, other)
        else:
            pairs = enumerate(zip(one.token_ids, other.token_ids, strict=False))
            index = next((index for index, (a, b) in pairs if a != b), None)
        if index is None:
            continue
        listed = (entry_at(listings(one)[1], index) or {}).values()
        best = sorted((value for value in listed if value > NOT_REPORTED), reverse=True)
        if len(best) > 1 and best[0] - best[1] > FAULT_FACTOR * tolerance:
            message = (
                f"Greedy output {number + 1} changes at token {index} when logprobs are not asked "
                f"for, though its best token leads by {best[0] - best[1]:.2g} there."
            )
            if not router:
                return Finding(verdict="fail", message=message, **fields)
            message += " Rounding can do that to a mixture of experts, by changing an expert."
            return Finding(verdict="warning", message=message, **fields)
        ties += 1
    message = f"{len(answered)} greedy outputs are the same with logprobs and without"
    message += f", but for {ties} that part at a possible near-tie." if ties else "."
    return Finding(verdict="pass", message=message, **fields)


def _parting_in_text(one: Generation, other: Generation) -> int | None:
    """The first token of `one` that the text of `other` lacks, where ids cannot be compared."""
    text, start = (other.text or "").encode(errors="replace"), 0
    if one.text == other.text:
        return None
    for index, piece in enumerate(one.token_bytes or ()):
        data = bytes(piece or ())
        if not data.startswith(text[start : start + len(data)]):
            return index
        start += len(data)
    return None
