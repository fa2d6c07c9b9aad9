"""A report as Markdown, to paste into a bug report."""

import re
import textwrap
from collections.abc import Iterable, Iterator

from losscheck.render import outline
from losscheck.report import Divergence, Finding, Report, Table, answer, patterns, printable
from losscheck.report.problems import problems_of
from losscheck.report.text import Line, as_text, finding_lines, one_line

# GitHub takes 65,536 characters in a comment.
_DIVERGENCES = 10
_CONTEXT = 200
_ROWS = 30

# What could start markup: anywhere, or only at the start of a line. An underscore between two
# letters or digits cannot, and neither can a bracket that no parenthesis follows.
_MARKUP = re.compile(r"[\\`*<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])|\](?=\()|^\[|^[-+](?!\d)")
_LIST_NUMBER = re.compile(r"^(\d+)(?=[.)](?: |$))")


def to_markdown(report: Report) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def _blocks(report: Report) -> Iterator[str]:
    yield f"## losscheck: {report.verdict.upper()} for {_text(report.subject)}"
    yield f"({_text(report.kind)}: {answer.tally(report)})"
    yield from _statements(outline.opening(report))
    divergences = patterns.worst_first(report.divergences)
    for divergence in divergences[:_DIVERGENCES]:
        yield from _divergence(divergence)
    if rest := divergences[_DIVERGENCES:]:
        labels = ", ".join(f"{found.prompt_index} ({found.cause})" for found in rest)
        yield f"Prompts that also diverge: {labels}"
    for part in outline.by_subject(report):
        if part is not report:
            yield f"## {part.verdict.upper()} for {_text(part.subject)}"
        yield from _findings(part)
    for title, items in (
        ("What the verdict rests on", report.notes),
        ("Not tested", report.untested),
    ):
        if items:
            yield f"### {title}"
            yield "\n".join(f"- {_text(item)}" for item in items)
    for title, values in (("Options", report.options), ("Versions", report.environment)):
        pairs = [f"{name} {value}" for name, value in values.items() if value not in (None, [])]
        if pairs:
            yield f"**{title}:** {_text(', '.join(pairs))}"


def _findings(report: Report) -> Iterator[str]:
    for problem in problems_of(report):
        yield from _finding(problem.first)
        if labels := [finding.label for finding in problem.others]:
            yield f"{len(labels)} more like that: {_text(', '.join(labels))}"
    for check, findings in outline.passes(report).items():
        yield f"### PASS {_text(check)}"
        yield _lines(outline.summarise_passes(findings))
        if len(findings) <= outline.PASSES_IN_FULL:
            yield from (_table(table) for finding in findings for table in finding.tables)


def _finding(finding: Finding) -> Iterator[str]:
    yield f"### {finding.verdict.upper()} {_text(finding.label)}"
    opening, traceback, frames = finding.message.partition("\nTraceback")
    yield _lines(opening)
    if traceback:
        yield _fenced(traceback.lstrip() + frames)
    yield from _statements(finding_lines(finding)[2:])
    yield from map(_table, finding.tables)


def _divergence(divergence: Divergence) -> Iterator[str]:
    yield f"### {divergence.cause.upper()}: {patterns.heading_of(divergence)}"
    yield _fenced(textwrap.dedent(as_text(patterns.outputs_of(divergence, _CONTEXT))))
    if divergence.explanation:
        yield _text(divergence.explanation)
    yield from map(_table, divergence.tables)


def _statements(lines: Iterable[Line]) -> Iterator[str]:
    for line in lines:
        if line.verbatim:
            yield from (f"**{line.lead}:**", _fenced(line.text))
        else:
            yield f"**{line.lead}:** {_text(line.text)}"


def _table(table: Table) -> str:
    rows = [[_text(cell) for cell in row] for row in (table.columns, *table.rows[:_ROWS])]
    rows.insert(1, ["---"] * len(table.columns))
    more = f" (the first {_ROWS} rows of {len(table.rows)})" * (len(table.rows) > _ROWS)
    lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([f"**{_text(table.title)}**{more}", "", *lines])


def _lines(text: str) -> str:
    return "\\\n".join(_text(line) for line in text.split("\n") if line.strip())


def _text(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", one_line(text).strip())
    return _LIST_NUMBER.sub(r"\1\\", escaped)


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{printable(text)}\n{fence}"
