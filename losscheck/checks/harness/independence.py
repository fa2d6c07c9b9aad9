"""Whether outputs that should be independent are: rows of one batch, or successive calls."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from losscheck.checks.harness.run import Run
from losscheck.report import Finding
from losscheck.stats.pairs import dependence

# Sharing a coin or a noise vector correlates two outputs by 0.4 or more in these scenarios. At
# the default alpha a fail takes about 7 standard errors, and 600 pairs put 0.4 at 10.
PAIRS = 600


def judge_independence(
    run: Run, check: str, pairs: Mapping[str, tuple[NDArray, NDArray]], cause: str, alpha: float
) -> Finding:
    """`pairs` holds, under what each compares, two arrays of outputs `[N, positions]`."""
    results = {name: dependence(*map(_features, pair)) for name, pair in pairs.items()}
    name = min(results, key=results.__getitem__)
    p_value, correlation = min(1.0, results[name][0] * len(results)), results[name][1]
    count = len(pairs[name][0])
    details = {"pairs": count, "p_value": p_value, "correlation": correlation}
    if p_value <= alpha:
        message = (
            f"Given the same input, {name} are not independent: their tokens have a correlation "
            f"of {correlation:.2f} over {count} pairs (p-value {max(p_value, 1e-300):.1g})."
        )
        return run.finding(check, "fail", message, cause=cause, method="sample", details=details)
    message = f"No dependence between {' or '.join(pairs)}, in {count} pairs."
    if count < PAIRS:
        message += f" That is too few; max_samples={8 * PAIRS} would settle it."
        return run.finding(check, "inconclusive", message, method="sample", details=details)
    message += f" A correlation of {10 / math.sqrt(count):.1f} would have shown."
    return run.finding(check, "pass", message, method="sample", details=details)


def pairs_wanted(run: Run, outputs_per_pair: int) -> int:
    most = run.options.max_samples
    return min(PAIRS, max(1, most // outputs_per_pair)) if most else PAIRS


def _features(outputs: NDArray) -> NDArray:
    """Whether each position holds each of its four commonest values."""
    columns = []
    for column in outputs.T:
        values, counts = np.unique(column, return_counts=True)
        columns += [column == value for value in values[np.argsort(-counts, kind="stable")[:4]]]
    return np.stack(columns, -1)
