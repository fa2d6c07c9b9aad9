"""Dataclasses that add field by field and save as JSON, so that shards of a transcript merge."""

import base64
import json
import zlib
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import ConfigDict, PlainSerializer, PlainValidator, TypeAdapter

from losscheck.report import Witness
from losscheck.report.exhibits import Record
from losscheck.stats.betting import Floats


class Example(Record):
    """One place in a transcript, and what was seen there."""

    line: int
    index: int
    text: str = ""
    witness: Witness | None = None

    def __str__(self) -> str:
        return f"generation {self.line + 1}, token {self.index}: {self.text}"


def _packed(array: Floats) -> tuple[list[int], str]:
    """Some arrays have an entry for every token of the vocabulary."""
    data = zlib.compress(array.astype("<f8").tobytes(), 1)
    return list(array.shape), base64.b64encode(data).decode()


def _unpacked(saved: tuple[list[int], str]) -> Floats:
    shape, data = saved
    return np.frombuffer(zlib.decompress(base64.b64decode(data)), "<f8").reshape(shape)


Array = Annotated[Floats, PlainValidator(_unpacked), PlainSerializer(_packed)]


def zero() -> Floats:
    """The default of an `Array`: it takes the shape of what is added to it."""
    return np.zeros(())


@dataclass(slots=True)
class Sums:
    """Fields are numbers, arrays, examples, other `Sums`, or dicts of those.

    Subclasses have slots, so that setting a mistyped field is an error, as reading one is.
    """

    __pydantic_config__: ClassVar = ConfigDict(extra="forbid", ser_json_inf_nan="strings")

    def add(self, other: Self) -> None:
        for each in fields(self):
            setattr(self, each.name, _sum(getattr(self, each.name), getattr(other, each.name)))

    def to_dict(self) -> dict[str, Any]:
        return json.loads(TypeAdapter(type(self)).dump_json(self))

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        return TypeAdapter(cls).validate_python(saved)


def _sum(held: Any, more: Any) -> Any:
    """Of two examples, the earlier stays. The result shares nothing that can change with `more`."""
    if more is None:
        return held
    if isinstance(more, Sums):
        held = held or type(more)()
        held.add(more)
        return held
    if isinstance(more, dict):
        return held | {key: _sum(held.get(key), value) for key, value in more.items()}
    if held is None:
        return more
    if isinstance(more, Example):
        return min(held, more, key=lambda example: (example.line, example.index))
    return held + more


@dataclass(slots=True)
class Occurrences(Sums):
    """How often something was seen, and where first."""

    count: int = 0
    first: Example | None = None
