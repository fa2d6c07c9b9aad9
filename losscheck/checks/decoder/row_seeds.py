"""A request's seed decides its own draws, and no other row's.

An engine may fit its draft length to the batch, and then one seed rightly gives other tokens in
other company. So a fail rests only on changes that leave the schedule as it was.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from losscheck.checks.decoder.calling import Decoder, DecoderCase, RowFields
from losscheck.checks.decoder.seeding import chance_of
from losscheck.checks.harness.calls import Declined
from losscheck.checks.harness.outputs import brief
from losscheck.errors import SubjectError
from losscheck.report import Finding
from losscheck.settings import Settings

# Two independent first tokens differ 9 times in 10 here, so a leak shows in nearly every trial.
# Rounding may tip one draw, so a fail takes two.
_TRIALS, _PROOF = 9, 2
_LEAKS = "a seed leaks between the rows of a batch."


def require_unseeded(decoder: Decoder, case: DecoderCase) -> None:
    """Raise Declined for a subject that needs a seed in every request."""
    aside = replace(decoder, run=decoder.run.uncounted())
    aside(case)
    try:
        aside(case, None)
    except SubjectError as error:
        raise Declined(f"the subject takes no request without a seed: {error}") from error


def judge(decoder: Decoder, case: DecoderCase, greedy: Settings) -> Iterator[Finding]:
    """The draft in `case` equals the target, so that no seed changes when a row ends."""
    run = decoder.run
    found: dict[tuple[str, str | None], list[str]] = {}
    for trial in range(_TRIALS):
        for change, cause, before, after in _pairs(decoder, case, greedy, trial):
            if before != after:
                line = f"A seeded request gave {brief(before)}, and {brief(after)} {change}."
                found.setdefault((change, cause), []).append(line)
    for (_, cause), told in sorted(found.items(), key=lambda item: item[0][1] is None):
        if len(told) >= _PROOF:
            message = f"{told[0]} That happened in {len(told)} of {_TRIALS} trials."
            yield run.finding("seeding", "fail" if cause else "warning", message, cause=cause)
            if cause:
                return
            break
    yield _beside_a_seed(decoder, case) or run.finding(
        "seeding", "pass", f"In {_TRIALS} batches, no row's seed reached another row."
    )


def _pairs(
    decoder: Decoder, case: DecoderCase, greedy: Settings, trial: int
) -> Iterator[tuple[str, str | None, list[int], list[int]]]:
    """A change, what a difference proves if anything, and a row's tokens before and after it."""
    run, place = decoder.run, trial % 3
    mine: RowFields = {"seed": run.seed()}
    budgets = (3, 7) if "max_new_tokens" in decoder.subject.carried else (case.max_new_tokens,) * 2

    def company(settings: Settings) -> list[RowFields]:
        rows: list[RowFields] = [
            {"seed": run.seed(), "settings": settings, "max_new_tokens": each} for each in budgets
        ]
        return [*rows[:place], mine, *rows[place:]]

    rows = company(case.settings)
    first, again, other = (
        _outputs(decoder, case, each)[place] for each in (rows, rows, company(case.settings))
    )
    yield "in the same batch again", "a request's seed is ignored in a batch.", first, again
    if first != again:
        return
    change = "when only the other rows' seeds were changed"
    yield f"as its first token {change}", _LEAKS, first[:1], other[:1]
    yield change, None if greedy.greedy else _LEAKS, first, other
    if greedy.greedy:
        before, after = (_outputs(decoder, case, company(greedy))[place] for _ in range(2))
        yield "when only the seeds of greedy rows were changed", _LEAKS, before, after
    pair = [mine, {"seed": run.seed()}]
    before, after = _outputs(decoder, case, pair)[0], _outputs(decoder, case, pair[::-1])[1]
    cause = "a row's draws depend on its place in the batch."
    yield "as its first token when two rows changed places", cause, before[:1], after[:1]
    yield "when it ran alone", None, first, _outputs(decoder, case, [mine])[0]


def _beside_a_seed(decoder: Decoder, case: DecoderCase) -> Finding | None:
    """A row with no seed must not repeat when its neighbours' seeds do."""
    run = decoder.run
    try:
        require_unseeded(decoder, case)
    except Declined as declined:
        run.untested.append(str(declined))
        return None
    rows: list[RowFields] = [{"seed": run.seed()}, {"seed": None}, {"seed": run.seed()}]
    first, *others = (tuple(_outputs(decoder, case, rows)[1]) for _ in range(3))
    if any(first != each for each in others) or chance_of(decoder, case, first) ** 2 > run.alpha:
        return None
    message = f"Between two seeded requests, one with no seed gave {brief(first)} three times."
    return run.finding("seeding", "fail", message, cause=_LEAKS)


def _outputs(decoder: Decoder, case: DecoderCase, rows: Sequence[RowFields]) -> list[list[int]]:
    # A decoder may keep a tuned draft length on its models, and that changes its draws.
    return replace(decoder, models={})(
        replace(case, prompts=case.prompts * len(rows), rows=tuple(rows))
    )
