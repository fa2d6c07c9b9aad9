"""A report on one screen: the answer, then as much of the rest as fits.

Only problems may overrun it, so a pass never does.
"""

import re
import textwrap
from collections.abc import Iterable, Sequence

from losscheck.report import answer
from losscheck.report.data import Report
from losscheck.report.problems import Problem, problems_of, wording
from losscheck.report.text import BLANK, Line, heading, some

ROWS, COLUMNS = 24, 100
IN_PYTHON = "losscheck.render.to_terminal(report, verbose=True)"

_IN_FULL, _IN_BRIEF = 3, 5  # problems
_FEW_PASSES = 3  # so few are quoted, not counted
_SCENARIO = re.compile(r" \([^()]*\)$")
# The order in which the parts are given what room is left.
_BY_NEED = ("warnings", "untested", "divergences", "covered", "bounds", "passed", "notes")

Versions = list[list[Line]]
"""The ways to show one part of the screen, from the shortest to the fullest."""


def screen(report: Report, more: str = IN_PYTHON, width: int = COLUMNS) -> list[Line]:
    """`more` is how a reader gets the rest."""
    problems = problems_of(report)
    parts: dict[str, Versions] = {"title": [[heading(report.verdict, answer.title(report))]]}
    if report.verdict == "pass":
        parts |= _of_a_pass(report, problems, width)
    else:
        parts["problems"] = [[*_problems(report, problems), BLANK, *answer.passed(report)]]
    parts |= {
        "engine": [[_cut(line, 1, width) for line in answer.engine(report)]],
        "untested": _listing("Not tested", report.untested, width),
        "notes": [[], *_listing("Note", report.notes, width, names_the_rest=False)],
        "more": [[Line("More", f"{more} shows every finding, table and note.")]],
    }
    return _fitted(parts, width)


def _of_a_pass(report: Report, warnings: Sequence[Problem], width: int) -> dict[str, Versions]:
    def cut(lines: Iterable[Line], rows: int) -> list[Line]:
        return [_cut(line, rows, width) for line in lines]

    passes = [finding for finding in report.findings if finding.verdict == "pass"]
    quoted = [Line("Passed", f"{each.label}: {each.message}") for each in passes[:_FEW_PASSES]]
    covered, harmless = answer.covered(report), cut(answer.harmless(report), 2)
    examples = [answer.example_of(each) for each in answer.with_verdict(report, "pass")[:1]]
    warned = [f"{answer.name_of(each, report)}: {each.first.message}" for each in warnings]
    return {
        "divergences": [harmless, *([*harmless, *lines] for lines in examples)],
        "passed": [cut(answer.passed(report), 2), *[quoted] * (len(passes) <= _FEW_PASSES)],
        "covered": [cut(covered[:1], 3), *(covered[:count] for count in range(1, ROWS))],
        "bounds": [cut(answer.bounds(report), 2), answer.bounds(report)],
        "warnings": _listing("Warning", warned, width),
    }


def _problems(report: Report, problems: Sequence[Problem]) -> list[Line]:
    if not problems:
        return [Line("Unsettled", answer.NOTHING_JUDGED)]
    lines: list[Line] = []
    for place, problem in enumerate(problems[: _IN_FULL + _IN_BRIEF]):
        if place or report.kind == "pytest":
            lines += [BLANK, heading(problem.verdict, answer.name_of(problem, report))]
        told = answer.answer_to(problem, report)
        if not place or (place < _IN_FULL and problem.verdict in ("fail", "error")):
            lines += [line for line in told if line.lead != "Next" or line not in lines]
            lines += answer.evidence_of(problem, report)
        else:
            lines.append(Line("", problem.first.message.partition("\n")[0]))
            lines += [line for line in told if line.lead in ("Likely cause", "Trigger", "Replay")]
    if rest := problems[_IN_FULL + _IN_BRIEF :]:
        names = some((answer.name_of(each, report) for each in rest), _IN_BRIEF, "; ")
        lines += [BLANK, heading(rest[0].verdict, f"also {names}")]
    return lines


def _listing(lead: str, items: Sequence[str], width: int, names_the_rest: bool = True) -> Versions:
    """More and more of `items` in full. Each of the others is named by its opening words."""
    distinct = _without_repeats(items)
    versions = []
    for count in range(min(len(distinct), ROWS) + 1):
        lines = [Line(lead, item) for item in distinct[:count]]
        if names_the_rest and (rest := distinct[count:]):
            topics = some((item.partition(": ")[0] for item in rest), 2 * ROWS, "; ")
            lines.append(_cut(Line(lead, f"({len(rest):,} in brief) {topics}"), 2, width))
        versions.append(lines)
    return versions


def _without_repeats(items: Sequence[str]) -> list[str]:
    """A sentence that comes again with other figures, or for another scenario, stands once."""
    alike: dict[str, list[str]] = {}
    for item in items:
        alike.setdefault(wording(_SCENARIO.sub("", item)), []).append(item)
    return [first + f" (and {len(rest)} like it)" * bool(rest) for first, *rest in alike.values()]


def _cut(line: Line, rows: int, width: int) -> Line:
    """`line`, shortened to so many rows."""
    length = rows * width
    while len(line.wrapped(width)) > rows and length > 8:
        line = line._replace(text=textwrap.shorten(line.text, length, placeholder=" ..."))
        length -= 8
    return line


def _fitted(parts: dict[str, Versions], width: int) -> list[Line]:
    def height(lines: Iterable[Line]) -> int:
        return sum(len(line.wrapped(width)) for line in lines)

    chosen = {name: versions[0] for name, versions in parts.items()}
    for name in filter(parts.__contains__, _BY_NEED):
        room = ROWS - sum(height(lines) for other, lines in chosen.items() if other != name)
        fitting = (lines for lines in reversed(parts[name]) if height(lines) <= room)
        chosen[name] = next(fitting, chosen[name])
    return [line for lines in chosen.values() for line in lines]
