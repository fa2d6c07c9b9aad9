"""Comparing two sides' greedy outputs with no model: by the logprobs that they report."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from losscheck.errors import UsageError
from losscheck.judges.endings import Limits, says_stopped
from losscheck.judges.greedy.explain import (
    Explanation,
    as_finding,
    divergence_of,
    own_view,
)
from losscheck.judges.greedy.lists import TopList, grid_of, margin_shifts, usable_lists
from losscheck.judges.greedy.outputs import ROLES
from losscheck.judges.greedy.own_choices import judge_own_choices, own_slack
from losscheck.judges.greedy.pairing import Pair, first_difference
from losscheck.judges.greedy.prefixes import PairedEndings, choosers
from losscheck.judges.greedy.screening import screen
from losscheck.judges.results import Results
from losscheck.judges.rounding import FAULT_FACTOR, Precision, cause_of
from losscheck.report import Divergence, Finding, Side, Table
from losscheck.report.divergence import Cause
from losscheck.subjects.spelling import fit_of_names
from losscheck.subjects.stand_in_ids import FIRST_STAND_IN
from losscheck.subjects.token_ids import with_ids
from losscheck.transcript import Generation

# A baseline that is noisier than any rounding must not hide the candidate's faults.
_MOST_CONTROL_NOISE = FAULT_FACTOR * Precision().unmeasured
_WORD = re.compile(r"\s*\S+|\s+")


@dataclass(frozen=True)
class _Bounds:
    precision: Precision
    control_noise: float = 0.0  # the most that a margin moved between two plain runs

    @property
    def allowance(self) -> float:
        return max(self.precision.unmeasured, min(self.control_noise, _MOST_CONTROL_NOISE))

    @property
    def limit(self) -> float:
        return FAULT_FACTOR * max(self.allowance, self.control_noise)

    def cause(self, gap: float, listed: TopList) -> Cause:
        cause = cause_of(gap, self.allowance, grid_of(listed))
        return "unknown" if cause == "fault" and gap <= self.limit else cause


def compare_reported(
    pairs: Sequence[Pair],
    precision: Precision,
    *,
    names: Sequence[str] = ROLES,
    control: Sequence[Pair] = (),
) -> Results:
    """The baseline is the reference. `control` pairs it with other runs of plain decoding."""
    pairs, control = ([_identified(pair) for pair in given] for given in (pairs, control))
    noise = [shift for pair in control for shift in margin_shifts(*pair)]
    bounds, screened = _Bounds(precision, max(noise, default=0.0)), screen(pairs)
    endings = PairedEndings.of(screened.answered, Limits())
    divergences = reported_divergences(
        screened.comparable, precision, endings, names, bounds.control_noise
    )
    results = Results(
        findings=[
            as_finding(divergences, len(screened.comparable)),
            *_own_choices(screened.comparable, precision),
            *endings.findings(),
        ],
        divergences=divergences,
        notes=_notes(precision, bounds, control, noise) if divergences else [],
        untested=[
            "With no --model, a fault that both sides share goes unseen, and after a divergence "
            "each side is held only against its own top logprobs. Without those, leniency goes "
            "unseen too."
        ],
    )
    results.extend(screened.account())
    return results


def reported_divergences(
    pairs: Mapping[int, Pair],
    precision: Precision,
    endings: PairedEndings,
    names: Sequence[str],
    control_noise: float = 0.0,
) -> list[Divergence]:
    bounds = _Bounds(precision, control_noise)
    found = (_divergence(number, pair, names, bounds, endings) for number, pair in pairs.items())
    return [divergence for divergence in found if divergence]


def _identified(pair: Pair) -> Pair:
    return with_ids(pair[0], None), with_ids(pair[1], None)


def _same_ids_other_text(pair: Pair) -> bool:
    """Then one side's ids do not spell its text, which shows even with no tokenizer."""
    first, second = (generation.text for generation in pair)
    if not (first and second) or pair[0].token_ids != pair[1].token_ids:
        return False
    return fit_of_names([first], second).kind == "other"


def _divergence(
    number: int, pair: Pair, names: Sequence[str], bounds: _Bounds, endings: PairedEndings
) -> Divergence | None:
    by_ids = all(generation.output_is_exact for generation in pair) and _ids_compare(pair)
    units: Sequence[Sequence[Hashable]]
    by_ids = by_ids and not _same_ids_other_text(pair)
    if by_ids:
        units, pieces = [g.token_ids or [] for g in pair], [_pieces(g) for g in pair]
    elif all(g.text is not None or g.reasoning for g in pair):
        units = pieces = [_words(generation) for generation in pair]
    else:
        raise UsageError(f"prompt {number} has ids on one side and text on the other; pass --model")
    index = first_difference(*units)
    if index is None:
        return None
    ended = index == min(map(len, units))
    if by_ids and any(generation.masked for generation in pair):
        if not choosers(pair, index):  # they were given other contexts
            return None
        ended = choosers(pair, index) == 1
    if (
        by_ids
        and ended
        and pair[0].text
        and pair[0].text == pair[1].text
        and _differ_by_a_stop(pair, units)
    ):
        return None
    tokens = [(g.token_ids or [])[index : index + 1] if by_ids else [] for g in pair]
    lists = [usable_lists(generation).get(index) if by_ids else None for generation in pair]
    if not by_ids:
        reason = "There is only text, so nothing to judge with; the index counts words."
        explained = Explanation("unknown", reason)
    elif len({generation.prompt_token_count for generation in pair} - {None}) > 1:
        reason = "The two sides count different numbers of prompt tokens: they read other prompts."
        explained = Explanation(
            "unknown", reason, next_step="Give both the same chat template and BOS."
        )
    elif ended:
        explained = endings.explain_prefix(pair, index)
    else:
        explained = _fork([token for (token,) in tokens], lists, bounds)
    ids = [found[0] if found and found[0] < FIRST_STAND_IN else None for found in tokens]
    sides = [_side(name, spelled, index) for name, spelled in zip(names, pieces, strict=True)]
    return divergence_of(
        number,
        index,
        ids,
        sides,
        explained,
        prompt_tokens=len(pair[0].prompt_token_ids or ()) or pair[0].prompt_token_count,
        prompt_text=pair[0].prompt or "",
        shared_text="".join(max(pieces, key=len)[:index]),
        tables=[] if ended or not any(lists) else [_table([t for (t,) in tokens], lists)],
    )


def _fork(tokens: list[int], lists: Sequence[TopList | None], bounds: _Bounds) -> Explanation:
    """Judge the candidate's token by the baseline's list, and check that by the candidate's."""
    (first, second), (listed, theirs), slack = tokens, lists, own_slack(bounds.precision)
    if listed and first in listed and listed.get(second) == max(listed.values()):
        gap = listed[second] - listed[first]
        if bounds.cause(gap, listed) == "fault":
            facts = (
                f"The baseline's token lies {gap:.3g} nats below the candidate's in its own list."
            )
            return Explanation("fault", facts, gap, "baseline")
    if listed is None or first not in listed or max(listed.values()) - listed[first] > slack:
        return Explanation(
            "unknown",
            "The baseline has no top logprobs here that are consistent with its greedy choice "
            "under these settings, so there is nothing to judge with.",
        )
    margin = listed[first] - listed.get(second, min(listed.values()))
    margin, exact = max(margin, 0.0), second in listed
    cause = bounds.cause(margin, listed)
    facts = (
        f"By the baseline's logprobs the candidate's token lies {'' if exact else 'at least '}"
        f"{margin:.3g} nats below the best; {bounds.allowance:.2g} is put down to rounding."
    )
    known = margin if exact else None
    if cause == "fault":
        return Explanation("fault", f"{facts} That is well beyond it.", known, "candidate")
    if cause == "unknown" or not exact:
        return Explanation(
            "unknown", f"{facts} A model, or the exact --dtype, may settle that.", known
        )
    reverse = None
    if theirs and second in theirs:
        reverse = theirs[second] - theirs.get(first, min(theirs.values()))
    if reverse is not None and reverse < -slack:
        doubt = "But its own logprobs prefer the baseline's token too, and that is no rounding."
        step = "Check that the candidate was greedy. If so, its verifier may be lenient."
        return Explanation("unknown", f"{facts} {doubt}", known, next_step=step)
    if reverse is not None and reverse + margin > bounds.limit:
        doubt = f"But the candidate puts the baseline's token {reverse:.3g} nats below its own."
        return Explanation("unknown", f"{facts} {doubt}", known)
    if margin == 0 or (reverse == 0 and first in (theirs or ())):
        role = ROLES[margin != 0]
        return Explanation("tie", f"The {role} gave the two tokens the same logit. {facts}", known)
    return Explanation("rounding", facts, known)


def _own_choices(pairs: Mapping[int, Pair], precision: Precision) -> list[Finding]:
    judged = (
        judge_own_choices(((number, pair[side]) for number, pair in pairs.items()), precision, role)
        for side, role in enumerate(ROLES)
    )
    strays = [finding for finding in judged if finding and finding.verdict != "pass"]
    stated = all("temperature" in each.settings for pair in pairs.values() for each in pair)
    if len(strays) == len(ROLES) and not stated:  # both were probably sampled, and do not say so
        return [finding.model_copy(update={"verdict": "inconclusive"}) for finding in strays]
    return strays


def _notes(
    precision: Precision, bounds: _Bounds, control: Sequence[Pair], noise: Sequence[float]
) -> list[str]:
    rule = (
        f"With no model, margins come from the baseline's top logprobs: up to "
        f"{bounds.allowance:.2g} nats is put down to {precision}, and a fault starts at "
        f"{bounds.limit:.2g}."
    )
    if not control:
        return [f"{rule} No plain-against-plain control was measured; --control adds one."]
    differing = sum((a.token_ids or a.text) != (b.token_ids or b.text) for a, b in control)
    measured = f"Plain against plain, {differing} of {len(control)} outputs differ"
    if noise:
        measured += f", and a margin moves by up to {max(noise):.2g} nats ({len(noise):,} margins)"
    return [rule, f"{measured}."]


def _ids_compare(pair: Pair) -> bool:
    """Whether both sides name their tokens in the same way: by id, or by spelling."""
    spelled = {g.token_ids[0] >= FIRST_STAND_IN for g in pair if g.token_ids}
    return len(spelled) <= 1


def _differ_by_a_stop(pair: Pair, units: Sequence[Sequence[Hashable]]) -> bool:
    one_more = abs(len(units[0]) - len(units[1])) == 1
    return one_more and all(says_stopped(generation) for generation in pair)


def _words(generation: Generation) -> list[str]:
    """Those of the reasoning, a break, and those of the answer."""
    thought = [*_WORD.findall(generation.reasoning), "\n\n"] if generation.reasoning else []
    return thought + _WORD.findall(generation.text or "")


def _pieces(generation: Generation) -> list[str]:
    """The text of each token, as far as the subject told it."""
    if generation.token_bytes and not generation.token_texts:
        return [bytes(data or ()).decode(errors="replace") for data in generation.token_bytes]
    return generation.token_texts or []


def _side(name: str, pieces: Sequence[str], index: int) -> Side:
    text = pieces[index] if index < len(pieces) else None
    return Side(name=name, token_text=text, rest_text="".join(pieces[index + 1 :][:32]))


def _table(tokens: Sequence[int], lists: Sequence[TopList | None]) -> Table:
    return Table(
        title="The two tokens",
        columns=["", *(f"the {role}'s token" for role in ROLES)],
        rows=[
            [f"the {role}'s logprob", *(own_view(listed, token) for token in tokens)]
            for role, listed in zip(ROLES, lists, strict=True)
            if listed
        ],
    )
