"""The inputs that a decoder is tried on, given what it names and what it has bound."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from losscheck.checks.decoder.calling import DecoderCase
from losscheck.errors import UsageError
from losscheck.models.toy import POSITIONS
from losscheck.probes.toys import TOYS, WINDOW
from losscheck.settings import Settings
from losscheck.subjects.decoder import capabilities_of
from losscheck.subjects.function import Subject
from losscheck.subjects.source import Capabilities

_HOLD_IDS = ("logit_bias", "eos_token_ids", "stop_sequences")

# How far each draft is from the target: the share of its output layer that is replaced.
IDENTICAL, GOOD, FAIR, BAD = 0.0, 0.35, 0.75, 1.0

# Strong values, for vocabularies of 3 to 5 tokens.
STRONG: Mapping[str, Mapping[str, Any]] = {
    "logit_bias": {"logit_bias": {0: 1.5, 2: -1.0}},
    "repetition_penalty": {"repetition_penalty": 2.5},
    "presence_penalty": {"presence_penalty": 1.2},
    "frequency_penalty": {"frequency_penalty": 0.8},
    "min_new_tokens": {"min_new_tokens": 2, "eos_token_ids": [1]},
    "temperature": {"temperature": 0.55},
    "top_k": {"top_k": 3},
    "top_p": {"top_p": 0.7},
    "min_p": {"min_p": 0.3},
}

# Values that leave an output of 40 tokens some freedom, for a vocabulary of 16.
MILD: Mapping[str, Mapping[str, Any]] = {
    "logit_bias": {"logit_bias": {0: 1.0, 3: -2.0, 5: 0.5}},
    "repetition_penalty": {"repetition_penalty": 1.5},
    "presence_penalty": {"presence_penalty": 0.6},
    "frequency_penalty": {"frequency_penalty": 0.3},
    "min_new_tokens": {"min_new_tokens": 21, "eos_token_ids": [2, 7]},
    "temperature": {"temperature": 1.4},
    "top_k": {"top_k": 6},
    "top_p": {"top_p": 0.8},
    "min_p": {"min_p": 0.2},
}

# Each leaves about one token possible, so a single row that lacks it shows. The temperature is the
# least that vLLM does not raise.
DECISIVE: Mapping[str, Mapping[str, Any]] = {
    **{name: {**values, "temperature": 0.01} for name, values in MILD.items()},
    "top_k": {"top_k": 1},
    "top_p": {"top_p": 0.05},
    "min_p": {"min_p": 0.95},
}


@dataclass(frozen=True)
class CaseFactory:
    subject: Subject
    fixed: Mapping[str, Any]  # the settings that no scenario may change
    reserved: tuple[int, ...] = ()  # ids that no prompt holds, and that the toys give no chance
    family: str = "attention"
    half: bool = False  # whether the toys run in half precision

    def __post_init__(self) -> None:
        if "prompts" in self.subject.bound or {"prompt", "prompts"} <= self.subject.names:
            raise UsageError("name either `prompt` or `prompts`, and leave `prompts` unbound")
        bound = self.subject.bound
        if len(bound.get("prompt", ())) + bound.get("max_new_tokens", 0) > POSITIONS // 2:
            raise UsageError(f"a bound prompt and budget may hold {POSITIONS // 2} tokens in all")

    @functools.cached_property
    def capabilities(self) -> Capabilities:
        return capabilities_of(self.subject)

    def varies(self, name: str) -> bool:
        """Whether scenarios may set `name`."""
        needed = ("eos_token_ids",) if name == "min_new_tokens" else ()
        taken = self.capabilities.settings | (self.subject.names & {"num_draft_tokens"})
        free = taken - self.fixed.keys() - self.subject.bound.keys()
        return free >= {name, *needed}

    @property
    def settings(self) -> list[str]:
        """The settings of the distribution that scenarios may set."""
        return [name for name in STRONG if self.varies(name)]

    @property
    def samples(self) -> bool:
        return self.fixed.get("temperature") != 0

    @property
    def short_middle(self) -> int:
        """For the `echoing_prompt` of a short scenario, which must wrap a window."""
        return WINDOW if self.family == "window" else 1

    def without_stops(self) -> "CaseFactory":
        """Its toys never reach a stop that the subject has bound, so outputs fill their budget."""
        fixed = Settings.from_mapping(self.fixed)
        ids = {*self.reserved, *fixed.eos_token_ids, *(stop[0] for stop in fixed.stop_sequences)}
        return dataclasses.replace(self, reserved=tuple(sorted(ids)))

    def case(
        self,
        vocabulary: int,
        length: int,
        drafts: int,
        noise: float = FAIR,
        values: Mapping[str, Any] | None = None,
        prompts: Sequence[Sequence[int]] = ((0, 1),),
        certain: bool = False,
        **toy: Any,
    ) -> DecoderCase:
        """The case, less what the subject does not name and with what it has bound.

        A `certain` draft puts all of its mass on one token. The ids of `values` and `prompts` count
        only the tokens that are not reserved.
        """
        bound = self.subject.bound
        wanted = {name: value for name, value in (values or {}).items() if self.varies(name)}
        if self.reserved:
            free = [i for i in range(vocabulary + len(self.reserved)) if i not in self.reserved]
            wanted = {k: _renamed(v, free) if k in _HOLD_IDS else v for k, v in wanted.items()}
            prompts, vocabulary = (
                _renamed(prompts, free),
                max(free[vocabulary - 1], *self.reserved) + 1,
            )
            toy["reserved"] = self.reserved
        settings = Settings.from_mapping(wanted | dict(self.fixed))
        if "prompt" in bound:
            prompts = [bound["prompt"]]
        target = TOYS[self.family](max(vocabulary, self.least_vocabulary), **toy)
        # The draft likes the token that the target all but rules out, so any leak shows at once.
        draft = dataclasses.replace(target, noise=noise, decoy=toy.get("decoy") and 0.5)
        draft = dataclasses.replace(draft, scale=3000.0) if certain else draft
        return DecoderCase(
            target,
            draft,
            tuple(tuple(prompt) for prompt in prompts),
            bound.get("max_new_tokens", length),
            bound.get("num_draft_tokens", drafts),
            settings,
            takes_draft_length="num_draft_tokens" in {*self.subject.names, *bound},
        )

    @property
    def least_vocabulary(self) -> int:
        """Enough for every token id that the subject has bound."""
        fixed = Settings.from_mapping(self.fixed)
        stops = itertools.chain(*fixed.stop_sequences)
        ids = (
            *fixed.logit_bias,
            *fixed.eos_token_ids,
            *stops,
            *self.subject.bound.get("prompt", ()),
        )
        return max(ids, default=0) + 1


def _renamed(ids: Any, names: Sequence[int]) -> Any:
    """An id, a list of them at any depth, or the keys of a mapping."""
    if isinstance(ids, Mapping):
        return {names[token]: value for token, value in ids.items()}
    return [_renamed(each, names) for each in ids] if isinstance(ids, Sequence) else names[ids]


def values_of(table: Mapping[str, Mapping[str, Any]], names: Sequence[str]) -> dict[str, Any]:
    return {key: value for name in names for key, value in table[name].items()}


def combinations(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Groups that hold every pair of `names`: the pairs, or triples if there are many."""
    pairs = list(itertools.combinations(names, 2))
    if len(names) <= 5:
        return list(pairs)
    left, groups = set(pairs), []
    while left:
        triples = itertools.combinations(names, 3)
        groups.append(max(triples, key=lambda t: len(left & set(itertools.combinations(t, 2)))))
        left -= set(itertools.combinations(groups[-1], 2))
    return list(groups)


def echoing_prompt(rng: np.random.Generator, vocabulary: int, middle: int = 1) -> tuple[int, ...]:
    """A prompt that ends as it begins, so that n-gram lookup has something to draft.

    It leaves one token out, so that a penalty on the prompt differs from one on every token.
    """
    tokens = rng.permutation(vocabulary)[: max(2, vocabulary - 1)]
    start, rest = rng.choice(tokens, 3).tolist(), rng.choice(tokens, middle).tolist()
    rest[0] = int(rng.choice(tokens[tokens != start[-1]]))  # never one token throughout
    return (*start, *rest, *start)


def ragged_prompts(rng: np.random.Generator, vocabulary: int, rows: int) -> list[tuple[int, ...]]:
    """Prompts of 3 to 19 tokens, most of them of different lengths."""
    middles = np.resize(rng.permutation(14), rows).tolist()
    return [echoing_prompt(rng, vocabulary, middle + 1)[middle % 6 :] for middle in middles]
