"""Token ids for a generation that came with only text, or with its tokens spelled out."""

import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise, repeat, takewhile
from typing import Any

from losscheck.errors import UsageError
from losscheck.probes import tokens as probe
from losscheck.subjects.spelling import spells
from losscheck.transcript import Generation

# With no tokenizer, a spelled-out token gets an id made from its text, beyond any vocabulary.
FIRST_STAND_IN = 2**32

_LOST = "\ufffd"  # what decoding leaves of a token that holds part of a character
_ALL_MASS = 0.999  # a list that a filter has shortened holds this much, after rounding
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_Names = Mapping[str, Sequence[int]]


def with_ids(generation: Generation, tokenizer: Any) -> Generation:
    """Fill in the ids that are missing, and mark those that are a guess as `retokenised`."""
    if generation.failure:
        return generation
    if tokenizer is None:
        return generation.model_copy(update=_stand_ins(generation))
    generation = with_spelled_ids(generation, tokenizer)
    generation = generation.model_copy(update=_prompt_ids(generation, tokenizer))
    if generation.token_ids is None and generation.token_texts is None:
        if generation.reasoning:  # the tokens that frame it are lost, and with them the context
            unknown = {"token_ids": [], "retokenised": True, "exact_tokens": 0}
            return generation.model_copy(update=unknown)
        if _is_probes(tokenizer) and (exact := _from_probe_text(generation, tokenizer)):
            return exact
    if generation.token_texts is not None and generation.top_logprobs is None:
        generation = _from_spellings(generation, _vocabulary(tokenizer))
    if generation.token_ids is None or generation.exact_tokens == len(generation.token_ids):
        generation = _from_text(generation, tokenizer)
    return generation


def with_spelled_ids(generation: Generation, tokenizer: Any) -> Generation:
    """`generation`, less its ids if they do not spell its text."""
    ids, text = generation.token_ids, generation.text
    if not (text and ids and tokenizer and generation.output_is_exact):
        return generation
    if max(ids) >= _size(tokenizer):  # models have more rows than tokens, and these print nothing
        return generation
    added = _added(tokenizer)
    special = [*tokenizer.all_special_tokens, *(added[token] for token in added.keys() & ids)]
    return (
        generation if spells(tokenizer.decode(ids), text, special) else generation.text_alone("ids")
    )


@lru_cache(maxsize=2)
def _size(tokenizer: Any) -> int:
    return len(tokenizer)


@lru_cache(maxsize=2)
def _added(tokenizer: Any) -> Mapping[int, str]:
    return {token: piece for piece, token in tokenizer.get_added_vocab().items()}


@lru_cache(maxsize=2)
def _is_probes(tokenizer: Any) -> bool:
    alike = _size(tokenizer) == probe.VOCABULARY_SIZE
    return alike and tokenizer.get_vocab() == probe.tokenizer_json()["model"]["vocab"]


def _from_probe_text(generation: Generation, tokenizer: Any) -> Generation | None:
    """A probe's text has one tokenisation, and its only token that prints nothing is the EOS."""
    text, stated = generation.text or "", generation.settings
    if _LOST in text or stated.get("ignore_eos"):
        return None
    ids = _encode(tokenizer, text, special=False)
    fields: dict[str, Any] = {"token_ids": ids}
    if stated.get("stop") and generation.finish_reason != "length":  # its tokens are cut off too
        fields |= {"retokenised": True, "exact_tokens": len(ids)}
    return generation.model_copy(update=fields)


def _stand_ins(generation: Generation) -> dict[str, Any]:
    texts = generation.token_texts
    if texts is None or generation.top_logprobs is not None:
        return {}
    ids = generation.token_ids or [_stand_in(text) for text in texts]
    fields: dict[str, Any] = {"token_ids": ids}
    tables = generation.top_logprobs_by_text
    if tables is not None and len(tables) == len(texts) == len(ids):
        fields["top_logprobs_by_text"] = tables = _without_collisions(tables, texts)
        fields["top_logprobs"] = [
            {token if name == text else _stand_in(name): value for name, value in table.items()}
            if table is not None and not _may_collide(text)
            else None
            for token, text, table in zip(ids, texts, tables, strict=True)
        ]
    return fields


def _without_collisions(
    tables: Sequence[dict[str, float] | None], texts: Sequence[str]
) -> list[dict[str, float] | None]:
    """Drop each list in which two tokens may share a name, as `\u2581the` and `the` can.

    The second overwrites the first, which leaves the list short, and mostly out of order.
    """
    sizes = [
        len(table) - (list(table)[-1] == text)  # vLLM adds the chosen token to a full list
        for table, text in zip(tables, texts, strict=True)
        if table
    ]
    full = max(sizes, default=0)

    def is_sound(table: dict[str, float]) -> bool:
        values = list(table.values())
        short = len(values) < full and sum(math.exp(min(v, 0)) for v in values) < _ALL_MASS
        by_name = list(table) == sorted(table)  # as a JSON tool may leave them
        return not short and (by_name or all(a >= b for a, b in pairwise(values[:-1])))

    return [table if table and is_sound(table) else None for table in tables]


def _stand_in(text: str) -> int:
    return FIRST_STAND_IN + zlib.crc32(text.encode(errors="surrogatepass"))


def _may_collide(text: str) -> bool:
    return not text or _LOST in text


def _prompt_ids(generation: Generation, tokenizer: Any) -> dict[str, Any]:
    """The prompt's ids. They count as the subject's own where its count of them agrees."""
    ids, count = generation.prompt_token_ids, generation.prompt_token_count
    if ids is not None and count in (None, len(ids)):
        return {}
    if ids is None:
        chat = generation.messages
        text = generation.prompt if chat is None else chat_text(tokenizer, chat)
        if text is None:
            return {}
        ids = _encode(tokenizer, text, special=chat is None)
    if count == len(ids) or (count is None and not generation.messages and _is_probes(tokenizer)):
        return {"prompt_token_ids": ids}
    bos = tokenizer.bos_token_id
    if bos is not None and count == len(ids) + 1:
        ids = [bos, *ids]
    elif count == len(ids) - 1 and ids[:1] == [bos]:
        ids = ids[1:]
    return {"prompt_token_ids": ids, "retokenised": True, "prompt_retokenised": True}


def chat_text(tokenizer: Any, messages: list[dict[str, Any]]) -> str | None:
    """The chat as the tokenizer's template lays it out; None if it has no template."""
    if not getattr(tokenizer, "chat_template", None):
        return None
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program, and raises what it likes
        raise UsageError(f"the model's chat template refuses these messages: {error}") from error


def _encode(tokenizer: Any, text: str, *, special: bool) -> list[int]:
    text = text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair
    return list(tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])


def _from_text(generation: Generation, tokenizer: Any) -> Generation:
    """Ids for the text beyond the tokens that are known."""
    known, text = generation.token_ids or [], generation.text or ""
    before = [*(generation.prompt_token_ids or [])[-8:], *known]
    lead = tokenizer.decode(before)
    shown = lead[len(tokenizer.decode(before[: len(before) - len(known)])) :]
    rest = text[len(shown) :] if text.startswith(shown) else ""
    ids = _encode(tokenizer, rest, special=False)
    if tokenizer.decode(before + ids) != lead + rest:  # it put a space before the first word
        alone, joined = (_encode(tokenizer, t, special=False) for t in (lead, lead + rest))
        ids = joined[len(alone) :] if joined[: len(alone)] == alone else ids
    fields = {"token_ids": known + ids, "retokenised": True, "exact_tokens": len(known)}
    for name in ("logprobs", "top_logprobs", "ranks"):
        if generation.exact_tokens is not None and (values := getattr(generation, name)):
            fields[name] = [*values[: len(known)], *[None] * len(ids)]
    return generation.model_copy(update=fields)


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
    partial = [(content[token].decode("latin-1"), token) for name, token in shown if _LOST in name]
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


def _from_spellings(generation: Generation, vocabulary: _Vocabulary) -> Generation:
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


def _certain(text: str, names: _Names) -> bool:
    return len(names.get(text, ())) == 1 and not _may_collide(text)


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
                if wanted.startswith(data, at) and _LOST.encode() not in data:
                    longer[at + len(data)] += [(*way, token) for way in ways[:2]]
                elif token in vocabulary.special:
                    longer[at] += [(*way, token) for way in ways[:2]]
        paths = longer
    complete = paths.get(len(wanted), [])
    return list(complete[0]) if len(complete) == 1 else None
