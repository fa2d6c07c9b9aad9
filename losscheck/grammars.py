"""Two small grammars for probe checkpoints, where a token's id is its byte."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import contains
from typing import Any

from losscheck.errors import UsageError


@dataclass(frozen=True)
class Choice:
    """One of `options`, and then the end."""

    options: Sequence[str]
    eos_token_ids: Sequence[int]

    def __post_init__(self) -> None:
        _tidy(self, "options")

    def allowed(self, output: Sequence[int]) -> set[int]:
        """The tokens that may follow `output`: none, once it has left the grammar."""
        allowed: set[int] = set()
        for ids in (list(option.encode()) for option in self.options):
            if ids[: len(output)] == list(output):
                allowed.update(ids[len(output) : len(output) + 1] or self.eos_token_ids)
        return allowed

    def regex(self) -> str:
        return f"({'|'.join(self.options)})"

    def gbnf(self) -> str:
        return "root ::= " + " | ".join(f'"{option}"' for option in self.options)

    def to_dict(self) -> dict[str, Any]:
        return {"choice": list(self.options), "eos_token_ids": list(self.eos_token_ids)}


@dataclass(frozen=True)
class Pattern:
    """One character from each of `steps`, and then the end."""

    steps: Sequence[str]
    eos_token_ids: Sequence[int]

    def __post_init__(self) -> None:
        _tidy(self, "steps")

    def allowed(self, output: Sequence[int]) -> set[int]:
        """The tokens that may follow `output`: none, once it has left the grammar."""
        steps = self._ids
        if len(output) > len(steps) or not all(map(contains, steps, output)):
            return set()
        return set(steps[len(output)] if len(output) < len(steps) else self.eos_token_ids)

    @cached_property
    def _ids(self) -> list[frozenset[int]]:
        return [frozenset(step.encode()) for step in self.steps]

    def regex(self) -> str:
        return "".join(f"[{step}]" for step in self.steps)

    def gbnf(self) -> str:
        return "root ::= " + " ".join(f"[{step}]" for step in self.steps)

    def to_dict(self) -> dict[str, Any]:
        return {"pattern": list(self.steps), "eos_token_ids": list(self.eos_token_ids)}


Grammar = Choice | Pattern


def grammar_from(saved: Any) -> Grammar:
    """The grammar that `to_dict` wrote."""
    for name, form in (("choice", Choice), ("pattern", Pattern)):
        if isinstance(saved, Mapping) and saved.keys() == {name, "eos_token_ids"}:
            return form(saved[name], saved["eos_token_ids"])
    raise UsageError("a grammar holds eos_token_ids, and either choice or pattern")


def _tidy(grammar: Grammar, name: str) -> None:
    texts, eos = getattr(grammar, name), grammar.eos_token_ids
    # Letters and digits are one byte each, and no engine's syntax needs them escaped.
    if not _all_are(texts, str) or not all(text.isascii() and text.isalnum() for text in texts):
        raise UsageError(f"a grammar's {name} must be a list of strings of letters and digits")
    if not _all_are(eos, int):
        raise UsageError("a grammar's eos_token_ids must be a list of ids")
    object.__setattr__(grammar, name, tuple(texts))
    object.__setattr__(grammar, "eos_token_ids", tuple(eos))


def _all_are(items: Any, kind: type) -> bool:
    return isinstance(items, list | tuple) and {type(item) for item in items} == {kind}
