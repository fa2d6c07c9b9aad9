"""What no single test can judge: a scenario's shards together, and a subject's scenarios."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from losscheck.errors import UsageError
from losscheck.plugin.outcomes import Outcome, outcome_of
from losscheck.plugin.records import Place, SavedResult
from losscheck.plugin.replays import replayed_by
from losscheck.plugin.scenario import AUDIT, without_left_out
from losscheck.report import Finding, Report


@dataclass(frozen=True)
class Judgement:
    test: str  # an id in the manner of the tests that it is about
    record: SavedResult
    outcome: Outcome | None  # None if it is no news, and only goes into the report
    text: str


def judge_groups(records: Sequence[SavedResult]) -> list[Judgement]:
    shards = _grouped((r for r in records if r.shard), lambda place: place.test(place.label))
    merged = [_merge(place, group) for place, group in shards]
    whole = [*(r for r in records if not r.shard), *(judgement.record for judgement in merged)]
    subjects = _grouped(whole, lambda place: place.test(""))
    return [*merged, *(_review(place, group) for place, group in subjects)]


def _grouped(
    records: Iterable[SavedResult], key: Callable[[Place], Hashable]
) -> Iterator[tuple[Place, list[SavedResult]]]:
    groups: dict[Hashable, tuple[Place, list[SavedResult]]] = {}
    placed = [(record.place, record) for record in records if record.place]
    for place, record in sorted(placed, key=lambda pair: pair[0].test(pair[0].label)):
        groups.setdefault(key(place), (place, []))[1].append(record)
    yield from groups.values()


def _merge(place: Place, group: list[SavedResult]) -> Judgement:
    # A shard that ran twice, as under `--dist each`, drew the same samples: it counts once.
    # If only one of its runs met a fault, as on one host, that one stands.
    runs = sorted(group, key=lambda record: record.body.get("verdict") in ("fail", "error"))
    parts = {record.shard: record.body for record in runs if record.shard}
    count = next(iter(parts))[1]
    test = place.test(f"{place.label}-merged")
    try:
        if missing := [str(i + 1) for i in range(count) if (i, count) not in parts]:
            raise UsageError(
                f"only {len(parts)} of the {count} shards finished (not {', '.join(missing)})"
            )
        report = _merger(place)([parts[shard] for shard in sorted(parts)])
    except UsageError as error:
        message = f"The shards cannot be judged: {error}."
        finding = Finding(check="run", verdict="inconclusive", message=message)
        report = Report(kind="shards", subject=test, findings=[finding])
    # Only the same shards draw the same samples, so the whole test is replayed.
    report = replayed_by(place.before.partition("[")[0], without_left_out(report))
    return _judged(test, report, place)


def _merger(place: Place) -> Callable[..., Report]:
    if place.label == AUDIT:
        from losscheck.auditing.shards import merge_audit

        return merge_audit
    from losscheck.checks.shards import merge_shards

    return merge_shards


def _review(place: Place, group: list[SavedResult]) -> Judgement:
    """What a single call of the check would have concluded after its last scenario."""
    from losscheck.checks import ranks
    from losscheck.checks.harness.conclusion import (
        ALL_DECLINED,
        CENTRAL,
        judges_tokens,
        settle_order,
    )

    reports = [Report.model_validate(record.body) for record in group]
    findings = [finding for report in reports for finding in report.findings if finding.scenario]
    concluded = (ranks.one_convention if reports[0].kind == "ranks" else settle_order)(findings)
    ran = len({record.place.label.partition("[")[2] for record in group if record.place})
    missing = place.total - ran
    # A finding of "run" already says why the subject's tokens were not judged.
    told = any(f.check in ("ranks", "run") for report in reports for f in report.findings)
    audited = place.label == AUDIT and any(report.findings for report in reports)
    declined = [c for r in reports for c in r.coverage if c.declined and c.check in CENTRAL]
    enough_ran = not missing or (len(declined) > 1 and findings)
    if enough_ran and not (told or audited or judges_tokens(findings)):
        concluded = [Finding(check="run", verdict="inconclusive", message=ALL_DECLINED)]
    update = {
        "findings": concluded,
        "divergences": [],
        "coverage": [],
        "untested": [f"{missing} of its {place.total} scenarios did not run"] * (missing > 0),
        "seconds": 0.0,
    }
    together = replace(place, label="together")
    judgement = _judged(place.test("together"), reports[0].model_copy(update=update), together)
    quiet = judgement.outcome in ("passed", "skipped")
    return replace(judgement, outcome=None) if quiet else judgement


def _judged(test: str, report: Report, place: Place) -> Judgement:
    outcome, text = outcome_of(report, place.label, place.expected_failures)
    record = SavedResult(
        report.to_dict(), place, xfail_reason=text if outcome == "xfailed" else None
    )
    return Judgement(test, record, outcome, text)
