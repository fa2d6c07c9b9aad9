"""All of a decoder's scenarios, over the families of target that the user has asked for."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from losscheck.checks.decoder import logprobs
from losscheck.checks.decoder.builder import GREEDY, SAMPLED, Builder
from losscheck.checks.decoder.calling import TARGETS, DecoderCase
from losscheck.checks.decoder.cases import BAD, GOOD, CaseFactory, echoing_prompt
from losscheck.checks.decoder.lengths import Lengths
from losscheck.checks.decoder.mixed import MixedScenarios
from losscheck.checks.decoder.scenarios import Scenarios
from losscheck.checks.harness.run import Scenario
from losscheck.errors import UsageError
from losscheck.models.toy import Toy
from losscheck.probes.toys import TOYS, require_supported
from losscheck.subjects.function import Subject

# A pass of these models takes ten times as long. So they get the scenarios that try the model's
# state; and without the attention toy, the first also gets a few that try everything else.
_OF_STATE = (
    *("plain", "long", "peaked", "greedy", "long prompts"),
    *("greedy ragged batch", "ragged batch, peaked", "greedy mixed settings"),
)
_OF_THE_REST = (
    *("all settings", "greedy with settings", "budgets", "stops", "same seed"),
    *("mixed settings", "seeds in a batch", "returned"),
)
# These views cache keys and values, and nothing else.
_NOT_RECURRENT = tuple(
    role + view
    for role in ("target", "draft")
    for view in ("_legacy", "_static", "_tree", "_tree_cached")
)


def scenarios_of(
    factory: CaseFactory, baseline: Subject | None, families: Sequence[str], smaller_draft: bool
) -> Iterator[Scenario]:
    _require_suitable(factory.subject, families)
    if "attention" in families:
        yield from _on_one_family(factory, baseline)
        yield from Lengths(factory, baseline)
    for family in (each for each in families if each != "attention"):
        first = "attention" not in families and family == families[0]
        names = (*_OF_STATE, *(_OF_THE_REST if first else ()))
        for scenario in _on_one_family(dataclasses.replace(factory, family=family), baseline):
            if scenario.name in names:
                yield dataclasses.replace(scenario, name=f"{family}: {scenario.name}")
    if smaller_draft:
        yield from _SmallerDraft(dataclasses.replace(factory, family=families[0]), baseline)


def _on_one_family(factory: CaseFactory, baseline: Subject | None) -> Iterator[Scenario]:
    yield from Scenarios(factory, baseline)
    if factory.capabilities.mixed_batches:
        yield from MixedScenarios(factory, baseline)
    yield logprobs.scenario(factory)


def left_out(subject: Subject, families: Sequence[str]) -> list[str]:
    """What a report says of the families that were not chosen."""
    others = [family for family in TOYS if family not in families]
    if not others or subject.names.isdisjoint(TARGETS):
        return []
    lines = [f"families of target that `families` did not ask for: {', '.join(others)}"]
    if "attention" in others:
        lines.append("each setting alone, wide vocabularies and long texts, which need `attention`")
    return lines


def _require_suitable(subject: Subject, families: Sequence[str]) -> None:
    if set(families) != {"attention"} and subject.names.isdisjoint(TARGETS):
        raise UsageError("`families` chooses the toy target, and the subject names none")
    if "hybrid" in families and (views := subject.names.intersection(_NOT_RECURRENT)):
        raise UsageError(
            f"`{min(views)}` cannot hold the recurrent state of the hybrid family; name `target` "
            "or `target_stateful`"
        )
    for family in families:
        require_supported(family)


class _SmallerDraft(Builder):
    """The draft lacks the target's last 3 tokens of 16: it can neither propose nor read them."""

    def __iter__(self) -> Iterator[Scenario]:
        factory = self.factory
        if factory.samples and self.baseline is None:
            yield self._long("smaller draft", SAMPLED, lambda rng: self._cases(rng, {}))
        if factory.varies("temperature") or not factory.samples:
            greedy = {"temperature": 0.0}
            yield self._long("smaller draft, greedy", GREEDY, lambda rng: self._cases(rng, greedy))

    def _cases(self, rng: np.random.Generator, values: dict[str, float]) -> list[DecoderCase]:
        cases = (
            self.factory.case(16, 72, drafts, noise, values, [echoing_prompt(rng, 16)])
            for drafts, noise in ((1, BAD), (3, GOOD))
        )
        return [dataclasses.replace(case, draft=_cut(case)) for case in cases]


def _cut(case: DecoderCase) -> Toy:
    size = case.draft.vocabulary
    return dataclasses.replace(case.draft, vocabulary=size - 3, cut_from=size)
