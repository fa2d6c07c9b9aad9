"""Lines of plain text, in which users' text stays text."""

import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from losscheck.report.findings import Finding


class Line(NamedTuple):
    """A statement and the word that leads it. With a `verdict`, it is a heading."""

    lead: str
    text: str
    verdict: str | None = None
    verbatim: bool = False  # a command or an output: it is never broken or shortened

    def __str__(self) -> str:
        if self.verdict:
            return f"{self.lead}  {one_line(self.text)}"
        # Later lines are indented too, so that no text can pose as a verdict.
        if not self.lead:
            return textwrap.indent(printable(self.text), "  ")
        return f"  {self.lead}: " + printable(self.text).replace("\n", "\n    ")

    def wrapped(self, width: int) -> list[str]:
        indent = " " * 4
        return [
            row
            for part in str(self).split("\n")
            for row in textwrap.wrap(part, width, subsequent_indent=indent, break_on_hyphens=False)
            or [""]
        ]


BLANK = Line("", "")


def heading(verdict: str, text: str) -> Line:
    return Line(verdict.upper(), text, verdict)


def printable(text: str) -> str:
    """`text` with control characters, other than newlines, spelled out as escapes."""
    return "".join(
        ascii(char)[1:-1] if char != "\n" and unicodedata.category(char)[0] == "C" else char
        for char in text
    )


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def some(items: Iterable[str], most: int, separator: str = ", ") -> str:
    """The first few that differ, and how many follow."""
    distinct = list(dict.fromkeys(items))
    if len(distinct) > most + 1:
        distinct[most:] = [f"and {len(distinct) - most:,} more"]
    return separator.join(distinct)


def sentence(text: str) -> str:
    return text if text.endswith(".") else f"{text}."


def as_text(lines: Sequence[Line]) -> str:
    return "\n".join(map(str, lines))


def finding_lines(finding: Finding) -> list[Line]:
    lines = [heading(finding.verdict, finding.label), Line("", finding.message)]
    if finding.cause:
        lines.append(Line("Likely cause", finding.cause))
    if finding.replay:
        lines.append(Line("Replay", finding.replay, verbatim=True))
    return lines


def describe_finding(finding: Finding) -> str:
    return as_text(finding_lines(finding))
