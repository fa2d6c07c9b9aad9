"""Which requests an audit makes."""

import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle, product
from typing import Any

from losscheck.auditing.options import AuditOptions
from losscheck.errors import UsageError
from losscheck.models.compat import context_length
from losscheck.models.loading import ModelCopies, encode_prompt, require_fit
from losscheck.settings import Settings
from losscheck.subjects.dialects import MOST_ALTERNATIVES
from losscheck.subjects.prompts import built_in_prompts
from losscheck.subjects.source import ALTERNATIVES, SEEDS, Request, Source
from losscheck.subjects.sources import is_served

# Half of the tokens are unfiltered, since a filter hides the tail and a pass must cover it. Each
# other request changes one setting, so that the engine's order of settings cannot matter. They
# are sent side by side, which puts greedy and sampled rows into one batch.
_ROUND: Sequence[Mapping[str, Any]] = (
    {},
    {"temperature": 0},
    {},
    {"temperature": 0.7},
    {},
    {"top_k": 20},
    {},
    {"top_p": 0.9},
)
# With only a server's own logprobs to go by, "raw" and "processed" must mean the same.
_ROUND_WITHOUT_MODEL: Sequence[Mapping[str, Any]] = ({}, {"temperature": 0}, {}, {}, {}, {})

# Long enough for many rounds of speculation, and short enough to meet many prompts.
_NEW_TOKENS = 48
_RANDOM_PROMPTS, _RANDOM_PROMPT_TOKENS = 16, 4


@dataclass(frozen=True)
class Prompt:
    text: str | None
    ids: list[int] | None


@dataclass(frozen=True)
class AuditPlan:
    prompts: Sequence[Prompt]
    fixed: Mapping[str, Any]  # the user's settings, which replace the round
    seed: int
    max_new_tokens: int
    top_logprobs: int
    has_model: bool
    eos_token_ids: Sequence[int] = ()

    def request(self, prompt: int = 0, tokens: int | None = None, **changes: Any) -> Request:
        """One request outside the round. `changes` are settings, or a `seed`."""
        chosen = self.prompts[prompt % len(self.prompts)]
        return Request(
            chosen.ids,
            Settings.from_mapping({"eos_token_ids": self.eos_token_ids} | changes),
            min(tokens or self.max_new_tokens, self.max_new_tokens),
            prompt=chosen.text,
            seed=changes.get("seed"),
            top_logprobs=self.top_logprobs,
        )

    def seeds(self, purpose: str) -> Iterator[int]:
        """Seeds that never repeat, and are the same for the same `seed` and purpose."""
        start = random.Random(f"{self.seed} {purpose}").randrange(SEEDS)
        return ((start + 1_000_003 * step) % SEEDS for step in count())

    def scenarios(self, ignored: Collection[str] = ()) -> list[Mapping[str, Any]]:
        """The settings of one round. An unfiltered request stands in for a setting `ignored`."""
        if self.fixed:
            return [self.fixed]
        full = _ROUND if self.has_model else _ROUND_WITHOUT_MODEL
        return [{} if any(name in ignored for name in each) else each for each in full]

    def requests(self, ignored: Collection[str] = (), silent: bool = False) -> Iterator[Request]:
        """An endless stream, in which each prompt meets each scenario in turn.

        With `silent`, every other round asks for no logprobs: they turn speculation off in some
        engines, and most of their traffic does without.
        """
        counts = (self.top_logprobs, None) if silent else (self.top_logprobs,)
        scenarios = list(product(counts, self.scenarios(ignored)))
        lap = math.lcm(len(self.prompts), len(scenarios))  # after which the pairs would repeat
        for step, (listed, settings), seed in zip(count(), cycle(scenarios), self.seeds("stream")):
            request = self.request(step + step // lap, **{**settings, "seed": seed})
            yield replace(request, top_logprobs=listed)

    def unseeded(self, ignored: Collection[str] = (), silent: bool = False) -> Iterator[Request]:
        """The same with no seed and no greedy row. Some engines have a sampler just for that."""
        sampled = (each for each in self.requests(ignored, silent) if not each.settings.greedy)
        return (replace(request, seed=None) for request in sampled)


def make_plan(options: AuditOptions, source: Source) -> AuditPlan:
    model, server = options.target, source if is_served(source) else None
    room = (context_length(model.config) if model else None) or 10**9
    new_tokens = options.max_new_tokens or min(_NEW_TOKENS, room // 2)
    resumed = [options.record] if options.resume and options.record else []
    texts = options.prompts or built_in_prompts(options.chat, resumed)
    if model is None:
        tokenise = server.tokenise if server and not options.chat else lambda text: None
        prompts = [Prompt(text, tokenise(text)) for text in texts]
    elif options.prompts or options.chat:
        prompts = [_encoded(text, model, options.chat) for text in texts]
    else:
        prompts = _own_prompts(texts, model, room - new_tokens, options.seed)
    for number, prompt in enumerate(prompts if model else ()):
        assert model
        require_fit(model.config, prompt.ids or (), [0] * new_tokens, f"prompt {number}")
    return AuditPlan(
        prompts=prompts,
        fixed=options.settings,
        seed=options.seed,
        max_new_tokens=new_tokens,
        top_logprobs=ALTERNATIVES if model else MOST_ALTERNATIVES,
        has_model=model is not None,
        eos_token_ids=model.eos_token_ids if model and not server else (),  # a server has its own
    )


def _encoded(text: str, model: ModelCopies, chat: bool = False) -> Prompt:
    return Prompt(text, encode_prompt(model.tokenizer, text, chat))


def _own_prompts(texts: Sequence[str], model: ModelCopies, room: int, seed: int) -> list[Prompt]:
    """The default prompts, or random ids for a model that cannot read them."""
    try:
        prompts = [_encoded(text, model) for text in texts]
    except UsageError:
        prompts = []
    usable = [p for p in prompts if p.ids and len(p.ids) <= room and max(p.ids) < model.vocabulary]
    if len(usable) > 1:
        return usable
    rng, length = random.Random(seed), max(1, min(_RANDOM_PROMPT_TOKENS, room))
    tokens = range(model.vocabulary)
    return [Prompt(None, rng.choices(tokens, k=length)) for _ in range(_RANDOM_PROMPTS)]
