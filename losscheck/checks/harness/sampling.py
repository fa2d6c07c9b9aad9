"""Sampling a scenario until it is settled, and putting the decision into words."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from losscheck.checks.harness.run import DEFAULT_RESOLUTION, Run
from losscheck.report import Chart, Finding, Series
from losscheck.report.exhibits import against_the_target
from losscheck.settings import engine_of
from losscheck.stats.distance import lower_bound, samples_to_rule_out
from losscheck.stats.sequential import RISK, Decision, Tally, decide, further_looks, look_sizes

TalliesAt = Callable[[int], Mapping[str, Sequence[Tally]]]

# The samples that a scenario will plan for without `max_samples`: a few minutes' worth. A finer
# resolution is answered "inconclusive", with the number that it needs, and not by running for days.
_UNASKED, _UNASKED_IF_CHEAP = 200_000, 5_000_000


def settle(
    run: Run,
    tallies_at: TalliesAt,
    cells: np.ndarray,
    *,
    least: int = 0,
    further: int = 0,
    explain: Callable[[Decision], dict[str, Any]],
    orders: Mapping[str, list[str]],
) -> Finding:
    """The `distribution` finding for a sample that `tallies_at` draws as it is asked.

    `cells` is the distribution over which a pass must bound the TV, which sets the sample size.
    A subject that has not failed by then goes on to `further` samples. `explain` gives the fields
    that locate a failure. `orders` lists the engines behind each distribution.
    """
    resolution = run.resolution
    if run.options.shard:
        return _part(run, tallies_at, resolution, orders)
    planned, sizes = plan_looks(run, cells, least)
    if further > planned:
        planned, sizes = further, further_looks(sizes, planned, further, run.options.max_samples)
    # The other half of alpha is for `too_many`.
    decision = decide(tallies_at, sizes, planned, run.alpha / 2, resolution)
    finding = conclude(decision, run.scenario.name, resolution, run.alpha, orders)
    return with_location(finding, explain(decision)) if decision.verdict == "fail" else finding


def with_location(finding: Finding, located: dict[str, Any]) -> Finding:
    """A failed finding, led by the fields that say where it went wrong."""
    return finding.model_copy(
        update=located
        | {
            "message": f"{located['message']}\n{finding.message}",
            "charts": [*located.get("charts", []), *finding.charts],
        }
    )


def plan_looks(
    run: Run, cells: np.ndarray, least: int = 0, factor: int = 1
) -> tuple[int, list[int]]:
    """The sample size that a pass should need, and the sizes at which to look."""

    def needed(resolution: float) -> int:
        return max(least, factor * samples_to_rule_out(cells, resolution, RISK))

    planned, most = needed(run.resolution), run.options.max_samples
    if most is None and planned > (_UNASKED_IF_CHEAP if least else _UNASKED):
        most = 2 * needed(DEFAULT_RESOLUTION)  # still enough to find a plain fault
    sizes = look_sizes(planned if most is None else min(planned, most), most)
    return min(planned, sizes[-1]), sizes


def conclude(
    decision: Decision,
    scenario: str,
    resolution: float,
    alpha: float,
    orders: Mapping[str, list[str]],
) -> Finding:
    last = decision.looks[-1]
    widest, worst = last.widest, last.worst
    details: dict[str, Any] = {
        "samples": widest.samples,
        "tv": widest.distance,
        "tolerance": widest.tolerance,
        "p_value": last.p_value,
        "alpha": alpha,
    }
    if decision.verdict == "fail":
        details["tv_lower"] = lower_bound(widest.counts, widest.probabilities, RISK)
        message = (
            f"Total variation over {widest.name}: {widest.distance:.3g} in {widest.samples:,} "
            f"samples, where noise gives about {last.noise:.2g} (allowed {widest.tolerance:.2g}). "
            f"The counts of {worst.name} have a p-value of {max(last.p_value, 1e-300):.1g}."
        )
    else:
        details["bound"] = last.upper
        details |= order_details(orders, decision.unrefuted)
        message = (
            f"Total variation over {widest.name} is below {last.upper:.3g}, with "
            f"{1 - RISK:.1%} confidence ({widest.samples:,} samples)."
        )
    if decision.verdict == "inconclusive":
        needed = samples_to_rule_out(widest.probabilities, resolution, RISK)
        message += (
            f" A pass must rule out {resolution:.3g}; max_samples="
            f"{max(2 * needed, 4 * widest.samples)} should settle it."
        )
    return Finding(
        check="distribution",
        verdict=decision.verdict,
        message=message,
        scenario=scenario,
        method="sample",
        details=details,
        charts=_charts(decision),
    )


def order_details(orders: Mapping[str, list[str]], fitting: Sequence[str]) -> dict[str, Any]:
    """The engines whose order fits, where the scenario can tell orders apart."""
    return (
        {
            "orders": list(
                dict.fromkeys(engine_of(name) for each in fitting for name in orders[each])
            )
        }
        if len(orders) > 1
        else {}
    )


def _part(
    run: Run, tallies_at: TalliesAt, resolution: float, orders: Mapping[str, list[str]]
) -> Finding:
    """One shard's counts, for `merge_shards` to add up and judge."""
    size = run.options.budget
    assert run.options.shard and size
    index, count = run.options.shard
    tallies = {
        distribution: [
            [t.name, t.counts.tolist(), t.probabilities.tolist(), t.tolerance, t.bounds]
            for t in tallies
            if t.mergeable
        ]
        for distribution, tallies in tallies_at(size).items()
    }
    part = {
        "tallies": tallies,
        "resolution": resolution,
        "alpha": run.alpha,
        "orders": dict(orders),
    }
    return run.finding(
        "distribution",
        "inconclusive",
        f"Shard {index + 1} of {count} holds {size:,} samples. Merge the shards for a verdict.",
        method="sample",
        details={"shard": part},
    )


def _charts(decision: Decision) -> list[Chart]:
    """A fail is drawn where it went wrong, by `with_location`."""
    charts = [_convergence(decision)] if len(decision.looks) > 1 else []
    widest = decision.looks[-1].widest
    if decision.verdict == "fail" or not widest.samples:
        return charts
    title, observed = f"The sample over {widest.name}", widest.counts / widest.samples
    return [against_the_target(title, "cell", widest.probabilities, observed), *charts]


def _convergence(decision: Decision) -> Chart:
    looks = decision.looks
    return Chart(
        title="Total variation against sample size",
        x_label="samples",
        y_label="total variation",
        x=[float(look.widest.samples) for look in looks],
        series=[
            Series(name="sampling noise", y=[look.noise for look in looks], style="band"),
            Series(name="observed", y=[look.widest.distance for look in looks]),
            Series(name="upper bound", y=[look.upper for look in looks], style="limit"),
        ],
        log_x=True,
        log_y=True,
    )
