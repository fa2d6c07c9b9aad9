"""What a judge has seen so far, in a form that adds up across shards and saves as JSON."""

import base64
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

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


@dataclass(frozen=True)
class Ledger:
    """Named sums, and the earliest example under each name. A missing sum is 0."""

    sums: dict[str, Floats] = field(default_factory=dict)
    examples: dict[str, Example] = field(default_factory=dict)
    prefix: str = ""

    def page(self, name: str) -> "Ledger":
        """The same ledger, with `name/` before every key."""
        return Ledger(self.sums, self.examples, f"{self.prefix}{name}/")

    def __getitem__(self, key: str) -> Floats:
        return self.sums.get(self.prefix + key, np.zeros(()))

    def count(self, key: str) -> int:
        return round(float(self[key]))

    def add(self, key: str, amount: ArrayLike = 1) -> None:
        self.sums[self.prefix + key] = np.asarray(self[key] + np.asarray(amount))

    def example(self, key: str) -> Example | None:
        return self.examples.get(self.prefix + key)

    def note(self, key: str, example: Example) -> None:
        held = self.example(key)
        if held is None or (example.line, example.index) < (held.line, held.index):
            self.examples[self.prefix + key] = example

    def absorb(self, other: "Ledger") -> None:
        for key, amount in other.sums.items():
            self.add(key, amount)
        for key, example in other.examples.items():
            self.note(key, example)

    def to_dict(self) -> dict[str, Any]:
        """Sums are packed, because some have an entry for every token of the vocabulary."""
        return {
            "sums": {
                key: [list(value.shape), _packed(value.astype("<f8").tobytes())]
                for key, value in self.sums.items()
            },
            "examples": {key: value.model_dump_json() for key, value in self.examples.items()},
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Ledger":
        return cls(
            {
                key: np.frombuffer(zlib.decompress(base64.b64decode(data)), "<f8").reshape(shape)
                for key, (shape, data) in saved["sums"].items()
            },
            {key: Example.model_validate_json(text) for key, text in saved["examples"].items()},
        )


def _packed(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()
