"""Judging a decoder against the user's own plain one, when the distribution is not known."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np
import torch

from losscheck.checks.decoder.calling import Decoder, DecoderCase
from losscheck.checks.decoder.long import Cases
from losscheck.checks.decoder.rounds import Rounds
from losscheck.checks.decoder.short import experiment
from losscheck.checks.decoder.target import token_rounding
from losscheck.checks.harness.calls import Declined
from losscheck.checks.harness.enumeration import (
    Experiment,
    crash_warning,
    enumerate_confirmed,
    violation_masses,
)
from losscheck.checks.harness.joint import tokens_in, with_fallback, with_inputs
from losscheck.checks.harness.outputs import (
    CheckedOutput,
    Violation,
    after,
    brief,
    violation_findings,
)
from losscheck.checks.harness.run import LEAST_TOKENS, Run
from losscheck.checks.harness.sampling import plan_looks
from losscheck.checks.harness.tokens import tokens_missing
from losscheck.exact import NotEnumerable
from losscheck.report import Finding, Witness
from losscheck.settings import FILTERS
from losscheck.stats.counts import binomial_at_least
from losscheck.stats.distance import samples_to_rule_out, total_variation, upper_margin
from losscheck.stats.pairs import difference_p_value
from losscheck.stats.sequential import RISK, SUSPICION

_MOST_ROUNDS = 32
_PILOT, _BINS = 400, 8
_EVEN = np.full(_BINS, 1 / _BINS)
# At this temperature, logits that tie to within 1e-3, which is far more than float32 rounds by,
# give the better token 52.5% of the draws. A gap of 0.04 gives it 98%.
_COLD, _TIED_SHARE, _COLD_DRAWS = 0.01, 0.525, 64
Binning = Callable[[tuple[int, ...]], int]


def compare_short(decoder: Decoder, baseline: Decoder, case: DecoderCase) -> Iterator[Finding]:
    run = decoder.run
    sides = experiment(decoder, case), experiment(baseline, case)
    samples = [side.sample(side.confirmation) for side in sides]
    tolerance = run.tolerance(2 * token_rounding(case, run.options.precision) * case.max_new_tokens)
    masses = {}
    try:
        ours, theirs = (
            enumerate_confirmed(run, *each) for each in zip(sides, samples, strict=True)
        )
    except NotEnumerable as reason:
        if run.wants("distribution"):
            finding = _by_sampling(run, sides, samples[0], case, tolerance)
            yield with_inputs(with_fallback(run, finding, reason), case.describe())
    else:
        masses = violation_masses(ours.distribution)
        yield from crash_warning(run, ours)
        paths = ours.paths + theirs.paths
        yield with_inputs(
            _exactly(run, ours.distribution, theirs.distribution, case, tolerance, paths),
            case.describe(),
        )
    run.calls.tokens += tokens_in(samples[0])
    seen = [violation for output in samples[0] for violation in output.violations]
    yield from violation_findings(run, seen, f"{samples[0].total():,} outputs", masses, tolerance)


def compare_greedy(decoder: Decoder, baseline: Decoder, cases: Cases) -> Iterator[Finding]:
    """Without the logits a near tie cannot be seen, so one differing output proves nothing.

    In float32 about one position in a million is that close, so two outputs do. So does one, if
    the baseline's own samples show that its two tokens are not tied.
    """
    run, differences, tokens = decoder.run, [], 0
    violations: list[Violation] = []
    first = cases(run.rng)
    rounds = Rounds(decoder, first)
    # Outputs that stop early take more rounds to give the tokens that a pass needs.
    later = (
        case for _ in range(_MOST_ROUNDS) if tokens_missing(run, tokens) for case in cases(run.rng)
    )
    for case in itertools.chain(first, later):
        if not (outputs := rounds.outputs(case)):
            continue
        for prompt, ours, theirs in zip(case.prompts, outputs, baseline.outputs(case), strict=True):
            violations += ours.violations
            tokens += len(ours.tokens)
            if ours.tokens != theirs.tokens:
                pairs = zip((*ours.tokens, None), (*theirs.tokens, None), strict=False)
                index, (token, other) = next((i, p) for i, p in enumerate(pairs) if p[0] != p[1])
                prefix = list(ours.tokens[:index])
                differences.append((index, list(prompt), prefix, token, other, case))
    run.calls.tokens, run.calls.tokens_needed = tokens, LEAST_TOKENS
    if differences:
        _, start, prefix, token, other, case = min(differences, key=lambda each: each[0])
        proven = run.options.precision == torch.float32 and (
            len(differences) > 1 or _no_tie(baseline, case, (*start, *prefix), token, other)
        )
        message = (
            f"{after(start, prefix)}, the subject gives {token} and the baseline {other}; "
            f"{len(differences)} outputs differ."
        )
        if proven and len(differences) == 1:
            message += " The baseline's samples there show that the two tokens are not tied."
        message += "" if proven else " That may be rounding; `losscheck diagnose` can tell."
        witness = Witness(prompt=start, prefix=prefix, token=token)
        finding = run.finding(
            "greedy", "fail" if proven else "inconclusive", message, witness=witness
        )
    else:
        verdict = "pass" if tokens else "inconclusive"
        finding = run.finding("greedy", verdict, f"All {tokens:,} tokens equal the baseline's.")
    yield with_inputs(finding, rounds.describe())
    yield from violation_findings(run, violations, f"{tokens:,} tokens")


def _no_tie(
    baseline: Decoder,
    case: DecoderCase,
    context: tuple[int, ...],
    token: int | None,
    best: int | None,
) -> bool:
    """Whether the baseline, sampling after `context`, prefers `best` to `token` beyond rounding."""
    subject, settings = baseline.subject, case.settings
    # The output so far becomes prompt, which these settings treat otherwise.
    on_output = settings.presence_penalty or settings.frequency_penalty or settings.min_new_tokens
    held = not subject.bound.keys().isdisjoint((*FILTERS, "prompt"))
    if on_output or held or "temperature" not in subject.takes or token is None or best is None:
        return False
    cold = dataclasses.replace(settings, temperature=_COLD, top_k=0, top_p=1.0, min_p=0.0)
    one = dataclasses.replace(case, prompts=(context,), max_new_tokens=1, settings=cold)
    try:
        drawn = Counter(output.tokens for output in baseline.outputs(*[one] * _COLD_DRAWS))
    except Declined:
        return False
    wins, losses = drawn[best,], drawn[token,]
    return float(binomial_at_least(wins, wins + losses, _TIED_SHARE)) <= baseline.run.alpha


def _exactly(
    run: Run,
    ours: Mapping[CheckedOutput, float],
    theirs: Mapping[CheckedOutput, float],
    case: DecoderCase,
    tolerance: float,
    paths: int,
) -> Finding:
    outputs = sorted({output.tokens for output in (*ours, *theirs)})
    masses = [_by_key(distribution, lambda tokens: tokens) for distribution in (ours, theirs)]
    distance = total_variation(*(np.array([side[o] for o in outputs]) for side in masses))
    message = (
        f"Total variation from the baseline over {len(outputs)} sequences: {distance:.3g} "
        f"(exact, {paths:,} paths; allowed {tolerance:.2g})."
    )
    details = {"tv": distance, "tolerance": tolerance, "paths": paths}
    if distance <= tolerance:
        verdict = "pass" if distance <= run.resolution else "inconclusive"
        details["bound"] = distance
        return run.finding("distribution", verdict, message, method="exact", details=details)
    where, witness = _witness(ours, theirs, case)
    return run.finding(
        "distribution",
        "fail",
        f"{where}\n{message}",
        method="exact",
        details=details,
        witness=witness,
    )


def _by_sampling(
    run: Run,
    sides: Sequence[Experiment],
    kept: Counter[CheckedOutput],
    case: DecoderCase,
    tolerance: float,
) -> Finding:
    """Compare two samples, over bins that a separate pilot sample has chosen."""
    pilot = sides[0].sample(_PILOT // 2) + sides[1].sample(_PILOT // 2)
    keys: list[Callable[[tuple[int, ...]], Hashable]] = [lambda tokens: tokens]
    keys += [lambda tokens, i=i: tokens[i : i + 1] for i in range(case.max_new_tokens)]  # type: ignore[misc]
    binnings = [_binning(pilot, key) for key in keys]
    # Two samples have twice the variance of one, so they need twice the size.
    planned, sizes = plan_looks(run, _EVEN, factor=2)
    sets = (np.arange(1, 2 ** (_BINS - 1))[:, None] >> np.arange(_BINS)) & 1
    sets = np.concatenate([sets, 1 - sets])
    samples: list[Counter[CheckedOutput]] = [Counter(), Counter()]
    for size in sizes:
        for side, sample in zip(sides, samples, strict=True):
            sample.update(side.sample(size - sample.total()))
        counts = [[_counted(sample, binning) for sample in samples] for binning in binnings]
        p_value = len(counts) * min(difference_p_value(a, b, sets, tolerance) for a, b in counts)
        distance = max(total_variation(a / size, b / size) for a, b in counts)
        upper = distance + math.sqrt(2) * upper_margin(size, planned, RISK)
        failed = p_value <= run.alpha / len(sizes)
        if failed or (upper <= run.resolution and p_value > SUSPICION):
            break
    kept.update(samples[0])
    details = {"samples": size, "tv": distance, "tolerance": tolerance, "p_value": min(p_value, 1)}
    over = f"Total variation from the baseline over {_BINS} bins of outputs"
    if failed:
        where, witness = _witness(samples[0], samples[1], case)
        message = (
            f"{where}\n{over}: {distance:.3g} in {size:,} samples a side (p-value {p_value:.1g})."
        )
        return run.finding(
            "distribution", "fail", message, method="sample", details=details, witness=witness
        )
    message = (
        f"{over} is below {upper:.3g}, with {1 - RISK:.1%} confidence ({size:,} samples a side)."
    )
    verdict = "pass" if upper <= run.resolution else "inconclusive"
    if verdict != "pass":
        needed = samples_to_rule_out(_EVEN, run.resolution, RISK)
        message += f" max_samples={4 * max(size, needed)} should settle it."
    details["bound"] = upper
    return run.finding("distribution", verdict, message, method="sample", details=details)


def _by_key(
    outputs: Mapping[CheckedOutput, float], key: Callable[[tuple[int, ...]], Hashable]
) -> Counter:
    weights: Counter = Counter()
    for output, weight in outputs.items():
        weights[key(output.tokens)] += weight  # type: ignore[assignment]
    return weights


def _binning(pilot: Counter[CheckedOutput], key: Callable[[tuple[int, ...]], Hashable]) -> Binning:
    """Bins of about equal mass, from the commonest values down. The last takes all unseen ones."""
    bins, current, mass, left = {}, 0, 0, pilot.total()
    for value, count in _by_key(pilot, key).most_common():
        bins[value] = current
        mass += count
        if mass >= left / (_BINS - current) and current < _BINS - 2:
            current, left, mass = current + 1, left - mass, 0
    return lambda tokens: bins.get(key(tokens), _BINS - 1)


def _counted(sample: Counter[CheckedOutput], binning: Binning) -> np.ndarray:
    counts = _by_key(sample, binning)
    return np.array([counts[index] for index in range(_BINS)])


def _witness(
    ours: Mapping[CheckedOutput, float], theirs: Mapping[CheckedOutput, float], case: DecoderCase
) -> tuple[str, Witness]:
    """The shortest beginning whose probability differs by at least half the most that any does."""
    gaps = []
    for length in range(1, case.max_new_tokens + 1):
        a, b = (_by_key(side, lambda tokens, n=length: tokens[:n]) for side in (ours, theirs))  # type: ignore[misc]
        shares = [(a[s] / a.total(), b[s] / b.total(), s) for s in a.keys() | b.keys()]
        gaps.append(max(shares, key=lambda each: (abs(each[0] - each[1]), each[2])))
    largest = max(abs(a - b) for a, b, _ in gaps)
    observed, expected, start = next(gap for gap in gaps if abs(gap[0] - gap[1]) >= largest / 2)
    message = (
        f"After prompt {brief(case.prompt)}, the output begins {list(start)} with probability "
        f"{observed:.4g}; the baseline gives {expected:.4g}."
    )
    return message, Witness(
        prompt=list(case.prompt),
        prefix=list(start[:-1]),
        token=start[-1] if start else None,
        expected=expected,
        observed=observed,
    )
