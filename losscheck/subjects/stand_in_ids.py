"""Ids for named tokens where there is no tokenizer."""

import math
import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from losscheck.subjects.spelling import may_collide
from losscheck.transcript import Generation

# A spelled-out token gets an id made from its text, beyond any vocabulary.
FIRST_STAND_IN = 2**32

_ALL_MASS = 0.999  # a list that a filter has shortened holds this much, after rounding


def stand_ins(generation: Generation) -> dict[str, Any]:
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
            if table is not None and not may_collide(text)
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
