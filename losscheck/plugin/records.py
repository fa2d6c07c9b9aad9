"""How evidence gets from a test to the controller: as JSON text on pytest's own test report.

xdist carries that from any worker, local or remote, so no shared folder is needed.
"""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import pytest

_ATTRIBUTE = "losscheck_records"


@dataclass(frozen=True)
class Place:
    """Where a parametrised test stands among those of its subject."""

    before: str  # its id up to the scenario, and after it: the same for all of them
    label: str
    after: str
    total: int  # the subject's number of scenarios
    expected_failures: dict[str, str]

    def test(self, name: str) -> str:
        return self.before + name + self.after


@dataclass(frozen=True)
class SavedResult:
    body: dict[str, Any]  # a report as `to_dict` gives it, or a shard's evidence
    place: Place | None = None
    shard: tuple[int, int] | None = None
    xfail_reason: str | None = None  # the reason, if its test failed as expected


PENDING = pytest.StashKey[list[SavedResult]]()


def add(item: pytest.Item | None, record: SavedResult) -> None:
    if item is not None:
        item.stash.setdefault(PENDING, []).append(record)
        if record.shard is None:
            item.user_properties += junit_properties(record.body)


def attach(item: pytest.Item, result: pytest.TestReport) -> None:
    """Move the records that `item` has gathered to the report of its latest phase."""
    pending, item.stash[PENDING] = item.stash.get(PENDING, []), []
    if result.skipped and hasattr(result, "wasxfail"):
        pending = [replace(record, xfail_reason=result.wasxfail) for record in pending]
    setattr(result, _ATTRIBUTE, json.dumps([asdict(record) for record in pending]))


def carried_by(result: pytest.TestReport) -> list[SavedResult] | None:
    """None for a test that does not use losscheck."""
    text = getattr(result, _ATTRIBUTE, None)
    return None if text is None else [_record(**fields) for fields in json.loads(text)]


def _record(body: dict[str, Any], place: Any, shard: Any, xfail_reason: str | None) -> SavedResult:
    return SavedResult(body, place and Place(**place), shard and tuple(shard), xfail_reason)


def junit_properties(body: dict[str, Any]) -> list[tuple[str, object]]:
    from losscheck.report import Report, printable
    from losscheck.report.text import describe_finding

    report = Report.model_validate(body)
    return [
        ("losscheck.subject", printable(report.subject)),
        ("losscheck.verdict", report.verdict),
        *((f"losscheck.{printable(f.label)}", describe_finding(f)) for f in report.findings),
    ]
