"""Where a wrong distribution is first wrong, and which known mistake fits it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from losscheck.checks.harness.distribution import SequenceDistribution
from losscheck.checks.harness.outputs import CheckedOutput, after
from losscheck.judges import mechanisms
from losscheck.report import Witness
from losscheck.report.exhibits import against_the_target

Mistakes = Mapping[str, Sequence[NDArray]]
"""For each mistake, the rows that it would give in place of each step of a distribution."""

# A cause is named when it accounts for this share of the squared deviation. Given one weight for
# each prefix, a wrong cause accounts for a quarter by chance, so that freer fit must do better.
_FIT_BY_POSITION, _FIT_BY_PREFIX = 0.9, 0.97

# A leak comes in any size. Any other mistake is either made or not, so a faint trace of one is
# more likely the shadow of something else. The first position is drafted always or never.
_LEAK = "some draft tokens are accepted without a fair test, so q leaks into the output."
_LEAST_WEIGHT, _LEAST_FIRST_WEIGHT = 0.3, 0.8


def explain(
    distribution: SequenceDistribution,
    outputs: Mapping[CheckedOutput, float],
    prompt: Sequence[int],
    mistakes: Mistakes,
    sampled: bool,
) -> dict[str, Any]:
    """The message, witness, cause and chart for outputs, by mass or by count, that failed."""
    emitted = [np.zeros_like(step.p) for step in distribution.steps]
    for output, weight in outputs.items():
        for depth, token in enumerate(output.tokens):
            emitted[depth][distribution.row_of(output.tokens[:depth]), token] += weight
    depth, row, token = _first_deviation(distribution, emitted, sampled)
    expected = distribution.steps[depth].p[row]
    observed = emitted[depth][row] / max(emitted[depth][row].sum(), 1e-300)
    prefix = distribution.prefix_of(depth, row)
    digits = int(np.clip(2 - np.log10(abs(observed[token] - expected[token]) + 1e-12), 3, 9))
    measure = "frequency" if sampled else "probability"
    return {
        "message": (
            f"{after(prompt, prefix)}, token {token} has {measure}"
            f" {observed[token]:.{digits}f}; the target gives {expected[token]:.{digits}f}."
        ),
        "witness": Witness(
            prompt=list(prompt),
            prefix=prefix,
            token=token,
            expected=expected[token],
            observed=observed[token],
        ),
        "cause": _best_fit(distribution, emitted, mistakes, sampled),
        "charts": [against_the_target(after(prompt, prefix), "token", expected, observed)],
    }


def speculation_mistakes(p: Sequence[NDArray], q: Sequence[NDArray]) -> dict[str, list[NDArray]]:
    """The known mistakes of a verifier, for the target's steps `p` and the draft's steps `q`."""

    def drafted(mechanism: Any) -> list[NDArray]:
        pairs = zip(map(torch.from_numpy, p), map(torch.from_numpy, q), strict=False)
        return [*(mechanism(a, b).numpy() for a, b in pairs), *p[len(q) :]]

    return {
        "after a rejection the token is drawn from p, not from max(p - q, 0).": drafted(
            mechanisms.resample_from_p
        ),
        "after a rejection the token is drawn from the next position's row.": [
            *(
                np.minimum(a, b)
                + np.einsum("rx,rxv->rv", (b - a).clip(min=0), following.reshape(*a.shape, -1))
                for a, b, following in zip(p, q, p[1:], strict=False)
            ),
            p[-1],
        ],
        "drafts are chosen by argmax, but verified against the soft q.": drafted(
            mechanisms.argmax_drafts
        ),
        _LEAK: drafted(lambda _, draft: draft),
        "the draft and the draw after its rejection share their noise.": drafted(
            mechanisms.shared_noise
        ),
        "tokens are chosen or verified by argmax (for a greedy subject, pass greedy=True).": [
            mechanisms.point_mass(torch.from_numpy(rows)).numpy() for rows in p
        ],
        "a token is drawn from the previous position's row.": [
            p[0],
            *(np.repeat(rows, rows.shape[-1], axis=0) for rows in p[:-1]),
        ],
    }


def _first_deviation(
    distribution: SequenceDistribution, emitted: Sequence[NDArray], sampled: bool
) -> tuple[int, int, int]:
    """The shortest prefix whose deviation is at least half the largest, and its worst token."""
    sizes = []
    for step, weights in zip(distribution.steps, emitted, strict=True):
        expected = weights.sum(-1, keepdims=True) * step.p
        scale = np.sqrt(expected * (1 - step.p) + 1) if sampled else 1  # in standard errors
        sizes.append(np.abs(weights - expected) / scale)
    largest = max(size.max() for size in sizes)
    depth = next(depth for depth, size in enumerate(sizes) if size.max() >= largest / 2)
    row, token = np.unravel_index(sizes[depth].argmax(), sizes[depth].shape)
    return depth, int(row), int(token)


def _best_fit(
    distribution: SequenceDistribution,
    emitted: Sequence[NDArray],
    mistakes: Mistakes,
    sampled: bool,
) -> str | None:
    """A mistake bites only at some positions, so each is fitted as a mixture with the target."""
    if (
        distribution.vocabulary < 3 or not mistakes
    ):  # with two tokens, any deviation fits any mistake
        return None
    weights = np.concatenate([step.sum(-1) for step in emitted])
    seen = weights > 0
    weights = weights[seen]
    p = np.concatenate([step.p for step in distribution.steps])[seen]
    observed = np.concatenate(emitted)[seen] / weights[:, None]
    depths = np.concatenate([np.full(len(step), d) for d, step in enumerate(emitted)])[seen]
    noise = float((1 - (observed**2).sum(-1)).sum()) if sampled else 0.0
    total = float(weights @ ((observed - p) ** 2).sum(-1)) - noise

    def share(cause: str, groups: NDArray) -> float:
        direction = np.concatenate(mistakes[cause])[seen] - p
        along = np.bincount(groups, weights * (direction * (observed - p)).sum(-1))
        length = np.bincount(groups, weights * (direction**2).sum(-1))
        mixture = (along / np.maximum(length, 1e-300)).clip(0, 1)
        least = _LEAST_WEIGHT if along.argmax() else _LEAST_FIRST_WEIGHT
        if cause != _LEAK and mixture[along.argmax()] < least:
            return 0.0
        mixed = mixture[groups, None] * direction
        return 1 - (float(weights @ ((observed - p - mixed) ** 2).sum(-1)) - noise) / total

    fits = [(depths, _FIT_BY_POSITION)]
    if len(p) >= 8 and not sampled:
        fits.append((np.arange(len(p)), _FIT_BY_PREFIX))
    for groups, needed in fits if total > 0 else ():
        shares = {cause: round(share(cause, groups), 3) for cause in mistakes}
        if (best := max(shares.values())) >= needed:
            return _either([cause for cause in shares if shares[cause] == best])
    return None


def _either(causes: Sequence[str]) -> str | None:
    """Mistakes that fit equally are not told apart. Three or more say too little."""
    if len(causes) == 2:
        return f"either {causes[0].removesuffix('.')}, or {causes[1]}"
    return causes[0] if len(causes) == 1 else None
