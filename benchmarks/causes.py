"""How often a fail names its right cause, and how often a wrong one."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.common import table, write_report
from benchmarks.unseen_faults import UNSEEN
from losscheck.checks.kinds import check
from losscheck.faults import CATALOGUE
from losscheck.report import Finding


class Row(NamedTuple):
    name: str
    mechanism: str
    finding: str  # with its method
    cause: str
    result: str  # right, none, wrong or not caught


def planted(names: Iterable[str] = CATALOGUE) -> Iterator[Row]:
    for name in names:
        fault = CATALOGUE[name]
        findings = check(fault.subject, only=fault.caught_by, **fault.options).findings
        found = next((each for each in findings if each.verdict == fault.verdict), None)
        cause = found and found.cause
        right = found and fault.is_explained_by(found)
        yield Row(name, fault.mechanism, _finding(found), cause or "", _result(found, cause, right))


def unseen(names: Iterable[str] = UNSEEN) -> Iterator[Row]:
    for name in names:
        fault = UNSEEN[name]
        findings = check(fault.subject, only=fault.caught_by, **fault.options).findings
        found = next((each for each in findings if each.verdict == "fail"), None)
        cause = found and found.cause
        parts = re.split(r"; (?=only)|, and (?=only)", cause or "")
        right = all(any(re.search(true, part) for true in fault.true) for part in parts)
        yield Row(name, fault.mechanism, _finding(found), cause or "", _result(found, cause, right))


def _finding(found: Finding | None) -> str:
    if not found:
        return ""
    return ", ".join(filter(None, (f"`{found.label}`: {found.verdict}", found.method)))


def _result(found: object, cause: object, right: object) -> str:
    return "not caught" if not found else "none" if not cause else "right" if right else "wrong"


def section(title: str, method: str, rows: Sequence[Row]) -> str:
    counts = Counter(row.result for row in rows)
    summary = (
        f"**{counts['right']} of {len(rows)} ({counts['right'] / len(rows):.0%}) get the right "
        f"cause, and {counts['wrong']} a wrong one.** {counts['none']} get none, and "
        f"{counts['not caught']} are not caught by their scenario."
    )
    cells = [(f"`{row.name}`", *row[1:]) for row in rows]
    columns = ["Fault", "Mechanism", "Finding", "Cause given", "Result"]
    return "\n\n".join([f"## {title}", method, summary, table(columns, cells)])


def write(known: Sequence[Row], new: Sequence[Row]) -> None:
    write_report(
        "causes",
        "Causes of faults",
        "The target is the right cause for 90% of faults, and a wrong one for none. Each fault is "
        "run on one scenario of its default check. A scenario has the same seed and share of "
        "alpha alone as in the full check, so the full check shows the fault too. A cause "
        "that only names a trigger, such as "
        '"only with top_k", counts as right if the fault does need it.',
        section(
            "Planted faults",
            "These are all of `CATALOGUE`, and the causes were developed on them. One is right if "
            "it holds the words that the catalogue states, and names no condition that the fault "
            "does not need.",
            known,
        ),
        section(
            "Unseen faults",
            "These are in `benchmarks/unseen_faults.py`. They are model-written and "
            "model-labelled, by the author of the causes, after that code was finished and before "
            "any of them was run. A cause is right if each of its parts is among the fault's true "
            "statements. One fault, `stops_within_a_block`, got a wrong cause and led to a fix, so "
            "it is no longer unseen.",
            new,
        ),
    )


def main() -> None:
    write(list(planted()), list(unseen()))


if __name__ == "__main__":
    main()
