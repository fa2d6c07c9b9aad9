"""Token ids from the names that a server gives its tokens, in any style of naming."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat, takewhile
from typing import Any

from losscheck.subjects.spelling import PART_OF_A_CHARACTER, may_collide
from losscheck.transcript import Generation

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_Names = Mapping[str, Sequence[int]]


def from_names(generation: Generation, tokenizer: Any) -> Generation:
    """With the ids of its tokens and alternatives, as far as their names leave no doubt."""
    vocabulary = _vocabulary(tokenizer)
    texts, tables = generation.token_texts or [], generation.top_logprobs_by_text
    spelled = [*texts, *(name for table in tables or () for name in table or ())]
    names = max(vocabulary.styles, key=lambda style: sum(name in style for name in spelled))
    fields: dict[str, Any] = {}
    if tables is not None:
        own = zip(texts, generation.logprobs or (), strict=False)
        chosen = chain(([pair] for pair in own), repeat([]))
        by_id = [_by_id(table, next(chosen), names) for table in tables]
        fields |= {"top_logprobs": by_id, "top_logprobs_by_text": None}
    if generation.token_ids is not None:
        return generation.model_copy(update=fields)
    ids = _spelling(texts, generation.text or "", names, vocabulary)
    if ids is None:
        ids = [names[text][0] for text in takewhile(lambda text: _certain(text, names), texts)]
    if len(ids) < len(texts):
        fields |= {"exact_tokens": len(ids), "token_bytes": None}
    return generation.model_copy(update=fields | {"token_ids": ids})


@dataclass(frozen=True)
class _Vocabulary:
    content: Mapping[int, bytes]
    special: frozenset[int]
    styles: tuple[_Names, ...]  # the ways in which servers spell a token


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: Any) -> _Vocabulary:
    pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
    added = set(tokenizer.get_added_vocab().values())
    backend = getattr(tokenizer, "backend_tokenizer", None)
    byte_level = backend and "ByteLevel" in json.dumps(json.loads(backend.to_str())["decoder"])
    content = {
        token: piece.encode() if token in added else _piece_bytes(piece, bool(byte_level))
        for token, piece in pieces.items()
    }
    # A model writes a byte as a byte piece only where no ordinary piece spells it.
    ordinary = {content[t] for t, piece in pieces.items() if not _BYTE_PIECE.fullmatch(piece)}
    used = [
        token
        for token, piece in pieces.items()
        if not (_BYTE_PIECE.fullmatch(piece) and content[token] in ordinary)
    ]
    shown = [(content[token].decode(errors="replace"), token) for token in used]
    partial = [
        (content[token].decode("latin-1"), token)
        for name, token in shown
        if PART_OF_A_CHARACTER in name
    ]
    as_shown = _grouped(shown)
    styles = [as_shown, _grouped((piece, token) for token, piece in pieces.items())]
    if byte_level:
        styles.append(_grouped(shown + partial))  # SGLang spells a partial token in Latin-1
    else:  # decoded alone, a piece loses its leading space
        styles.insert(0, _grouped((tokenizer.decode([token]), token) for token in used))
    return _Vocabulary(content, frozenset(tokenizer.all_special_ids), tuple(styles))


_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100.
_AS_LATIN_1 = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), start=256))


def _piece_bytes(piece: str, byte_level: bool) -> bytes:
    if byte_level:
        return piece.translate(_AS_LATIN_1).encode("latin-1", errors="replace")
    match = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else piece.replace("\u2581", " ").encode()


def _grouped(pairs: Iterable[tuple[str, int]]) -> _Names:
    groups = defaultdict(list)
    for name, token in pairs:
        groups[name].append(token)
    return dict(groups)


def _certain(text: str, names: _Names) -> bool:
    return len(names.get(text, ())) == 1 and not may_collide(text)


def _by_id(
    table: Mapping[str, float] | None, chosen: Iterable[tuple[str, float | None]], names: _Names
) -> dict[int, float] | None:
    """The alternatives, as far down as each is certain: a list with holes would mislead."""
    listed = (table or {}).items()
    doubtful = (v for name, v in (*listed, *chosen) if v is not None and not _certain(name, names))
    floor = max(doubtful, default=-math.inf)
    return {names[name][0]: value for name, value in listed if value > floor} or None


def _spelling(
    texts: Sequence[str], text: str, names: _Names, vocabulary: _Vocabulary
) -> list[int] | None:
    """The one sequence of tokens, spelled as `texts`, whose bytes make up `text`."""
    wanted = text.encode(errors="replace")
    paths: dict[int, list[tuple[int, ...]]] = {0: [()]}  # by the bytes used; two show a doubt
    for name in texts:
        longer: dict[int, list[tuple[int, ...]]] = defaultdict(list)
        for token in names.get(name, ()):
            data = vocabulary.content[token]
            for at, ways in paths.items():
                if wanted.startswith(data, at) and PART_OF_A_CHARACTER.encode() not in data:
                    longer[at + len(data)] += [(*way, token) for way in ways[:2]]
                elif token in vocabulary.special:
                    longer[at] += [(*way, token) for way in ways[:2]]
        paths = longer
    complete = paths.get(len(wanted), [])
    return list(complete[0]) if len(complete) == 1 else None
