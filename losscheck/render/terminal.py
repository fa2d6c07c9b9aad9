"""A report for the terminal: the verdict, what went wrong, then briefly what went right.

Everything goes through `Text`, which rich does not read as markup.
"""

import io
from collections.abc import Iterator
from typing import IO

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table as Grid
from rich.text import Text

from losscheck.render import outline
from losscheck.render.outline import one_line
from losscheck.report import Divergence, Finding, Report, Table, printable

_COLOURS = {
    "pass": "green",
    "fail": "red",
    "error": "magenta",
    "inconclusive": "yellow",
    "warning": "yellow",
}
# What fits on a screen or two. The HTML and JSON reports hold everything.
_DIVERGENCES = 5
_LABELS = 8
_ROWS = 16
_CONTEXT = 60  # characters on each side of a divergence


def to_terminal(report: Report, stream: IO[str] | None = None) -> str:
    """The text to write to `stream`, in colour if that is a terminal."""
    screen = Console(file=stream or io.StringIO())
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        force_terminal=screen.is_terminal,
        width=screen.width if screen.is_terminal else 200,
    )
    for part in _parts(report):
        # The terminal wraps lines itself, so that a replay command is copied in one piece.
        console.print(part, soft_wrap=isinstance(part, Text))
    return "".join(line.rstrip(" ") + "\n" for line in buffer.getvalue().splitlines())


def _parts(report: Report) -> Iterator[RenderableType]:
    yield _heading(report.verdict, f"{report.subject}  ({report.kind}: {outline.tally(report)})")
    if reach := outline.reach(report):
        yield _body(reach)
    divergences = outline.divergences(report)
    for divergence in divergences[:_DIVERGENCES]:
        yield from _divergence(divergence)
    if rest := divergences[_DIVERGENCES:]:
        labels = [f"{divergence.prompt_index} ({divergence.cause})" for divergence in rest]
        yield Text(f"\nPrompts that also diverge: {_some(labels)}")
    for part in outline.by_subject(report):
        if part is not report:
            yield Text()
            yield _heading(part.verdict, f"== {part.subject}  ({outline.tally(part)})")
        if part is report or any(finding.verdict != "pass" for finding in part.findings):
            yield from _findings(part)
    if report.notes or report.untested:
        yield Text()
    yield from (_body(note, "Note: ", indent="") for note in report.notes)
    yield from (_body(item, "Not tested: ", indent="") for item in report.untested)


def _findings(report: Report) -> Iterator[RenderableType]:
    for group in outline.problems(report):
        for finding in group.shown:
            yield from _finding(finding)
        if group.folded:
            labels = [finding.label for finding in group.folded]
            yield Text()
            yield _heading(group.verdict, f"{len(labels)} more like that: {_some(labels)}")
    for check, findings in outline.passes(report).items():
        yield Text()
        yield _heading("pass", check)
        yield _body(outline.summarise_passes(findings))
        if len(findings) <= outline.PASSES_IN_FULL:
            yield from (_table(table) for finding in findings for table in finding.tables)


def _finding(finding: Finding) -> Iterator[RenderableType]:
    yield Text()
    yield _heading(finding.verdict, finding.label)
    yield _body(finding.message)
    if finding.cause:
        yield _body(finding.cause, "Fits: ")
    if finding.replay:
        yield _body(finding.replay, "Replay: ")
    yield from map(_table, finding.tables)


def _divergence(divergence: Divergence) -> Iterator[RenderableType]:
    colour = _COLOURS[outline.verdict_of(divergence)]
    yield Text()
    yield Text.assemble(
        (divergence.cause.upper(), f"bold {colour}"), "  ", (outline.heading_of(divergence), "bold")
    )
    if divergence.prompt_text:
        yield _body(outline.tail(divergence.prompt_text, _CONTEXT), "prompt     ")
    for role, side, token in outline.sides_of(divergence):
        yield _body(f"{one_line(side.name)}: {token}", f"{role:<11}")
        before, marked, after = outline.excerpt(divergence, side, _CONTEXT)
        if marked:
            yield Text.assemble(" " * 13, (before, "dim"), (marked, f"reverse {colour}"), after)
    if divergence.explanation:
        yield _body(divergence.explanation)
    if divergence.next_step:
        yield _body(divergence.next_step, "Next: ")
    yield from map(_table, divergence.tables)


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


def _heading(verdict: str, text: str) -> Text:
    return Text.assemble(
        (verdict.upper(), f"bold {_COLOURS[verdict]}"), "  ", (one_line(text), "bold")
    )


def _body(text: str, lead: str = "", indent: str = "  ") -> Text:
    # Later lines are indented too, so that no text can pose as a verdict.
    return Text.assemble(indent, (lead, "cyan"), printable(text).replace("\n", "\n  "))


def _some(labels: list[str]) -> str:
    return ", ".join(labels[:_LABELS]) + ", ..." * (len(labels) > _LABELS)
