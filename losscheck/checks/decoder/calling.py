"""A scenario's cases as requests, and the source that answers them on the cases' toy models."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from losscheck.checks.decoder.watch.passes import Pass, WatchedModel
from losscheck.checks.harness.calls import PROMISED_POSITIONS, Declined, Input, too_long
from losscheck.checks.harness.outputs import CheckedOutput, Violation, brief
from losscheck.checks.harness.run import Run
from losscheck.judges.endings import overruns, shortfall
from losscheck.models.draft_head import DraftHead
from losscheck.models.toy import Toy
from losscheck.models.views import Model
from losscheck.report import Witness
from losscheck.settings import Settings
from losscheck.subjects.decoder import ARGUMENTS, DRAFTS, TARGETS, DecoderFunction, capabilities_of
from losscheck.subjects.function import Subject
from losscheck.subjects.source import Capabilities, Request
from losscheck.transcript import Generation

__all__ = ["ARGUMENTS", "DRAFTS", "FRESH", "TARGETS", "Decoder", "DecoderCase", "judge_ending"]

FRESH: Any = object()  # stands for a seed that the scenario has not used
RowFields = Mapping[str, Any]  # the fields of a case in which one of its rows differs


@dataclass(frozen=True)
class DecoderCase:
    target: Toy
    draft: Toy
    prompts: tuple[tuple[int, ...], ...]  # more than one only for a ragged batch
    max_new_tokens: int
    num_draft_tokens: int
    settings: Settings = field(default_factory=Settings)
    rows: tuple[RowFields, ...] = ()  # one for each prompt, in a mixed batch
    seed: Any = FRESH
    arrival: int = 0
    top_logprobs: int | None = None
    takes_draft_length: bool = True  # whether the subject is told of `num_draft_tokens`

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.prompts[0]

    @property
    def budget(self) -> int:
        """Of all its rows together."""
        own = sum(row.get("max_new_tokens", self.max_new_tokens) for row in self.rows)
        return own or self.max_new_tokens * len(self.prompts)

    def row(self, index: int) -> "DecoderCase":
        """That row by itself."""
        own = self.rows[index] if self.rows else {}
        return replace(self, prompts=(self.prompts[index],), rows=(), **own)

    def describe(self) -> str:
        settings = "".join(f", {name}={value}" for name, value in self.settings.active().items())
        drafts = f", num_draft_tokens={self.num_draft_tokens}" * self.takes_draft_length
        return (
            f"toy models with V={self.target.vocabulary}, max_new_tokens={self.max_new_tokens}"
            f"{drafts}{settings}"
        )


@dataclass
class Decoder:
    """The subject in one scenario, with the models that it has been given."""

    subject: Subject
    run: Run
    models: dict[tuple[str, Toy], Model] = field(default_factory=dict)
    passes: list[Pass] | None = None  # if given, each target that is made adds its passes to it

    @property
    def capabilities(self) -> Capabilities:
        return capabilities_of(self.subject)

    @property
    def draft_calls(self) -> int:
        return sum(model.calls for (role, _), model in self.models.items() if role == "draft")

    def __call__(self, case: DecoderCase, seed: Any = FRESH) -> list[list[int]]:
        """The new tokens for each of the case's prompts."""
        return [generation.token_ids or [] for _, generation in self.generate([case], seed)]

    def outputs(self, *cases: DecoderCase) -> list[CheckedOutput]:
        """One for each prompt of each case."""
        own_stops = self.run.options.baseline is not None
        return [
            judge_ending(case, each.prompt_token_ids or [], each.token_ids or [], own_stops)
            for case, each in self.generate(cases)
        ]

    def generate(
        self, cases: Iterable[DecoderCase], seed: Any = FRESH
    ) -> Iterator[tuple[DecoderCase, Generation]]:
        """Neighbours on the same models go to one source in bulk. A case's prompts run together."""
        for (*models, width), group in itertools.groupby(cases, _models_and_width):
            asked = [
                (case.row(index) if case.rows else case, prompt)
                for case in group
                for index, prompt in enumerate(case.prompts)
            ]
            requests = (self._request(case, prompt, seed) for case, prompt in asked)
            source = self._open(*models)
            generations = list(source.generate(requests, concurrency=width))
            calls = self.run.calls
            calls.changed_input = calls.changed_input or source.changed_input
            for (case, prompt), each in zip(asked, generations, strict=True):
                judged = min(len(each.token_ids or ()), case.max_new_tokens)
                if self.run.options.baseline is None and _stopped_at_the_promise(
                    case, len(prompt), judged
                ):
                    calls.notes[too_long("stops early")] = None
                    raise Declined(f"the subject stops at {PROMISED_POSITIONS} positions")
                calls.reached(case.settings, len(prompt), judged)
                calls.cases[id(case)] = case
                yield case, each

    def _request(self, case: DecoderCase, prompt: Sequence[int], seed: Any) -> Request:
        seed = case.seed if seed is FRESH else seed
        return Request(
            list(prompt),
            case.settings,
            case.max_new_tokens,
            seed=self.run.seed() if seed is FRESH else seed,
            top_logprobs=case.top_logprobs,
            arrival=case.arrival,
        )

    def _open(self, target: Toy, draft: Toy, num_draft_tokens: int) -> DecoderFunction:
        def call(arguments: Mapping[str, Any], first: Request, described: Callable[[], str]) -> Any:
            rows = arguments.get("requests") or [first]
            prompts = arguments.get("prompts") or [row.prompt_token_ids for row in rows]
            longest, budget = max(map(len, prompts)), max(row.max_new_tokens for row in rows)
            mix = frozenset(
                (repr(row.settings), row.max_new_tokens, row.seed is None) for row in rows
            )
            kind = (target.vocabulary, num_draft_tokens, longest, mix)
            given = Input(kind, len(prompts), longest + budget)
            return self.run.calls.make(self.subject, arguments, described, given)

        toys = _Toys(self, {"target": target, "draft": draft})
        return DecoderFunction(self.subject, toys, num_draft_tokens, call)


@dataclass(frozen=True)
class _Toys:
    decoder: Decoder
    specs: Mapping[str, Toy]

    @property
    def device(self) -> torch.device:
        return self.decoder.run.device

    @property
    def vocabulary(self) -> int | None:
        own_model = self.decoder.subject.names.isdisjoint(TARGETS)
        return None if own_model else self.specs["target"].vocabulary

    def view(self, role: str, suffix: str) -> Any:
        if suffix == "_head":
            return DraftHead(self._model(role), self._model("target").hidden_states)
        return self._model(role).view(suffix)

    def _model(self, role: str) -> Model:
        models, key = self.decoder.models, (role, self.specs[role])
        if key not in models:
            made = key[1], self.decoder.run.options.precision, self.device
            passes = self.decoder.passes if role == "target" else None
            models[key] = Model(*made) if passes is None else WatchedModel(*made, passes=passes)
        return models[key]


def _stopped_at_the_promise(case: DecoderCase, prompt: int, output: int) -> bool:
    """Whether it ended for lack of room in the positions that it may rely on, less a block."""
    if prompt + case.max_new_tokens <= PROMISED_POSITIONS or output == case.max_new_tokens:
        return False
    return PROMISED_POSITIONS - 16 <= prompt + output <= max(prompt, PROMISED_POSITIONS) + 1


def _models_and_width(case: DecoderCase) -> tuple[Any, ...]:
    return case.target, case.draft, case.num_draft_tokens, len(case.prompts)


def judge_ending(
    case: DecoderCase, prompt: Sequence[int], tokens: list[int], own_stops: bool
) -> CheckedOutput:
    """Cut the output where it should have ended. With `own_stops`, it may end sooner."""
    settings, budget = case.settings, case.max_new_tokens
    kept, broken = overruns(tokens, settings, budget)
    echoed = tokens[: len(prompt)] == list(prompt)
    cause = "the prompt is returned too." if echoed else None
    found = [
        (each.check, each.reason, cause if each.check == "length" else None) for each in broken
    ]
    # A function keeps its stopping token and has no context to fill, so any early end is a fault.
    if not own_stops and (short := shortfall(kept, settings, budget)):
        stops = settings.eos_token_ids or settings.stop_sequences
        found.append(("stopping" if stops else "length", short.reason, None))
    violations = (
        Violation(
            check,
            f"For prompt {brief(prompt)}, the output {brief(tokens)} {what}.\n"
            f"Inputs: {case.describe()}.",
            cause,
            Witness(prompt=list(prompt), prefix=kept),
        )
        for check, what, cause in found
    )
    return CheckedOutput(tuple(kept), tuple(violations))


Case = DecoderCase  # its released name
