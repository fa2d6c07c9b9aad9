"""Records that hold many rollouts, and the user's own names for their fields."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from losscheck.errors import UsageError
from losscheck.transcript.generation import Generation
from losscheck.transcript.records import FileRecord
from losscheck.transcript.rollouts import COLUMNS, IDS, MASKS, NAMES
from losscheck.transcript.stated import APPLIED

# slime's debug files, prime-rl's TrainingBatch and verl's DataProto.
_HOLDERS = ("samples", "rollout_data", "examples", "batch")
_TEXTS = ("text", *NAMES["text"])
_BY_ROW = {*COLUMNS, *_TEXTS, "prompt", "input", "response_length", "response_lengths"}
_OURS = {*Generation.model_fields, *NAMES, "attention_mask", *APPLIED}


def field_names(given: Mapping[str, str] | Sequence[str] | str) -> dict[str, str]:
    """The file's names under ours, from a mapping or from words of the form OURS=THEIRS."""
    if not isinstance(given, Mapping):
        words = [given] if isinstance(given, str) else given
        given = dict(word.partition("=")[::2] for word in words)
    for ours, theirs in given.items():
        if not theirs:
            raise UsageError(f"--field takes OURS=THEIRS, not {ours!r}")
        if ours not in _OURS:
            raise UsageError(
                f"--field: losscheck has no field {ours!r}. Its own name comes first: one of "
                f"{', '.join(NAMES)}, or any other field or setting of a transcript"
            )
    return dict(given)


def renamed(record: FileRecord, names: Mapping[str, str]) -> FileRecord:
    """With each of `names` in place of any other field that could be read as it."""
    if not names or not isinstance(record.value, dict):
        return record

    def rename(fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        found = {ours: _at(record, fields, theirs) for ours, theirs in names.items()}
        rivals = {rival for ours in names for rival in NAMES.get(ours, ())}
        dropped = {*names.values(), *rivals, *(MASKS if "mask" in names else ())}
        return {name: value for name, value in fields.items() if name not in dropped} | found

    holder = _holder(record.value)
    if holder is None or any(theirs.split(".")[0] == holder for theirs in names.values()):
        return replace(record, value=rename(record.value))
    held = record.value[holder]
    held = [*map(rename, held)] if isinstance(held, list) else rename(held)
    return replace(record, value=record.value | {holder: held})


def _at(record: FileRecord, fields: dict[str, Any], name: str) -> Any:
    value: Any = fields
    for step in [name] if name in fields else name.split("."):
        if not isinstance(value, dict) or step not in value:
            has = ", ".join(value if isinstance(value, dict) else fields)[:400]
            raise record.refuse(f"--field names {name!r}, which is not among its fields: {has}")
        value = value[step]
    return value


def _holder(fields: dict[str, Any]) -> str | None:
    if not fields.keys().isdisjoint((*IDS, "text", "trainer_logprobs")):
        return None
    return next((name for name in _HOLDERS if isinstance(fields.get(name), list | dict)), None)


def rows_of(record: FileRecord) -> Iterator[FileRecord]:
    """One record for each rollout in `record`, which holds one, a list of them, or columns."""
    if not isinstance(fields := record.value, dict):
        yield record
        return
    rows: Sequence[Any] | None
    if holder := _holder(fields):
        held, shared = fields[holder], {k: v for k, v in fields.items() if k != holder}
        if isinstance(held, dict):
            yield from rows_of(replace(record, value=shared | held))
            return
        rows = [shared | row if isinstance(row, dict) else row for row in held]
    else:
        rows = _from_columns(record, fields) or _unpacked(fields)
    if rows is None:
        yield record
    for number, row in enumerate(rows or (), 1):
        yield replace(record, value=row, row=number)


def _from_columns(record: FileRecord, fields: dict[str, Any]) -> list[dict[str, Any]] | None:
    columns = {name: _listed(value) for name, value in fields.items()}
    names, kind = (*IDS, "trainer_logprobs", *NAMES["trainer_logprobs"]), (list,)
    leading = next((name for name in names if isinstance(columns.get(name), list)), None)
    if leading is None:
        leading, kind = next((name for name in _TEXTS if name in columns), ""), (str, list)  # type: ignore[assignment]
    first = columns.get(leading)
    if not (isinstance(first, list) and first and isinstance(first[0], kind)):
        return None
    lists = {name: value for name, value in columns.items() if isinstance(value, list)}
    for name, column in lists.items():
        if len(column) != len(first) and name in _BY_ROW:
            raise record.refuse(
                f"the columns are of unequal length: {leading} has {len(first):,} rows, and "
                f"{name} has {len(column):,}"
            )
    split = {name: column for name, column in lists.items() if len(column) == len(first)}
    return [
        fields | dict(zip(split, row, strict=True)) for row in zip(*split.values(), strict=True)
    ]


def _listed(value: Any) -> Any:
    """pandas writes a column as an object, keyed by the numbers of its rows."""
    by_row = isinstance(value, dict) and value and all(key.isdecimal() for key in value)
    return list(value.values()) if by_row else value


def _unpacked(fields: dict[str, Any]) -> list[dict[str, Any]] | None:
    """prime-rl packs sequences end to end, and starts the positions of each at 0."""
    ids, positions = fields.get("input_ids"), fields.get("position_ids")
    if not (isinstance(ids, list) and isinstance(positions, list)) or "attention_mask" in fields:
        return None
    starts = [at for at, position in enumerate(positions) if position == 0]
    if len(starts) < 2 or starts[0]:
        return None
    lists = {name: value for name, value in fields.items() if isinstance(value, list)}
    if any(len(value) != len(ids) for name, value in lists.items() if name in COLUMNS):
        return None  # it is refused as one rollout
    return [
        fields | {name: value[start:stop] for name, value in lists.items() if name in COLUMNS}
        for start, stop in pairwise([*starts, len(ids)])
    ]
