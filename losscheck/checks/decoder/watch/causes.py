"""The cause of a decoder's fail: what watching its target shows, and what trials single out."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from losscheck.checks.decoder.calling import TARGETS, Decoder, DecoderCase
from losscheck.checks.decoder.cases import CaseFactory
from losscheck.checks.decoder.watch import choices, conditions, logprobs
from losscheck.checks.decoder.watch.attempts import Attempt
from losscheck.checks.decoder.watch.contexts import (
    first_wrong_logits,
    logits_are_to_blame,
    went_unwatched,
)
from losscheck.checks.decoder.watch.trials import (
    LONG,
    Cases,
    Shown,
    Trials,
    by_sampling,
    cost_of,
)
from losscheck.checks.harness.run import Run
from losscheck.checks.harness.tokens import THIN_TAIL
from losscheck.checks.harness.triggers import searching, trial_run, with_cause, with_rows
from losscheck.generators import seed_generators
from losscheck.report import Finding
from losscheck.subjects.function import Subject

_OF_TOKENS, _OF_ENDINGS = ("distribution", "support", "greedy"), ("length", "stopping")
_CASES = 12  # that are watched, of a scenario whose fail points to none
_FIRST_LOOK = 300  # tokens in which to meet wrong logits
_PAST_THE_WITNESS = 128  # tokens of a long output that are drawn after its first wrong one
_ENUMERABLE = 256  # sequences
_ALONE = "each row is right when it is decoded alone."

UNWATCHED = (
    "The subject's logits did not all come from calls of the target that could be watched, so the "
    "call that went wrong is not known."
)


@dataclass
class _Explanation:
    cause: str | None
    conditions: list[str] = field(default_factory=list)
    told: str | None = None


def with_causes(
    findings: Iterable[Finding], run: Run, factory: CaseFactory, baseline: Subject | None
) -> Iterator[Finding]:
    """Only a fail costs anything. No verdict changes, nor any later draw of the scenario."""
    found: dict[str, _Explanation] = {}
    for finding in findings:
        ending = finding.check in _OF_ENDINGS
        # The rows of a batch that depend on each other are no fault of any one output.
        by_output = finding.check == "batching" and "length" in run.scenario.checks
        values = finding.check == "logprobs" and not finding.cause and baseline is None
        explicable = ending or by_output or values or finding.check in _OF_TOKENS
        if finding.verdict != "fail" or not explicable or not run.wants(finding.check):
            yield finding
            continue
        if (kind := finding.check if ending else "tokens") not in found:
            found[kind] = _explained(finding, run, factory, baseline)
        yield with_cause(finding, found[kind].cause, found[kind].conditions, found[kind].told)


def _explained(
    finding: Finding, run: Run, factory: CaseFactory, baseline: Subject | None
) -> _Explanation:
    aside = trial_run(run, run.scenario.checks, shard=None)
    decoder = Decoder(factory.subject, aside, passes=[])
    trials = Trials(decoder, Decoder(baseline, aside.uncounted()) if baseline else None)
    found = _Explanation(finding.cause)
    with searching():
        seed_generators(aside.seed())
        if cases := _failing_cases(finding, list(run.calls.cases.values())):
            _search(found, finding, cases, trials, factory)
    if finding.check == "batching" and baseline is None and not found.conditions:
        found.cause, found.conditions = found.cause or _ALONE, [with_rows(2)]
    return found


def _failing_cases(finding: Finding, answered: Sequence[DecoderCase]) -> Cases:
    """The case of the witness, or else one of each kind."""
    if finding.check == "logprobs":
        return logprobs.without_settings(answered)[:_CASES]
    batches = finding.check == "batching"
    cases = [case for case in answered if len(case.prompts) > batches]
    prompt = tuple(finding.witness.prompt) if finding.witness else ()
    kinds = list({(case.describe(), len(case.prompts)): case for case in cases}.values())
    spread = kinds[:: len(kinds) // _CASES + 1]
    if not (own := [case for case in cases if prompt in case.prompts]):
        return spread
    # Where cases share a prompt, the message names the one that failed.
    named = [case for case in own if _names(finding.message, case)]
    witness = min(reversed(named or own), key=lambda case: len(case.prompts))
    if finding.check in _OF_ENDINGS:  # one budget or one stop cannot tell those mistakes apart
        return [witness, *spread]
    if witness.max_new_tokens > LONG and finding.witness and finding.witness.prefix:
        budget = min(witness.max_new_tokens, len(finding.witness.prefix) + _PAST_THE_WITNESS)
        return [replace(witness, max_new_tokens=budget)]
    return [witness]


def _names(message: str, case: DecoderCase) -> bool:
    return bool(re.search(re.escape(case.describe()) + r"(\)|\.(\s|$))", message))


def _search(
    found: _Explanation, finding: Finding, cases: Cases, trials: Trials, factory: CaseFactory
) -> None:
    toys = trials.baseline is None and not factory.subject.names.isdisjoint(TARGETS)
    if finding.check in _OF_ENDINGS:
        _of_endings(found, Shown.of(trials, cases, _wrong_ending), cases, factory)
        return
    if not toys:
        if all(case.settings.greedy for case in cases):
            shown = Shown.of(trials, cases, trials.differs_from_baseline)
            _add_conditions(found, shown, cases, factory, shown.fails)
        return
    first = list(trials.attempts(cases, max(_FIRST_LOOK, sum(map(cost_of, cases)))))
    if _of_logits(found, first, cases, trials, factory):
        return
    if any(map(went_unwatched, first)):
        found.told = UNWATCHED
    if finding.check == "distribution":
        found.conditions.extend(conditions.bias_begins(first, trials.decoder.run.rng))
    late = bool(found.conditions)  # such outputs are too dear for any other trial
    if finding.check == "logprobs":
        found.cause = logprobs.wrong_logprobs(first)
    elif finding.check == "batching" and any(each.output.violations for each in first):
        _of_endings(found, Shown.of(trials, cases, _wrong_ending), cases, factory)
    elif _is_small(cases) and not cases[0].settings.greedy:
        _of_short_outputs(found, finding, cases, trials, factory)
    elif finding.check in ("greedy", "support") or (not late and any(e.impossible for e in first)):
        shown = Shown.of(trials, cases, _impossible, first)
        # Logits that are seldom wrong may have been right throughout the first look.
        if not _of_logits(found, shown.every, cases, trials, factory):
            _of_tokens(found, shown, cases, factory)
    else:
        if found.cause == THIN_TAIL and choices.leans_on_drafts(first):
            found.cause = None
        found.cause = choices.lost_ids(first) or choices.lost_tail(first) or found.cause
        if finding.check != "batching" and not late:
            _of_samples(found, cases, trials, factory)


def _of_logits(
    found: _Explanation,
    first: Sequence[Attempt],
    cases: Cases,
    trials: Trials,
    factory: CaseFactory,
) -> bool:
    """Whether wrong logits explain the fail. The commonest mistake stands, at its earliest."""
    if not any(map(first_wrong_logits, first)):
        return False
    shown = Shown.of(trials, cases, _wrong_logits, first)
    outputs = [*first, *shown.every[len(first) :]]
    if not logits_are_to_blame(outputs):
        return False
    wrong = [(each, logits) for each in outputs if (logits := first_wrong_logits(each))]
    ((kind, count),) = Counter(logits.mistake.kind for _, logits in wrong).most_common(1)
    alike = (pair for pair in wrong if pair[1].mistake.kind == kind)
    attempt, logits = min(alike, key=lambda pair: pair[1].index)
    found.cause = logits.cause if 2 * count > len(wrong) else None
    found.told = logits.describe(attempt)
    _add_conditions(found, shown, cases, factory, shown.fails, exact=True)
    return True


def _of_tokens(found: _Explanation, shown: Shown, cases: Cases, factory: CaseFactory) -> None:
    if any(went_unwatched(each) for each, _ in shown.failures):
        found.told = UNWATCHED
    if found.told is None and shown.failures:
        found.cause = (
            choices.lost_ids(shown.every) or choices.wrong_choice(shown.every) or found.cause
        )
        found.told = "Watched: the target's logits were right, so the fault is in their use."
    _add_conditions(found, shown, cases, factory, shown.fails_or_is_biased)
    if not found.conditions:
        found.conditions += conditions.greedy_needed(factory, cases, shown)


def _of_endings(found: _Explanation, shown: Shown, cases: Cases, factory: CaseFactory) -> None:
    if shown.failures:
        found.cause = choices.wrong_ending(shown.every)
        found.conditions.extend(conditions.batch_needed(cases, shown.fails))
        if not found.cause:
            found.conditions.extend(conditions.settings_needed(factory, cases, shown.fails))


def _of_short_outputs(
    found: _Explanation, finding: Finding, cases: Cases, trials: Trials, factory: CaseFactory
) -> None:
    if finding.method == "sample" or not (finding.method or trials.biased_exactly(cases)):
        _of_samples(found, cases, trials, factory)
        return
    found.conditions.extend(conditions.settings_needed(factory, cases, trials.biased_exactly))
    if not found.cause and not found.conditions:
        found.conditions.extend(conditions.drafts_needed(factory, cases, trials.biased_exactly))


def _of_samples(found: _Explanation, cases: Cases, trials: Trials, factory: CaseFactory) -> None:
    if any(factory.varies(name) for case in cases for name in case.settings.active()):
        found.conditions.extend(
            conditions.settings_needed(factory, cases, by_sampling(trials, cases))
        )


def _add_conditions(
    found: _Explanation,
    shown: Shown,
    cases: Cases,
    factory: CaseFactory,
    without_settings: conditions.Fails,
    exact: bool = False,
) -> None:
    if shown.failures:
        found.conditions.extend(conditions.batch_needed(cases, shown.fails))
        found.conditions.extend(conditions.settings_needed(factory, cases, without_settings))
        found.conditions.extend(conditions.length_needed(factory, cases, shown, exact))
        found.conditions.extend(conditions.drafts_needed(factory, cases, shown.fails))
        found.conditions.extend(conditions.smaller_draft_needed(cases, shown.fails))


def _is_small(cases: Cases) -> bool:
    case = cases[0]
    single = len(cases) == len(case.prompts) == 1
    return single and case.target.vocabulary**case.max_new_tokens <= _ENUMERABLE


def _wrong_logits(attempt: Attempt) -> int | None:
    wrong = first_wrong_logits(attempt)
    return wrong.index if wrong else None


def _impossible(attempt: Attempt) -> int | None:
    return attempt.impossible[0] if attempt.impossible else None


def _wrong_ending(attempt: Attempt) -> int | None:
    return len(attempt.output.tokens) if attempt.output.violations else None
