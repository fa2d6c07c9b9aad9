"""Whether tokens spell a text, allowing for all that an honest server does to its text."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

PART_OF_A_CHARACTER = "\ufffd"  # what decoding leaves of a token that holds one

# What a special token looks like. A server may print it or not, or split its reply there.
_MARK = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
# Tokenizers add, strip and tidy spaces, and part of a character has no text of its own.
_UNSEEN = re.compile(r"[\s\x00-\x1f\x7f\ufffd\ud800-\udfff]+")
_BEYOND_ASCII = re.compile(r"[^!-~]+")
_ESCAPED_BYTE = re.compile(r"<0x([0-9A-F]{2})>|\\x([0-9a-f]{2})")


@dataclass(frozen=True)
class Fit:
    """How tokens stand to a text.

    whole: they spell it, perhaps after a part that it leaves out, such as reasoning.
    longer: the first `count` spell it, and more follow, as when a stop is cut from the text.
    gaps: one of the two lacks parts of the other.
    other: they spell something else.
    """

    kind: Literal["whole", "longer", "gaps", "other"]
    count: int = 0


def fit_of_names(names: Sequence[str], text: str) -> Fit:
    """By the names that a server gives its tokens. All the styles of naming agree on ASCII."""
    pieces = [_BEYOND_ASCII.sub("", _unescaped(name)) for name in names]
    marks = {piece for piece in pieces if _MARK.fullmatch(piece)}
    wanted = _without(marks, _BEYOND_ASCII.sub("", text))
    pieces = ["" if piece in marks else piece for piece in pieces]
    spelled = _without(marks, "".join(pieces))
    if spelled.endswith(wanted) or not wanted:
        return Fit("whole")
    if (start := spelled.find(wanted)) >= 0:
        ends = accumulate(map(len, pieces))
        return Fit("longer", sum(end <= start + len(wanted) for end in ends))
    return Fit("gaps" if _within(spelled, wanted) or _within(wanted, spelled) else "other")


def spells(decoded: str, text: str, special: Collection[str]) -> bool:
    """Whether ids that decode as `decoded` can be the output whose text is `text`.

    The text may lack reasoning or a stop, or begin with the prompt.
    """
    # Decoders differ in how many of its neighbours an invalid byte takes with it.
    unseen = _BEYOND_ASCII if PART_OF_A_CHARACTER in decoded + text else _UNSEEN
    marks = {unseen.sub("", mark) for mark in special}
    spelled, wanted = (_without(marks, unseen.sub("", each)) for each in (decoded, text))
    return wanted in spelled or (bool(spelled) and wanted.endswith(spelled))


def prints(name: str) -> bool:
    return bool(name) and not _MARK.fullmatch(name)


def may_collide(name: str) -> bool:
    """Whether other tokens are likely to have this name too."""
    return not name or PART_OF_A_CHARACTER in name


def _unescaped(name: str) -> str:
    if name.startswith(("<0x", "bytes:\\x", "\\x")):
        return _ESCAPED_BYTE.sub(_character, name.removeprefix("bytes:"))
    return name


def _character(match: re.Match[str]) -> str:
    return chr(int(match[1] or match[2], 16))


def _without(marks: Collection[str], text: str) -> str:
    for mark in sorted(marks, key=lambda mark: (-len(mark), mark)):
        text = text.replace(mark, "")
    return text


def _within(part: str, whole: str) -> bool:
    rest = iter(whole)
    return all(character in rest for character in part)
