"""Two paths through one engine must give the same logprobs. None of this needs a model."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from losscheck.judges.logprobs.structure import NOT_REPORTED, entry_at, logprob_at
from losscheck.judges.logprobs.values import GROSS
from losscheck.judges.logprobs.verdicts import by_rate
from losscheck.judges.sampled.lines import Listing, listings
from losscheck.models.devices import resolve_dtype
from losscheck.report import Finding, Witness
from losscheck.transcript import Generation

# How far one engine's logprob may move between two of its paths, in nats: the largest errors seen
# on SmolLM2-135M. Engines that compute in float32 often keep a float16 cache, which moves it 4e-3.
_PATH_TOLERANCES = {torch.float32: 0.02, torch.float16: 0.07, torch.bfloat16: 0.4}

Gap = tuple[float, int, Witness]
"""The largest difference at one position, the number of its pair, and where it is."""


def path_tolerance(dtype: str | torch.dtype | None, logit_tolerance: float | None) -> float:
    if logit_tolerance is not None:
        return max(logit_tolerance, _PATH_TOLERANCES[torch.float32])
    return _PATH_TOLERANCES[resolve_dtype(dtype or "bfloat16")]


def compare_logprobs(
    first: Iterable[Generation],
    second: Iterable[Generation],
    *,
    tolerance: float,
    scenario: str = "two paths",
    alpha: float = 1e-6,
) -> Finding:
    """Pair generations by position, and hold their logprobs together while their prefixes agree.

    `tolerance` is the difference, in nats, that rounding may make.
    """
    pairs = enumerate(zip(first, second, strict=True))
    gaps = [gap for number, (one, other) in pairs for gap in _gaps(number, one, other)]
    fields: dict[str, Any] = {"check": "logprobs", "scenario": scenario}
    if not gaps:
        message = "The two paths report no logprob for the same token after the same prefix."
        return Finding(verdict="inconclusive", message=message, **fields)
    size, number, witness = max(gaps, key=lambda gap: gap[0])
    strays = [gap for gap in gaps if gap[0] > tolerance]
    distinct = {(*each.prompt, *each.prefix) for _, _, each in strays}
    fields["verdict"] = (
        "fail" if size > GROSS * tolerance else by_rate(len(distinct), len(gaps), alpha)
    )
    message = (
        f"Logprobs differ by more than {tolerance:.2g} at {len(strays):,} of {len(gaps):,} "
        f"positions, and by {size:.2g} at most."
    )
    if fields["verdict"] != "pass":
        fields["witness"] = witness
        message += (
            f" In generation {number + 1}, token {len(witness.prefix)}, one path gives "
            f"{witness.expected:.4f} and the other {witness.observed:.4f}."
        )
    return Finding(message=message, details={"positions": len(gaps), "largest": size}, **fields)


def _gaps(number: int, one: Generation, other: Generation) -> Iterator[Gap]:
    (tokens, lists), (other_tokens, other_lists) = listings(one), listings(other)
    for index, (token, other_token) in enumerate(zip(tokens, other_tokens, strict=False)):
        ours = _known(one, token, lists, index)
        theirs = _known(other, other_token, other_lists, index)
        if shared := sorted(ours.keys() & theirs.keys()):
            worst = max(shared, key=lambda key: abs(ours[key] - theirs[key]))
            witness = Witness(
                prompt=one.prompt_token_ids or [],
                prefix=tokens[:index],
                token=worst,
                expected=ours[worst],
                observed=theirs[worst],
            )
            yield abs(ours[worst] - theirs[worst]), number, witness
        if token != other_token:
            return


def _known(
    generation: Generation, token: int, lists: Sequence[Listing | None], index: int
) -> Listing:
    known = dict(entry_at(lists, index) or {})
    if (value := logprob_at(generation, index)) is not None:
        known[token] = value
    return {key: value for key, value in known.items() if value > NOT_REPORTED}


def same_tokens(asked: list[Generation], silent: list[Generation], tolerance: float) -> Finding:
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
        if len(best) > 1 and best[0] - best[1] > GROSS * tolerance:
            message = (
                f"Greedy output {number + 1} changes at token {index} when logprobs are not asked "
                f"for, though its best token leads by {best[0] - best[1]:.2g} there."
            )
            return Finding(verdict="fail", message=message, **fields)
        ties += 1
    message = f"{len(answered)} greedy outputs are the same with logprobs and without"
    message += f", but for {ties} that part at a possible near-tie." if ties else "."
    return Finding(verdict="pass", message=message, **fields)


def _parting_in_text(one: Generation, other: Generation) -> int | None:
    """The first token of `one` that the text of `other` lacks, where ids cannot be compared."""
    text, joined = (other.text or "").encode(errors="replace"), b""
    if one.text == other.text:
        return None
    for index, piece in enumerate(one.token_bytes or ()):
        joined += bytes(piece or ())
        if not text.startswith(joined[: len(text)]):
            return index
    return None
