"""Greedy outputs that say they stopped, and do not show the token that stopped them."""

from collections.abc import Iterable, Sequence
from heapq import nsmallest

from losscheck.judges.endings import Limits, budget_of, hides_its_stop, says_stopped
from losscheck.judges.greedy.alone import judge_greedy
from losscheck.judges.rounding import Precision
from losscheck.models.loading import ModelCopies
from losscheck.models.scoring import score
from losscheck.report import Finding
from losscheck.settings import Settings
from losscheck.transcript import Generation

_MOST_JUDGED = 32  # each is scored again, so only the shortest are: outputs that were cut are those


def ends_on_an_unseen_token(line: Generation, model: ModelCopies) -> bool:
    """Whether it stopped under its budget, where no stop string or grammar can have ended it."""
    others = ("stop", "stop_sequences", "grammar")
    if line.failure or not line.output_is_exact or any(map(line.settings.get, others)):
        return False
    return says_stopped(line) and bool(budget_of(line)) and hides_its_stop(line, Limits.of(model))


def judge_hidden_stops(
    lines: Iterable[Generation], model: ModelCopies, precision: Precision
) -> list[Finding]:
    """Whether the model would have ended there. A server may have stops of its own: no fail."""
    hiding = (one for one in lines if one.prompt_token_ids and ends_on_an_unseen_token(one, model))
    shortest = nsmallest(_MOST_JUDGED, hiding, key=lambda line: len(line.token_ids or ()))
    if not shortest or not model.eos_token_ids:
        return []

    def fails(generations: Sequence[Generation]) -> bool:
        judged = judge_greedy(
            generations, model, dtype=precision.dtype, logit_tolerance=precision.logit_tolerance
        )
        return any(each.verdict == "fail" for each in judged.findings)

    if not fails(_with_likeliest_ends(shortest, model)) or fails(shortest):
        return []
    message = (
        "Some greedy outputs say that they stopped where the model would have gone on: no token "
        "that ends an output is its best there. Either they were cut short, or the subject has "
        "stop strings that the settings do not state."
    )
    return [Finding(check="stopping", verdict="inconclusive", message=message)]


def _with_likeliest_ends(lines: Sequence[Generation], model: ModelCopies) -> list[Generation]:
    """Engines also end at other special tokens than the EOS, so any of them will do."""
    added = model.tokenizer.get_added_vocab().values() if model.tokenizer else ()
    special = {token for token in (*added, *model.eos_token_ids) if token < model.vocabulary}
    contexts = [[*(line.prompt_token_ids or ()), *(line.token_ids or ())] for line in lines]
    ended = []
    for chunk in score(model.precise, [(context, [0]) for context in contexts]):
        line = lines[chunk.sequence]
        ends = sorted({*special, *Settings.from_mapping(line.settings).eos_token_ids})
        ended.append(line.plus(ends[int(chunk.logits[0, ends].argmax())]))
    return ended
