"""A report as Markdown, to paste into a bug report."""

import re
from collections.abc import Iterator

from losscheck.render import outline
from losscheck.render.outline import one_line
from losscheck.report import Divergence, Finding, Report, Table, printable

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
    yield f"{outline.MEANINGS[report.verdict]} ({_text(report.kind)}: {outline.tally(report)})"
    if reach := outline.reach(report):
        yield _text(reach)
    divergences = outline.divergences(report)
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
    for group in outline.problems(report):
        for finding in group.shown:
            yield from _finding(finding)
        if labels := [finding.label for finding in group.folded]:
            yield f"{len(labels)} more like that: {_text(', '.join(labels))}"
    for check, findings in outline.passes(report).items():
        yield f"### PASS {_text(check)}"
        yield _lines(outline.summarise_passes(findings))
        if len(findings) <= outline.PASSES_IN_FULL:
            yield from (_table(table) for finding in findings for table in finding.tables)


def _finding(finding: Finding) -> Iterator[str]:
    yield f"### {finding.verdict.upper()} {_text(finding.label)}"
    yield _lines(finding.message)
    if finding.cause:
        yield f"**Fits:** {_text(finding.cause)}"
    if finding.replay:
        yield "**Replay:**"
        yield _fenced(finding.replay)
    yield from map(_table, finding.tables)


def _divergence(divergence: Divergence) -> Iterator[str]:
    yield f"### {divergence.cause.upper()}: {outline.heading_of(divergence)}"
    lines = [f"prompt     {outline.tail(divergence.prompt_text, _CONTEXT)}"]
    for role, side, token in outline.sides_of(divergence):
        lines.append(f"{role:<11}{one_line(side.name)}: {token}")
        lines.append(" " * 11 + "".join(outline.excerpt(divergence, side, _CONTEXT)))
    yield _fenced("\n".join(line for line in lines if line.strip() not in ("", "prompt")))
    if divergence.explanation:
        yield _text(divergence.explanation)
    if divergence.next_step:
        yield f"**Next:** {_text(divergence.next_step)}"
    yield from map(_table, divergence.tables)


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
