"""Which lines of a transcript, and which of their tokens, are independent evidence."""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Final, NamedTuple

from losscheck.errors import UsageError
from losscheck.judges.sums import Example
from losscheck.judges.totals import SkipReason, Trust
from losscheck.report import Witness
from losscheck.settings import Settings, distinct_orders, orders_of
from losscheck.subjects.spelling import may_collide
from losscheck.transcript import Generation

Listing = dict[int, float]
"""The alternatives reported at one position: logprobs by token."""

GREEDY: Final = "greedy"
NO_TEMPERATURE: Final = "no temperature"
SHARED_SEED: Final = "shared seed"
PROMPT: Final = "prompt"
EMPTY: Final = "empty"
UNLISTED: Final = "no top logprobs"

_NO_SEED = (None, -1)  # llama.cpp and vLLM both read -1 so


class Repeats(NamedTuple):
    """Of the separate draws for a request since the line `first`, `same` gave its output."""

    first: int
    draws: int
    same: int


@dataclass(frozen=True)
class Line:
    number: int
    generation: Generation
    settings: Settings
    prompt: list[int]
    tokens: list[int]  # cut at the budget or the first stop
    fresh: list[bool]  # whether each token is the first drawn after its prefix
    skip_reason: SkipReason | None = None
    duplicate: bool = False
    echo: "Line | None" = None  # its prompt, where that comes with logprobs
    repeats: Repeats | None = None  # if this line is one of them

    @property
    def counted(self) -> bool:
        return self.skip_reason is None

    @cached_property
    def budget(self) -> int | None:
        return self.generation.settings.get("max_new_tokens")

    @cached_property
    def turns(self) -> list[range]:
        return self.generation.turns()

    @property
    def states_order(self) -> bool:
        return self.generation.settings.get("order") is not None

    def orders(self, candidates: Sequence[str]) -> dict[str, list[str]]:
        """The orders that give it different distributions, and the candidates that each serves.

        An order that the line states serves them all.
        """
        if not self.states_order:
            return distinct_orders(self.settings, candidates)
        stated, *others = distinct_orders(self.settings, orders_of(self.settings.order))
        groups = {stated: [name for name in candidates if name not in others]}
        groups |= {name: [name] for name in others if name in candidates}
        return {order: names for order, names in groups.items() if names}

    @property
    def trust(self) -> Trust:
        """The group of the totals that it goes in: re-tokenised text is kept apart."""
        return "text" if self.generation.retokenised else "ids"

    def example(
        self, index: int, text: str, expected: float | None = None, observed: float | None = None
    ) -> Example:
        witness = Witness(
            prompt=self.prompt,
            prefix=self.tokens[:index],
            token=self.tokens[index],
            expected=expected,
            observed=observed,
        )
        known = self.generation.token_ids is not None
        return Example(line=self.number, index=index, text=text, witness=witness if known else None)


def listings(generation: Generation) -> tuple[list[int], Sequence[Listing | None]]:
    """The chosen tokens and their alternatives. Tokens named by text get made-up ids."""
    texts, by_text = generation.token_texts, generation.top_logprobs_by_text
    if texts is None or (generation.token_ids is not None and not by_text):
        # A list belongs to the token that the subject chose, which a guessed id may not be.
        guessed = generation.token_ids is not None and not generation.output_is_exact
        known = (generation.exact_tokens or 0) if guessed else None
        return generation.token_ids or [], (generation.top_logprobs or [])[:known]
    # Pieces of a character all look alike as text, so their entries cannot be told apart.
    return [_made_up_id(text) for text in texts], [
        None
        if entry is None
        else {_made_up_id(t): value for t, value in entry.items() if not may_collide(t)}
        for entry in by_text or ()
    ]


def _made_up_id(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))


@dataclass
class LineFilter:
    """Numbers the lines, and remembers the seeds, prefixes and outputs that have gone by.

    Whether a token counts depends only on what came before it, never on the token itself.
    """

    by_ids: bool  # whether a model will read the ids, so that text cannot stand in for them
    lines: int = 0
    settings: dict[str, Settings] = field(default_factory=dict)
    seeds: set[object] = field(default_factory=set)
    prefixes: set[int] = field(default_factory=set)
    outputs: Counter[int] = field(default_factory=Counter)
    draws: Counter[int] = field(default_factory=Counter)  # the separate ones, for each request
    repeats: dict[int, Repeats] = field(default_factory=dict)  # with `draws` as it stood at first

    @property
    def copied(self) -> bool:
        """Whether the whole transcript is several copies of a shorter one."""
        return math.gcd(*self.outputs.values()) > 1

    def part(self) -> "LineFilter":
        """A filter for other lines, which shares the seeds and the prefixes with this one."""
        return LineFilter(self.by_ids, seeds=self.seeds, prefixes=self.prefixes)

    def admit(self, generation: Generation, live: bool = False) -> Line:
        """A line that is `live`, or has a seed of its own, cannot be a copy of another."""
        number, self.lines = self.lines, self.lines + 1
        try:
            settings = self._settings(generation)
        except UsageError as error:
            raise UsageError(f"generation {number + 1}: {error}") from error
        masked, generation = generation.masked, generation.as_evidence()
        prompt = generation.prompt_token_ids or []
        tokens = (generation.token_ids or []) if self.by_ids else listings(generation)[0]
        if not masked:  # otherwise a stop ends only its turn
            tokens = tokens[: generation.settings.get("max_new_tokens")]
            if settings.stop_sequences or not set(settings.eos_token_ids).isdisjoint(tokens[:-1]):
                tokens = settings.cut(tokens)
        skip_reason = self._skip_reason(generation, settings)
        start = hash((skip_reason, tuple(prompt) or (generation.prompt, repr(generation.messages))))
        fresh, end = self._walk(start, tokens, generation.mask)
        duplicate, repeats = False, None
        if skip_reason is None:
            request = hash((start, repr(settings)))
            separate = live or generation.settings.get("seed") not in _NO_SEED
            self.draws[request] += separate
            if tokens:
                output = hash((end, request, tuple(generation.mask or ())))
                duplicate = output in self.outputs
                self.outputs[output] += 1
                repeats = self._repeats(number, output, self.draws[request], separate)
        echo = self._echo(number, generation)
        return Line(
            number,
            generation,
            settings,
            prompt,
            tokens,
            fresh,
            skip_reason,
            duplicate,
            echo,
            repeats,
        )

    def _repeats(self, number: int, output: int, draws: int, separate: bool) -> Repeats | None:
        first, before, same = self.repeats.setdefault(output, Repeats(number, draws, 0))
        if first == number or not separate:
            return None
        self.repeats[output] = Repeats(first, before, same + 1)
        return Repeats(first, draws - before, same + 1)

    def _settings(self, generation: Generation) -> Settings:
        """Made once for all the lines that state the same."""
        key = repr([item for item in generation.settings.items() if item[0] != "seed"])
        if key not in self.settings:
            self.settings[key] = Settings.from_mapping(generation.settings)
        return self.settings[key]

    def _echo(self, number: int, generation: Generation) -> Line | None:
        """The prompt as an output of its own first token, if it comes with logprobs."""
        ids, values = generation.prompt_token_ids or [], generation.prompt_logprobs
        if not values or len(ids) < 2 or len(values) != len(ids):
            return None
        scored = Generation(
            token_ids=ids[1:],
            logprobs=values[1:],
            top_logprobs=(generation.prompt_top_logprobs or [])[1:] or None,
            ranks=(generation.prompt_ranks or [])[1:] or None,
            retokenised=generation.retokenised,
        )
        fresh, _ = self._walk(hash((PROMPT, ids[0])), ids[1:])
        return Line(number, scored, Settings(), ids[:1], ids[1:], fresh, PROMPT)

    def _skip_reason(self, generation: Generation, settings: Settings) -> SkipReason | None:
        if generation.failure:
            return "refused" if generation.refused else "failed"
        if generation.settings.get("temperature") is None:
            return NO_TEMPERATURE
        if settings.greedy:
            return GREEDY
        seed = generation.settings.get("seed")
        if seed in _NO_SEED:
            return None
        shared = seed in self.seeds
        self.seeds.add(seed)
        return SHARED_SEED if shared else None

    def _walk(
        self, prefix: int, tokens: Sequence[int], mask: Sequence[int] | None = None
    ) -> tuple[list[bool], int]:
        fresh = []
        for token, sampled in zip(tokens, mask or repeat(1), strict=False):
            fresh.append(bool(sampled) and prefix not in self.prefixes)
            if sampled:
                self.prefixes.add(prefix)
            prefix = hash((prefix, token))
        return fresh, prefix
