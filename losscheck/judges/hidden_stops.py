"""Outputs that say they stopped, and do not show the token that stopped them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from heapq import nsmallest

from torch import Tensor

from losscheck.judges.endings import Limits, budget_of, hides_its_stop, says_stopped
from losscheck.judges.greedy.alone import judge_greedy
from losscheck.judges.losses import is_greedy
from losscheck.judges.rounding import Precision
from losscheck.models.loading import ModelCopies
from losscheck.models.scoring import score
from losscheck.report import Finding
from losscheck.settings import PENALTIES, Settings
from losscheck.transcript import Generation

_MOST_JUDGED = 32  # each is scored again, so only the shortest are: outputs that were cut are those
_ALPHA = 1e-6  # of doubting honest samples
_OTHER_ENDS = ("stop", "stop_sequences", "grammar")
_MOVING_LOGITS = {"logit_bias", *PENALTIES}


def ends_on_an_unseen_token(line: Generation, model: ModelCopies) -> bool:
    """Whether it stopped under its budget, where no stop string or grammar can have ended it."""
    if line.failure or not line.output_is_exact or any(map(line.settings.get, _OTHER_ENDS)):
        return False
    return says_stopped(line) and bool(budget_of(line)) and hides_its_stop(line, Limits.of(model))


def judge_hidden_stops(
    lines: Iterable[Generation], model: ModelCopies, precision: Precision
) -> list[Finding]:
    """Whether the model would have ended there. A subject may have stops of its own: no fail."""
    draws = 0

    @cache
    def special() -> set[int]:
        """Engines also end at other special tokens than the EOS, so any of them will do."""
        added = model.tokenizer.get_added_vocab().values() if model.tokenizer else ()
        return {*added, *model.eos_token_ids}

    def hiding() -> Iterator[Generation]:
        nonlocal draws
        for line in lines:
            draws += len(line.token_ids or ()) + 1
            known = line.prompt_token_ids and not line.prompt_retokenised
            unseen = "temperature" in line.settings and ends_on_an_unseen_token(line, model)
            if known and unseen and special().isdisjoint((line.token_ids or [])[-1:]):
                yield line

    shortest = nsmallest(_MOST_JUDGED, hiding(), key=lambda line: len(line.token_ids or ()))
    if not shortest or not model.eos_token_ids:
        return []
    greedy, log_chances = [], []
    for line, ends, gaps in _gaps_of_ends(shortest, model, special()):
        settings = Settings.from_mapping(line.settings)
        if is_greedy(line):
            greedy.append((line, line.plus(ends[int(gaps.argmin())])))
        elif _MOVING_LOGITS.isdisjoint(settings.active()):
            # No filter drops the best token, so a token's odds against that one bound its chance.
            least = gaps - 2 * (precision.logit_tolerance or 0)
            log_chances.append(float((-least / max(settings.temperature, 1)).logsumexp(0)))
    if not (_too_rare(log_chances, draws) or _only_ends_fail(greedy, model, precision)):
        return []
    message = (
        "Some outputs say that they stopped where the model would have gone on. Either they were "
        "cut short, or the subject has stop strings that the settings do not state."
    )
    return [Finding(check="stopping", verdict="inconclusive", message=message)]


def _gaps_of_ends(
    lines: Sequence[Generation], model: ModelCopies, special: set[int]
) -> Iterator[tuple[Generation, list[int], Tensor]]:
    """After each line, how far below the best token lies each one that may end an output."""
    contexts = [[*(line.prompt_token_ids or ()), *(line.token_ids or ())] for line in lines]
    for chunk in score(model.precise, [(context, [0]) for context in contexts]):
        line, logits = lines[chunk.sequence], chunk.logits[0]
        tokens = {*special, *Settings.from_mapping(line.settings).eos_token_ids}
        ends = sorted(token for token in tokens if token < len(logits))
        yield line, ends, logits.max() - logits[ends]


def _too_rare(log_chances: Sequence[float], draws: int) -> bool:
    """That k of n draws are events of chance c or less has a chance under (n c)^k / k!."""
    bounds = (
        k * (math.log(draws) + log_chance) - math.lgamma(k + 1)
        for k, log_chance in enumerate(sorted(log_chances), 1)
    )
    return min(bounds, default=0.0) < math.log(_ALPHA / _MOST_JUDGED)


def _only_ends_fail(
    pairs: Sequence[tuple[Generation, Generation]], model: ModelCopies, precision: Precision
) -> bool:
    """Each pair is a greedy output, and the same with its likeliest end put back."""

    def fails(lines: Iterable[Generation]) -> bool:
        judged = judge_greedy(
            lines, model, dtype=precision.dtype, logit_tolerance=precision.logit_tolerance
        )
        return any(each.verdict == "fail" for each in judged.findings)

    return fails(ended for _, ended in pairs) and not fails(line for line, _ in pairs)
