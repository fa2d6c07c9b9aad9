"""Long sampled outputs against a baseline's, where no two are alike and no distribution is known.

Each stretch of an output gets a score, and the two sides' scores are compared by rank. Whole
outputs are independent, so the test is exact however the tokens within one depend on each other.
It finds only gross faults, and bounds nothing.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from scipy.stats import mannwhitneyu

from losscheck.checks.decoder.calling import Decoder, DecoderCase
from losscheck.checks.harness.joint import with_inputs
from losscheck.checks.harness.outputs import violation_findings
from losscheck.report import Finding, Witness

# Outputs a side: to fit the scores, to pick a suspect, and to test that one alone. Sides of 10 that
# do not overlap give 1e-5, and sides of 40 give 2e-23.
_FIT, _SCREEN, _CONFIRM = 6, 10, 40
_SUSPECT = 0.003  # with 12 scores, a correct subject pays for the last step once in 30 checks
_STARTS = (0, 64, 128, 256, 512, 600)

Tokens = Sequence[int]
Score = Callable[[Tokens], float]


def compare_long(decoder: Decoder, baseline: Decoder, case: DecoderCase) -> Iterator[Finding]:
    run, seen = decoder.run, []

    def draw(count: int) -> list[list[Tokens]]:
        ours, theirs = (side.outputs(*[case] * count) for side in (decoder, baseline))
        seen.extend(ours)
        return [[output.tokens for output in side] for side in (ours, theirs)]

    def p_value(score: Score, sides: Sequence[Sequence[Tokens]]) -> float:
        values = np.array([score(tokens) for side in sides for tokens in side])
        ranks = np.lexsort((run.rng.random(len(values)), values)).argsort()  # ties fall at random
        return float(mannwhitneyu(*np.split(ranks, 2), method="exact").pvalue)

    fitted, screened = draw(_FIT), draw(_SCREEN)
    scores = [(start, score) for start in _STARTS for score in _scores(start, *fitted)]
    p_values = [p_value(score, screened) for _, score in scores]
    start, suspect = scores[int(np.argmin(p_values))]
    p = p_value(suspect, draw(_CONFIRM)) if min(p_values) < _SUSPECT else 1.0
    tokens = sum(len(output.tokens) for output in seen)
    run.calls.tokens += tokens
    details = {"samples": len(seen), "p_value": p}
    if p <= run.alpha:
        message = (
            f"In long outputs, pairs of tokens come at other rates than in the baseline's, most "
            f"clearly from token {start} on (p-value {p:.1g} in {_CONFIRM} outputs a side)."
        )
        witness = Witness(prompt=list(case.prompt))
        finding = run.finding(
            "distribution", "fail", message, method="sample", details=details, witness=witness
        )
    else:
        settled = p >= _SUSPECT**2  # a correct subject gets past both steps once in 3 million
        message = (
            f"In {len(seen)} long outputs a side, pairs of tokens come at the baseline's rates. "
            "This rules out only a gross fault."
            if settled
            else f"Long outputs seem to differ from the baseline's from token {start} on "
            f"(p-value {p:.1g}). `losscheck audit` can settle it."
        )
        verdict = "pass" if settled else "inconclusive"
        finding = run.finding("distribution", verdict, message, method="sample", details=details)
    yield with_inputs(finding, case.describe())
    broken = [violation for output in seen for violation in output.violations]
    yield from violation_findings(run, broken, f"{tokens:,} tokens")


def _scores(start: int, ours: Sequence[Tokens], theirs: Sequence[Tokens]) -> Iterator[Score]:
    """From `start` on: how likely the baseline makes an output, and how much more we do."""
    mine, plain = _bigrams([tokens[start:] for tokens in ours]), _bigrams(theirs)
    yield lambda tokens: plain(tokens[start:])
    yield lambda tokens: mine(tokens[start:]) - plain(tokens[start:])


def _bigrams(outputs: Sequence[Tokens]) -> Score:
    """The log-probability of tokens under the smoothed counts of pairs in `outputs`."""
    pairs = Counter(pair for tokens in outputs for pair in pairwise(tokens))
    firsts = Counter(token for tokens in outputs for token in tokens[:-1])
    size = len(firsts) + 1
    return lambda tokens: math.fsum(
        math.log((pairs[a, b] + 1) / (firsts[a] + size)) for a, b in pairwise(tokens)
    )
