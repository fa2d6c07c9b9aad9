"""Splitting a large sample budget into shards, and judging their counts together."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from losscheck.checks.harness.conclusion import settle_order
from losscheck.checks.harness.sampling import conclude, with_location
from losscheck.checks.harness.tokens import explain_tallies
from losscheck.checks.kinds import check
from losscheck.errors import UsageError
from losscheck.judges.options import require_alike
from losscheck.report import Coverage, Finding, Report, with_shortfalls, worst
from losscheck.stats.sequential import Tally, decide
from losscheck.subjects.function import Subject

_SOURCE = "subject's source file"  # a host may hold a stale copy under the same name
_COUNTS = ("planned", "sent", "answered", "judged", "tokens")
_REACH = ("tokens_needed", "longest_prompt", "longest_output", "rows_at_once")


def check_shard(f: Callable[..., Any], *, shard: tuple[int, int], **options: Any) -> dict[str, Any]:
    """Draw shard i of n of each scenario's `max_samples`, on a random stream of its own."""
    part = check(f, shard=shard, **options).to_dict()
    part["options"][_SOURCE] = Subject(f).source_digest
    return part


def merge_shards(parts: Sequence[Mapping[str, Any]]) -> Report:
    """One report from every shard. Counts add up, and are judged once, at the full alpha."""
    reports = [Report.model_validate(part) for part in parts]
    shards: list[Any] = [report.options.get("shard") or [] for report in reports]
    if sorted(shards) != [[i, len(reports)] for i in range(len(reports))] or not reports:
        raise UsageError(f"merging needs each shard exactly once, and got {shards}")
    require_alike([{"subject": report.subject, **report.options} for report in reports])
    options = {name: value for name, value in reports[0].options.items() if name != _SOURCE}
    groups: dict[tuple[str, bool], list[Finding]] = defaultdict(list)
    for finding in (finding for report in reports for finding in report.findings):
        groups[finding.label, finding.verdict == "warning"].append(finding)
    findings = [
        _merged(group, len(reports))
        for group in groups.values()
        if group[0].scenario or group[0].verdict != "pass"
    ]
    coverage = _summed(reports)
    return reports[0].model_copy(
        update={
            "findings": with_shortfalls([*findings, *settle_order(findings)], coverage),
            "coverage": coverage,
            "notes": list(dict.fromkeys(note for report in reports for note in report.notes)),
            "untested": list(dict.fromkeys(item for report in reports for item in report.untested)),
            "options": options | {"shard": None, "shards": len(reports)},
            "seconds": sum(report.seconds for report in reports),
        }
    )


def _summed(reports: Sequence[Report]) -> list[Coverage]:
    """Each scenario's counts over all the shards, and the furthest that any of them reached."""
    rows: dict[str, list[Coverage]] = defaultdict(list)
    for each in (each for report in reports for each in report.coverage):
        rows[each.scenario].append(each)
    summed = []
    for parts in rows.values():
        values: dict[str, Any] = {name: sum(getattr(p, name) for p in parts) for name in _COUNTS}
        values |= {name: max(getattr(p, name) for p in parts) for name in _REACH}
        values["settings"] = list(dict.fromkeys(name for p in parts for name in p.settings))
        values["declined"] = next((p.declined for p in parts if p.declined), None)
        if not all(p.sent or p.declined for p in parts):  # in some shard it did not run
            values["declined"] = None
        summed.append(parts[0].model_copy(update=values))
    return summed


def _merged(findings: Sequence[Finding], shards: int) -> Finding:
    parts: list[Any] = [f.details["shard"] for f in findings if "shard" in f.details]
    if len(parts) < shards:  # not counts, or a shard crashed: the worst outcome stands
        verdict = worst(finding.verdict for finding in findings)
        return next((finding for finding in findings if finding.verdict == verdict), findings[0])
    tallies = {
        distribution: _added([part["tallies"][distribution] for part in parts])
        for distribution in parts[0]["tallies"]
    }
    size = max(tally.samples for each in tallies.values() for tally in each)
    alpha, resolution = parts[0]["alpha"] * shards, parts[0]["resolution"]
    decision = decide(lambda _: tallies, [size], max(size, 1), alpha, resolution)
    finding = conclude(decision, findings[0].scenario, resolution, alpha, parts[0]["orders"])
    if decision.verdict != "fail":
        return finding
    return with_location(finding, explain_tallies(decision))


def _added(shards: Sequence[Sequence[Any]]) -> list[Tally]:
    total: dict[str, Tally] = {}
    for name, counts, probabilities, tolerance, bounds in (t for shard in shards for t in shard):
        if before := total.get(name):
            counts, tolerance = before.counts + counts, max(before.tolerance, tolerance)
        total[name] = Tally(name, np.array(counts), np.array(probabilities), tolerance, bounds)
    return list(total.values())
