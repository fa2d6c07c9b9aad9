"""The log-likelihood of a continuation, where the text's two halves meet inside a token."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from losscheck.checks.harness.calls import Calls, Declined, Input
from losscheck.errors import SubjectError, UsageError
from losscheck.judges.rounding import FLOAT32_MARGIN
from losscheck.keywords import names_its_keywords
from losscheck.models.scoring import Scored, score
from losscheck.report import Coverage, Finding, Report
from losscheck.subjects.function import Subject, bind
from losscheck.subjects.tracebacks import with_traceback

# Model-written. In all but the first two, the halves tokenise differently together and apart.
PAIRS = (
    ("The capital of France is", " Paris"),
    ("She poured the milk into", " a tall glass of ice"),
    ("The capital of France is ", "Paris, a large city"),
    ("It was a very inter", "esting book to read"),
    ("Answer: ", "the second one"),
    ("They walked home together in the morn", "ing"),
    # Here the continuation also takes more tokens alone than it does in the whole text.
    ("They asked the gov", "ernment for help"),
    ("Nobody could unde", "rstand it"),
    ("The author was ", "unquestionably right"),
)

_NO_TELLING_PAIR = (
    "a miscount at the boundary: each continuation takes as many tokens alone as in its whole text"
)

# A convention splits a pair into the ids that are read and the ids that are summed.
Split = Callable[[Callable[[str], list[int]], str, str], Scored]


def _apart(encode: Callable[[str], list[int]], context: str, continuation: str) -> Scored:
    alone = encode(continuation)[len(encode("")) :]  # without a BOS of its own
    return encode(context), alone


def _where_they_differ(
    encode: Callable[[str], list[int]], context: str, continuation: str
) -> Scored:
    whole, start = encode(context + continuation), encode(context)
    shared = next((i for i, (a, b) in enumerate(zip(whole, start, strict=False)) if a != b), None)
    cut = len(start) if shared is None else shared
    return whole[:cut], whole[cut:]


def _spaces_moved(encode: Callable[[str], list[int]], context: str, continuation: str) -> Scored:
    stripped = context.rstrip()
    return _apart(encode, stripped, context[len(stripped) :] + continuation)


# Each of these sums tokens that spell the whole continuation, after ids that spell the rest.
_CONVENTIONS: dict[str, Split] = {
    "the halves are tokenised apart": _apart,
    "the text is tokenised whole, and a token across the boundary is summed": _where_they_differ,
    "trailing spaces move to the continuation, and the halves are tokenised apart": _spaces_moved,
}


@names_its_keywords
def check_loglikelihood(
    f: Callable[..., float],
    *,
    model: Any,
    tokenizer: Any,
    pairs: Sequence[tuple[str, str]] = PAIRS,
    logit_tolerance: float = FLOAT32_MARGIN,
) -> Report:
    """Check `f(context, continuation)`, which returns log P(continuation | context) for texts.

    It passes if one way of treating the boundary fits every pair.
    """
    if not pairs:
        raise UsageError("pairs is empty, so there is nothing to check")
    subject = bind(f, ("context", "continuation"))
    calls, said = Calls(), []
    counts = Coverage(scenario="likelihood", check="logprobs", planned=len(pairs))
    try:
        for pair in pairs:
            said.append(_asked(calls, subject, *pair))
    except (SubjectError, Declined) as error:  # it has one scenario, so it cannot decline that
        message = with_traceback(str(error), error)
        finding = Finding(check="logprobs", scenario="likelihood", verdict="error", message=message)
        counts = counts.model_copy(update={"sent": len(said) + 1, "answered": len(said)})
    else:
        finding = _judged(said, pairs, model, tokenizer, logit_tolerance)
        split = [_apart(tokenizer.encode, *pair) for pair in pairs]
        counts = counts.model_copy(
            update=dict.fromkeys(("sent", "answered", "judged"), len(said))
            | {
                "tokens": sum(len(summed) for _, summed in split),
                "longest_prompt": max(len(read) for read, _ in split),
                "longest_output": max(len(summed) for _, summed in split),
                "rows_at_once": 1,
            }
        )
    telling = any(_counts_differ(tokenizer.encode, *pair) for pair in pairs)
    untested = [] if telling else [_NO_TELLING_PAIR]
    return Report(
        kind="likelihood",
        subject=subject.label,
        findings=[finding],
        coverage=[counts],
        untested=untested,
    )


def _asked(calls: Calls, subject: Subject, context: str, continuation: str) -> float:
    arguments = {"context": context, "continuation": continuation}
    answer = calls.make(subject, arguments, lambda: "The subject", Input(None, 1))
    try:
        return float(answer)
    except (TypeError, ValueError, RuntimeError):
        raise SubjectError(f"The subject returned {answer!r:.80}; expected one number") from None


def _counts_differ(encode: Callable[[str], list[int]], context: str, continuation: str) -> bool:
    apart, whole = (f(encode, context, continuation)[1] for f in (_apart, _where_they_differ))
    return len(apart) != len(whole)


def _judged(
    said: list[float],
    pairs: Sequence[tuple[str, str]],
    model: Any,
    tokenizer: Any,
    tolerance: float,
) -> Finding:
    misses: dict[str, list[tuple[int, float]]] = {}
    for name, split in _CONVENTIONS.items():
        sequences = [split(tokenizer.encode, *pair) for pair in pairs]
        misses[name] = [
            (index, total)
            for index, total in enumerate(_totals(model, sequences))
            if not abs(total - said[index]) <= 2 * tolerance * len(sequences[index][1])
        ]
    name = min(misses, key=lambda name: len(misses[name]))
    fields: dict[str, Any] = {"check": "logprobs", "scenario": "likelihood"}
    if not misses[name]:
        return Finding(verdict="pass", message=f"All {len(pairs)} sums fit: {name}.", **fields)
    index, total = misses[name][0]
    context, continuation = pairs[index]
    message = (
        f"No way of treating the boundary fits. If {name}, {len(misses[name])} of {len(pairs)} "
        f"are wrong: {continuation!r} after {context!r} gets {said[index]:.3f}, not {total:.3f}."
    )
    if len(misses[name]) < len(pairs):
        fields["cause"] = "tokens are counted in one tokenisation and summed in another"
    return Finding(verdict="fail", message=message, **fields)


def _totals(model: Any, sequences: Sequence[Scored]) -> list[float]:
    totals = [0.0] * len(sequences)
    for chunk in score(model, sequences):
        tokens = sequences[chunk.sequence][1][chunk.start : chunk.start + len(chunk.logits)]
        ids = torch.tensor(tokens, device=chunk.logits.device)[:, None]
        totals[chunk.sequence] += float(chunk.logits.log_softmax(-1).gather(-1, ids).sum())
    return totals
