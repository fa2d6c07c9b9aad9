"""Calling a decoder on one case, and reading what it returns."""

import copy
import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from losscheck.checks.harness.outputs import CheckedOutput, Violation, brief
from losscheck.checks.harness.run import Run, show_call
from losscheck.errors import SubjectError
from losscheck.models.toy import Toy
from losscheck.models.views import VIEWS, Model
from losscheck.report import Witness
from losscheck.settings import SETTING_NAMES, Settings
from losscheck.subjects.function import Subject

TARGETS = tuple(f"target{view}" for view in VIEWS)
DRAFTS = tuple(f"draft{view}" for view in VIEWS)
ARGUMENTS = (
    *TARGETS,
    *DRAFTS,
    "prompt",
    "prompts",
    "max_new_tokens",
    "num_draft_tokens",
    "seed",
    "device",
    *SETTING_NAMES,
)
FRESH: Any = object()  # stands for a seed that the scenario has not used


@dataclass(frozen=True)
class DecoderCase:
    target: Toy
    draft: Toy
    prompts: tuple[tuple[int, ...], ...]  # more than one only for a ragged batch
    max_new_tokens: int
    num_draft_tokens: int
    settings: Settings = field(default_factory=Settings)

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.prompts[0]

    def describe(self) -> str:
        settings = "".join(f", {name}={value}" for name, value in self.settings.active().items())
        return (
            f"toy models with V={self.target.vocabulary}, max_new_tokens={self.max_new_tokens}, "
            f"num_draft_tokens={self.num_draft_tokens}{settings}"
        )


@dataclass
class Decoder:
    """The subject in one scenario, with the models that it has been given."""

    subject: Subject
    run: Run
    models: dict[tuple[str, Toy], Model] = field(default_factory=dict)

    @property
    def draft_calls(self) -> int:
        return sum(model.calls for (role, _), model in self.models.items() if role == "draft")

    def __call__(self, case: DecoderCase, seed: Any = FRESH) -> list[list[int]]:
        """The new tokens for each of the case's prompts."""
        if "prompts" not in self.subject.names and len(case.prompts) > 1:
            alone = (dataclasses.replace(case, prompts=(prompt,)) for prompt in case.prompts)
            return [self(one, seed)[0] for one in alone]
        seed = self.run.seed() if seed is FRESH else seed
        plain = self._plain_arguments(case, seed)
        arguments = {name: _fresh(value) for name, value in plain.items()} | self._views(case)

        def call() -> str:
            return show_call(self.subject, arguments | plain)

        result = self.run.call(self.subject, arguments, call)
        if not self.run.changed_input:
            for name in (name for name in plain if arguments[name] != plain[name]):
                self.run.changed_input = f"{call()} changed its argument {name!r} in place."
        try:
            return self._read(result, case)
        except ValueError as problem:
            raise SubjectError(f"{call()} {problem}") from None

    def outputs(self, case: DecoderCase) -> list[CheckedOutput]:
        own_stops = self.run.options.baseline is not None
        return [
            judge_ending(case, prompt, tokens, own_stops)
            for prompt, tokens in zip(case.prompts, self(case), strict=True)
        ]

    def _plain_arguments(self, case: DecoderCase, seed: int | None) -> dict[str, Any]:
        values = {
            "prompt": list(case.prompt),
            "prompts": [list(prompt) for prompt in case.prompts],
            "max_new_tokens": case.max_new_tokens,
            "num_draft_tokens": case.num_draft_tokens,
            "seed": seed,
            "device": self.run.device,
        } | case.settings.to_dict()
        return {name: value for name, value in values.items() if name in self.subject.names}

    def _views(self, case: DecoderCase) -> dict[str, Any]:
        views = {}
        for role, spec in (("target", case.target), ("draft", case.draft)):
            for suffix in (suffix for suffix in VIEWS if role + suffix in self.subject.names):
                if (role, spec) not in self.models:
                    self.models[role, spec] = Model(
                        spec, self.run.options.precision, self.run.device
                    )
                views[role + suffix] = self.models[role, spec].view(suffix)
        return views

    def _read(self, result: Any, case: DecoderCase) -> list[list[int]]:
        result = _listed(result)
        rows = result if "prompts" in self.subject.names else [result]
        if not isinstance(rows, list | tuple) or len(rows) != len(case.prompts):
            count = len(case.prompts)
            raise ValueError(f"returned {_short(result)}; expected {count} lists of token ids")
        on_toys = not self.subject.names.isdisjoint(TARGETS)
        return [_token_ids(row, case.target.vocabulary if on_toys else None) for row in rows]


def judge_ending(
    case: DecoderCase, prompt: Sequence[int], tokens: list[int], own_stops: bool
) -> CheckedOutput:
    """Cut the output where it should have ended. With `own_stops`, it may end sooner."""
    settings, budget = case.settings, case.max_new_tokens
    stops = bool(settings.eos_token_ids or settings.stop_sequences)
    kept = settings.cut(tokens, budget) if stops else tokens[:budget]
    broken: list[tuple[str, str, str | None]] = []
    if len(tokens) > len(kept) and settings.ends(kept):
        cause = "stops are tested only at the end of a block of accepted tokens."
        broken.append(("stopping", f"runs past the stop at position {len(kept) - 1}", cause))
    if len(tokens) > budget:
        echoed = tokens[: len(prompt)] == list(prompt)
        cause = "the prompt is returned too." if echoed else "a block is not capped by the budget."
        broken.append(("length", f"has {len(tokens)} tokens", cause))
    if len(kept) < budget and not settings.ends(kept) and not own_stops:
        ended = f"ends after {len(kept)} tokens"
        if stops:
            broken.append(("stopping", f"{ended}, with no stop (a stopping token is kept)", None))
        else:
            broken.append(("length", ended, None))
    violations = (
        Violation(
            check,
            f"For prompt {brief(prompt)}, the output {brief(tokens)} {what}.\n"
            f"Inputs: {case.describe()}.",
            cause,
            Witness(prompt=list(prompt), prefix=kept),
        )
        for check, what, cause in broken
    )
    return CheckedOutput(tuple(kept), tuple(violations))


def _fresh(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, list | dict) else value


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value


def _token_ids(row: Any, vocabulary: int | None) -> list[int]:
    row = _listed(row)
    if not isinstance(row, list | tuple):
        raise ValueError(f"returned {_short(row)}; expected a list of token ids")
    ids = []
    for item in row:
        try:
            if isinstance(item, bool):
                raise TypeError
            ids.append(operator.index(item))
        except TypeError:
            raise ValueError(
                f"returned {_short(row)}; expected a flat list of integer token ids"
            ) from None
        if ids[-1] < 0 or (vocabulary is not None and ids[-1] >= vocabulary):
            size = f" of {vocabulary}" if vocabulary else ""
            raise ValueError(f"returned token id {ids[-1]}, outside the vocabulary{size}")
    return ids


def _short(value: Any) -> str:
    text = " ".join(repr(value).split())
    return f"the {type(value).__name__} {text if len(text) <= 80 else text[:77] + '...'}"


Case = DecoderCase  # its released name
