"""The figures that RL frameworks log, beside those that rounding alone predicts, and two charts.

The ratio of a token is the trainer's probability over the sampler's. The prediction takes the log
of each ratio to be normal, with the deviation of `gaps.deviation`.
"""

import math
from itertools import pairwise

import numpy as np

from losscheck.judges.rounding import LOWEST, Array
from losscheck.judges.trainer import gaps
from losscheck.judges.trainer.columns import Columns
from losscheck.judges.trainer.evidence import by_probability
from losscheck.report import Chart, Series, Table

_WORDS = {
    "kl_k1": "KL, k1",
    "kl_k3": "KL, k3",
    "mean_gap": "mean size of a gap",
    "largest_gap": "largest gap",
    "ratio_mean": "importance ratio, mean",
    "ratio_min": "importance ratio, least",
    "ratio_max": "importance ratio, most",
    "effective_sample_size": "effective sample size, by token",
    "effective_sample_size_by_sequence": "effective sample size, by sequence",
}
_POSITION_GROUPS = 12


def measured(columns: Columns) -> dict[str, float]:
    means = {name: total / columns.tokens for name, total in columns.sums.items()}
    ratio = 1 + means["ratio less 1"]
    return {
        "kl_k1": -means["gap"],
        "kl_k3": max(0.0, means["ratio less 1"] - means["gap"]),
        "mean_gap": means["size"],
        "largest_gap": float(max(columns.most, -columns.least)),
        "ratio_mean": ratio,
        "ratio_min": math.exp(columns.least),
        "ratio_max": math.exp(columns.most),
        "effective_sample_size": min(1.0, ratio**2 / means["squared ratio"]),
        "effective_sample_size_by_sequence": _by_sequence(columns.by_sequence[:2], columns.lines),
    }


def predicted(columns: Columns) -> dict[str, float]:
    variance = columns.sums["variance"] / columns.tokens
    largest = float(columns.most_deviation) * math.sqrt(2 * math.log(columns.tokens + 1))
    return {
        "kl_k1": variance / 2,
        "kl_k3": variance / 2,
        "mean_gap": columns.sums["deviation"] / columns.tokens * math.sqrt(2 / math.pi),
        "largest_gap": largest,
        "ratio_mean": 1.0,
        "ratio_min": math.exp(-largest),
        "ratio_max": math.exp(min(largest, -LOWEST)),
        "effective_sample_size": math.exp(-variance),
        "effective_sample_size_by_sequence": max(
            _by_sequence(columns.by_sequence[2:], columns.lines), 1 / columns.lines
        ),
    }


def _by_sequence(logs: Array, lines: int) -> float:
    log_sum, log_squares = logs
    return min(1.0, math.exp(min(2 * log_sum - log_squares - math.log(lines), 0)))


def table_of(found: dict[str, float], rounding: dict[str, float]) -> Table:
    return Table(
        title="The sampler against the trainer",
        columns=["", "measured", "rounding alone"],
        rows=[
            [words, f"{found[key]:.4g}", f"{rounding[key]:.4g}"] for key, words in _WORDS.items()
        ],
    )


def charts_of(sample: Array) -> list[Chart]:
    positions = sample["position"]
    edges = np.unique(np.linspace(0, positions.max() + 1, _POSITION_GROUPS + 1).astype(int))
    along = {
        (low + high - 1) / 2: sample[(positions >= low) & (positions < high)]
        for low, high in pairwise(edges)
    }
    across = {
        float(np.exp(np.median(rows["sampler"] + rows["trainer"]) / 2)): rows
        for rows in by_probability(sample).values()
        if len(rows)
    }
    return [
        _chart("The gap by position", "new token", along),
        _chart("The gap by probability", "the token's probability", across, log_x=True),
    ]


def _chart(title: str, x_label: str, groups: dict[float, Array], log_x: bool = False) -> Chart:
    groups = {x: rows for x, rows in groups.items() if len(rows)}
    gap = [rows["trainer"] - rows["sampler"] for rows in groups.values()]
    usual = [gaps.deviation(r["sampler"], r["trainer"], r["allowance"]) for r in groups.values()]
    return Chart(
        title=title,
        x_label=x_label,
        y_label="trainer less sampler, in nats",
        x=[*map(float, groups)],
        log_x=log_x,
        series=[
            Series(name="rounding alone", y=[*map(_root_mean_square, usual)], style="band"),
            Series(name="root mean square", y=[*map(_root_mean_square, gap)]),
            Series(name="mean", y=[float(each.mean()) for each in gap]),
        ],
    )


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))
