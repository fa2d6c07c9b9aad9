"""Varying one thing in the failing cases: a setting, the batch, the drafts or a length."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from losscheck.checks.decoder.calling import DecoderCase
from losscheck.checks.decoder.cases import CaseFactory
from losscheck.checks.decoder.target import without
from losscheck.checks.decoder.watch.attempts import Attempt
from losscheck.checks.decoder.watch.trials import LONG, Cases, Shown
from losscheck.checks.harness.triggers import ABSENT, SHOWN, least_failing, with_rows, with_setting
from losscheck.settings import Settings
from losscheck.stats.counts import fit_p_value
from losscheck.stats.ruler import Ruler

Fails = Callable[[Cases], bool]

_SHORT = 16  # tokens. Below that a length says little: a fault may need some rounds to show
_BINS = 8
_ROTATIONS = 8  # of a batch, from which a smaller one is cut


def settings_needed(factory: CaseFactory, cases: Cases, fails: Fails) -> Iterator[str]:
    """Each is taken from the same cases, so that a condition is one that nothing replaces."""
    every = [each for case in cases for each in _settings_of(case)]
    active = dict.fromkeys(
        name
        for settings in every
        for name in settings.active()
        if factory.varies(name) and not (name == "temperature" and settings.greedy)
    )

    def lacking(*names: str) -> Cases:
        def change(settings: Settings) -> Settings:
            for name in names:
                keep = name == "temperature" and settings.greedy
                settings = settings if keep else without(settings, name)
            return settings

        return [_with_settings(case, change) for case in cases]

    if active and not fails(lacking(*active)):
        needed = (name for name in active if len(active) == 1 or not fails(lacking(name)))
        yield from map(with_setting, needed)


def greedy_needed(factory: CaseFactory, cases: Cases, shown: Shown) -> Iterator[str]:
    """top_k=1 gives the same tokens by the sampler's path, where a wrong one shows as plainly."""
    if not (factory.varies("temperature") and factory.varies("top_k")):
        return
    if not all(each.greedy for case in cases for each in _settings_of(case)):
        return

    def sampled(top_k: int) -> Cases:
        return [
            _with_settings(c, lambda s: replace(s, temperature=1.0, top_k=top_k)) for c in cases
        ]

    if not shown.fails(sampled(1)) and not shown.fails_or_is_biased(sampled(0)):
        yield "with greedy requests"


def drafts_needed(factory: CaseFactory, cases: Cases, fails: Fails) -> Iterator[str]:
    def at_most(count: int) -> Cases:
        return [replace(c, num_draft_tokens=min(c.num_draft_tokens, count)) for c in cases]

    if factory.varies("num_draft_tokens"):
        top = max(case.num_draft_tokens for case in cases)
        if (least := least_failing(1, top, lambda count: fails(at_most(count)))) > 1:
            yield f"with num_draft_tokens of {least} or more"


def smaller_draft_needed(cases: Cases, fails: Fails) -> Iterator[str]:
    whole = [
        replace(case, draft=replace(case.draft, vocabulary=case.target.vocabulary, cut_from=None))
        for case in cases
    ]
    if whole != list(cases) and not fails(whole):
        yield "with a draft that lacks some of the target's tokens"


def batch_needed(cases: Cases, fails: Fails) -> Iterator[str]:
    def at_most(count: int) -> Cases:
        return [
            _of_rows(case, np.roll(np.arange(len(case.prompts)), -start)[:count].tolist())
            for case in cases
            for start in range(min(len(case.prompts), _ROTATIONS))
        ]

    top = max(len(case.prompts) for case in cases)
    if (least := least_failing(1, top, lambda count: fails(at_most(count)))) == 1:
        return
    yield with_rows(least)
    even = [_with_prompts(case, max(map(len, case.prompts))) for case in cases]
    if even != list(cases) and not fails(even):
        yield "when the prompts of a batch differ in length"


def length_needed(factory: CaseFactory, cases: Cases, shown: Shown, exact: bool) -> Iterator[str]:
    """With `exact`, the fault shows as soon as it can. Else an edge is rounded down, to be safe."""
    if not factory.subject.bound.keys().isdisjoint(("prompt", "max_new_tokens")):
        return
    prompt = max(len(each) for case in cases for each in case.prompts)
    earliest = min(index for _, index in shown.failures)
    if prompt > LONG:
        yield from _length_of_long_prompts(cases, shown, prompt)
        return
    if earliest > LONG:  # each of the outputs was right that far, so they need no trial
        if shown.evidence is not None:
            yield f"past {_safe(prompt + earliest, exact=False):,} tokens of prompt and output"
        return
    if earliest < _SHORT:
        edge = least_failing(_SHORT, prompt, lambda n: shown.fails(_cut(cases, prompt=n))) - 1
        if edge < _SHORT:
            return
        total = max(len(p) + case.max_new_tokens for case in cases for p in case.prompts)
        cases = _cut(cases, prompt=_SHORT, budget=min(total, edge + 4 * _SHORT) - _SHORT)
        if (index := shown.first_in(cases)) is None:
            yield f"past {_safe(edge, exact):,} prompt tokens"
            return
        prompt, earliest = _SHORT, index
    while (edge := _safe(earliest, exact)) >= _SHORT:
        if (index := shown.first_in(_cut(cases, budget=edge), varied=True)) is None:
            break
        earliest = min(index, edge - 1)
    else:
        return
    # The same positions, reached by the prompt.
    total = max(len(p) + case.max_new_tokens for case in cases for p in case.prompts)
    late = [_with_prompts(case, min(prompt + earliest, total - _SHORT)) for case in cases]
    if shown.fails(_cut(late, budget=_SHORT)):
        yield f"past {_safe(prompt + edge, exact):,} tokens of prompt and output"
    else:
        yield f"past {edge:,} new tokens"


def _length_of_long_prompts(cases: Cases, shown: Shown, prompt: int) -> Iterator[str]:
    """By powers of 2 from the top, since only a trial that does not show the fault is dear."""
    if shown.fails(_cut(cases, prompt=_SHORT)):
        return
    budget = max(case.max_new_tokens for case in cases)
    edge = _safe(prompt + budget - 1, exact=False)
    while edge >= 2 * budget:
        if not shown.fails(_cut(cases, prompt=edge - budget)):
            yield f"past {edge:,} tokens of prompt and output"
            return
        edge //= 2


def bias_begins(attempts: Sequence[Attempt], rng: np.random.Generator) -> Iterator[str]:
    """The power of 2 up to which the longest output is right, and after which it is biased.

    An output of thousands of tokens is too dear to draw again and again, and is its own control.
    """
    longest = max(attempts, key=lambda each: len(each.output.tokens))
    tokens, start = np.array(longest.output.tokens), len(longest.prompt)
    if len(tokens) < 16 * _SHORT:
        return
    ruler = Ruler(longest.rows.p, longest.rows.p)
    places = ruler.place(np.arange(len(tokens)), tokens, rng.random(len(tokens)))
    bins = (places * _BINS).astype(int).clip(max=_BINS - 1)

    def p_value(first: int, last: int) -> float:
        counts = np.bincount(bins[max(first, 0) : last], minlength=_BINS)
        return fit_p_value(counts, np.full(_BINS, 1 / _BINS))

    sizes = [_SHORT << power for power in range(len(tokens).bit_length())]
    for edge in sizes[2:]:
        if 0 < (index := edge - start) < len(tokens):
            # The bias must show in half as many tokens as came before it, and in no run of those.
            shows = p_value(index, index + index // 2) <= SHOWN
            if shows and all(p_value(index - size, index) > ABSENT for size in sizes):
                yield f"past {edge:,} tokens of prompt and output"
                return


def _safe(edge: int, exact: bool) -> int:
    return edge if exact or not edge else 1 << edge.bit_length() - 1


def _cut(cases: Cases, prompt: int | None = None, budget: int | None = None) -> Cases:
    return [
        replace(
            case,
            prompts=tuple(each[:prompt] for each in case.prompts),
            max_new_tokens=budget or case.max_new_tokens,
        )
        for case in cases
    ]


def _with_prompts(case: DecoderCase, length: int) -> DecoderCase:
    """Each repeated or cut to `length`."""
    prompts = tuple(tuple(np.resize(each, length).tolist()) for each in case.prompts)
    return replace(case, prompts=prompts)


def _settings_of(case: DecoderCase) -> list[Settings]:
    return [case.settings]


def _with_settings(case: DecoderCase, change: Callable[[Settings], Settings]) -> DecoderCase:
    return replace(case, settings=change(case.settings))


def _of_rows(case: DecoderCase, rows: list[int]) -> DecoderCase:
    return replace(case, prompts=tuple(case.prompts[row] for row in rows))
