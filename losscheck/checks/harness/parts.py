"""A scenario that is judged on several inputs in turn, and gives one finding for each check."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from losscheck.checks.harness.run import Run
from losscheck.report import Finding, worst


def judge_each(
    run: Run, parts: Mapping[str, Callable[[Run], Iterable[Finding]]]
) -> Iterator[Finding]:
    """Each part gets an equal share of alpha. The worst finding stands, or the weakest pass."""
    groups: dict[tuple[str, bool], dict[str, Finding]] = {}
    for name, judge in parts.items():
        for finding in judge(dataclasses.replace(run, alpha=run.alpha / len(parts))):
            groups.setdefault((finding.check, finding.verdict == "warning"), {})[name] = finding
    for group in groups.values():
        verdict = worst(each.verdict for each in group.values())
        alike = [each for each in group.values() if each.verdict == verdict] or [*group.values()]
        chosen = max(alike, key=_distance)
        if "shard" in chosen.details:
            chosen = _with_every_tally(chosen, group, run.alpha)
        elif chosen.verdict == "pass" and len(group) > 1:
            first, newline, rest = chosen.message.partition("\n")
            message = f"{first} It passed with each of: {', '.join(group)}.{newline}{rest}"
            chosen = chosen.model_copy(update={"message": message})
        yield chosen


def _distance(finding: Finding) -> Any:
    return finding.details.get("bound", finding.details.get("tv", 0))


def _with_every_tally(finding: Finding, group: Mapping[str, Finding], alpha: float) -> Finding:
    """A shard's counts, under names that keep the parts apart when shards are added up."""
    parts: dict[str, Any] = {name: each.details["shard"] for name, each in group.items()}
    whole: Any = finding.details["shard"]
    tallies = {
        distribution: [
            [f"({name}) {tally[0]}", *tally[1:]]
            for name, part in parts.items()
            for tally in part["tallies"][distribution]
        ]
        for distribution in whole["tallies"]
    }
    details = {"shard": whole | {"tallies": tallies, "alpha": alpha}}
    return finding.model_copy(update={"details": details})
