"""A report for the terminal: one screen, or with `verbose` everything.

Everything goes through `Text`, which rich does not read as markup.
"""

import io
from collections.abc import Iterable, Iterator
from typing import IO

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table as Grid
from rich.text import Text

from losscheck.render import outline
from losscheck.report import Divergence, Report, Table, answer, patterns
from losscheck.report.problems import problems_of
from losscheck.report.screen import COLUMNS, screen
from losscheck.report.text import BLANK, Line, finding_lines, heading, one_line

_COLOURS = {
    "pass": "green",
    "fail": "red",
    "error": "magenta",
    "inconclusive": "yellow",
    "warning": "yellow",
}
_ROWS = 40  # of a table. The HTML and JSON reports hold them all
_CONTEXT = 60  # characters on each side of a divergence


def to_terminal(report: Report, stream: IO[str] | None = None, *, verbose: bool = False) -> str:
    """The text to write to `stream`. On a terminal it is coloured, and broken between words."""
    target = Console(file=stream or io.StringIO())
    width = target.width if target.is_terminal else None
    buffer = io.StringIO()
    console = Console(file=buffer, force_terminal=target.is_terminal, width=width or 200)
    columns = min(width or COLUMNS, COLUMNS)
    parts: Iterable[Line | Table] = (
        _everything(report) if verbose else screen(report, "--verbose", columns)
    )
    for part in parts:
        if isinstance(part, Table):
            console.print(_table(part))
        else:
            console.print(_coloured(part, width), soft_wrap=True)
    return "".join(line.rstrip(" ") + "\n" for line in buffer.getvalue().splitlines())


def _everything(report: Report) -> Iterator[Line | Table]:
    yield heading(report.verdict, answer.title(report))
    yield from outline.opening(report)
    for divergence in patterns.worst_first(report.divergences):
        yield from _divergence(divergence)
    for part in outline.by_subject(report):
        if part is not report:
            yield from (BLANK, heading(part.verdict, f"== {part.subject}  ({answer.tally(part)})"))
        for problem in problems_of(part):
            for finding in (problem.first, *problem.others):
                yield from (BLANK, *finding_lines(finding))
                yield from finding.tables
        for check, findings in outline.passes(part).items():
            yield from (BLANK, heading("pass", check))
            yield from (Line("", text) for text in outline.list_passes(findings))
            if len(findings) <= outline.PASSES_IN_FULL:
                yield from (table for finding in findings for table in finding.tables)
    yield from [BLANK] * bool(report.notes or report.untested)
    yield from (Line("Not tested", item) for item in report.untested)
    yield from (Line("Note", note) for note in report.notes)


def _divergence(divergence: Divergence) -> Iterator[Line | Table]:
    verdict = patterns.verdict_of(divergence)
    yield from (BLANK, Line(divergence.cause.upper(), patterns.heading_of(divergence), verdict))
    yield from patterns.outputs_of(divergence, _CONTEXT)
    if divergence.explanation:
        yield Line("Why", divergence.explanation)
    yield from divergence.tables


def _coloured(line: Line, width: int | None) -> Text:
    """The terminal breaks a replay command itself, so that it is copied in one piece."""
    whole = width is None or line.verbatim
    text = Text(str(line) if whole else "\n".join(line.wrapped(width or COLUMNS)))
    if line.verdict:
        text.stylize("bold")
        text.stylize(_COLOURS[line.verdict], 0, len(line.lead))
    elif line.lead:
        text.stylize("cyan", 0, len(f"  {line.lead}:"))
    return text


def _table(table: Table) -> RenderableType:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        grid.add_column(Text(one_line(column)), overflow="fold")
    for row in table.rows[:_ROWS]:
        grid.add_row(*(Text(one_line(cell)) for cell in row))
    block = Grid.grid()
    block.add_row(Text(one_line(table.title), "italic"))
    block.add_row(grid)
    if len(table.rows) > _ROWS:
        block.add_row(Text(f"and {len(table.rows) - _ROWS} more rows, in the HTML report", "dim"))
    return Padding(block, (1, 0, 0, 2), expand=False)
