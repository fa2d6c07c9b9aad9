"""Sampling settings, and the one definition of logits -> probabilities."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from losscheck.contexts import Context as Context
from losscheck.contexts import RowContexts, Span, require_in_vocabulary
from losscheck.engines import ENGINES, LLAMA_CPP, SGLANG, Engine, Penalties
from losscheck.errors import UsageError
from losscheck.grammars import Grammar, grammar_from
from losscheck.transfers import ids_on, sent_to

FILTERS = ("top_k", "top_p", "min_p")
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")

_ORDER_ONLY = "-order"

# What `Settings.order` may name: an engine, or its order of steps with the usual penalties.
_RULES: Mapping[str, Engine] = {
    **ENGINES,
    **{
        engine.name + _ORDER_ONLY: replace(engine, penalties=Penalties())
        for engine in (SGLANG, LLAMA_CPP)
    },
}
ORDERS: Mapping[str, tuple[str, ...]] = {name: rules.steps for name, rules in _RULES.items()}
# Those that a function may follow unasked. To leave the prompt out of a repetition penalty is a
# fault, unless its author says whose penalties it has.
USUAL_ORDERS = tuple(name for name in ORDERS if _RULES[name].penalties == Penalties())


@dataclass(frozen=True)
class Settings:
    """How logits become a distribution, and when an output ends. Every default is "off"."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0  # usually on the prompt and the output
    presence_penalty: float = 0.0  # usually on the output only
    frequency_penalty: float = 0.0  # usually on the output only
    min_new_tokens: int = 0  # masks EOS until the output is this long
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    eos_token_ids: Sequence[int] = ()
    stop_sequences: Sequence[Sequence[int]] = ()
    order: str = "transformers"  # the engine whose order of steps and whose penalties apply
    penalty_window: int = 0  # the penalties count only this many of the last tokens; 0 is all
    grammar: Grammar | None = None

    def __post_init__(self) -> None:
        for name, (kind, allowed, wording) in _RANGES.items():
            value = getattr(self, name)
            if not (isinstance(value, kind) and math.isfinite(value) and allowed(value)):
                raise UsageError(f"{name} must be {wording}, not {value!r}")
        if self.order not in ORDERS:
            raise UsageError(f"unknown order {self.order!r}; known: {', '.join(ORDERS)}")
        if not isinstance(self.grammar, Grammar | None):
            object.__setattr__(self, "grammar", grammar_from(self.grammar))
        try:
            tidy = {
                "logit_bias": {int(token): float(b) for token, b in self.logit_bias.items()},
                "eos_token_ids": tuple(map(int, self.eos_token_ids)),
                "stop_sequences": tuple(tuple(map(int, stop)) for stop in self.stop_sequences),
            }
        except (TypeError, ValueError, AttributeError) as error:
            raise UsageError(
                "logit_bias maps ids to numbers, eos_token_ids is a list of ids, and "
                f"stop_sequences is a list of lists of ids: {error}"
            ) from error
        for name, value in tidy.items():
            object.__setattr__(self, name, value)
        if not all(bias < math.inf for bias in self.logit_bias.values()):
            raise UsageError("a logit_bias must be a finite number, or -inf to ban its token")
        if not all(self.stop_sequences):
            raise UsageError("a stop sequence cannot be empty")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Settings":
        """The settings among `values`. Other names, and values of None, are left out."""
        known = (*SETTING_NAMES, *_NOT_ARGUMENTS)
        return cls(**{name: values[name] for name in known if values.get(name) is not None})

    def to_dict(self) -> dict[str, Any]:
        """Every setting that a function may be passed, as fresh lists and dicts."""
        return {name: getattr(self, name) for name in SETTING_NAMES} | {
            "logit_bias": dict(self.logit_bias),
            "eos_token_ids": list(self.eos_token_ids),
            "stop_sequences": [list(stop) for stop in self.stop_sequences],
        }

    def active(self) -> dict[str, Any]:
        """The settings that are not off."""
        off = Settings().to_dict()
        return {name: value for name, value in self.to_dict().items() if value != off[name]}

    def stated(self) -> dict[str, Any]:
        """All that a transcript's line needs to give these settings back, as plain JSON."""
        values = {"temperature": self.temperature} | self.active() | {"order": self.order}
        values |= {"penalty_window": self.penalty_window} if self.penalty_window else {}
        return values | ({"grammar": self.grammar.to_dict()} if self.grammar else {})

    @property
    def reshapes_logits(self) -> bool:
        """Whether the best token can differ from the best raw logit."""
        masks_eos = self.min_new_tokens and self.eos_token_ids
        return bool(self.penalised or self.logit_bias or masks_eos or self.grammar)

    @property
    def redraws(self) -> bool:
        """Whether a token is drawn without the grammar first, where that changes its chance."""
        filtered = not self.greedy and (self.top_k or self.top_p < 1 or self.min_p)
        return bool(self.grammar and filtered and not _RULES[self.order].masks_first)

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def ends(self, output: Sequence[int]) -> bool:
        """Whether the last token of `output` is an EOS or completes a stop sequence."""
        return bool(output) and (
            output[-1] in self.eos_token_ids
            or any(tuple(output[-len(stop) :]) == stop for stop in self.stop_sequences)
        )

    def cut(self, output: Sequence[int], max_new_tokens: int | None = None) -> list[int]:
        """`output` up to the budget or its first stop, with the token that stopped it."""
        kept: list[int] = []
        for token in output[:max_new_tokens]:
            kept.append(token)
            if self.ends(kept):
                break
        return kept


_NOT_ARGUMENTS = ("order", "penalty_window", "grammar")  # no function is passed these
SETTING_NAMES = tuple(item.name for item in fields(Settings) if item.name not in _NOT_ARGUMENTS)

_RANGES: Mapping[str, tuple[Any, Any, str]] = {
    "repetition_penalty": (Real, lambda x: x > 0, "above 0"),
    "presence_penalty": (Real, lambda x: True, "a finite number"),
    "frequency_penalty": (Real, lambda x: True, "a finite number"),
    "min_new_tokens": (Integral, lambda x: x >= 0, "a whole number, 0 or more"),
    "penalty_window": (Integral, lambda x: x >= 0, "a whole number, 0 (all) or more"),
    "temperature": (Real, lambda x: x >= 0, "0 or more"),
    "top_k": (Integral, lambda x: x >= 0, "a whole number, 0 (off) or more"),
    "top_p": (Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
}


def engine_of(order: str) -> str:
    return order.removesuffix(_ORDER_ONLY)


def pinned_orders(engine: str) -> list[str]:
    """What a user means by an engine's order: with the usual penalties, or with its own."""
    return [name for name in (engine + _ORDER_ONLY, engine) if name in ORDERS]


def orders_of(order: str) -> list[str]:
    """The order that is named, and any other that its engine may follow with no sign of it."""
    other = _RULES[order].other_order
    return [order, other] if other else [order]


def distinct_orders(settings: Settings, candidates: Iterable[str]) -> dict[str, list[str]]:
    """The engines among `candidates`, grouped by the distribution that they give."""
    active = settings.active().keys()
    clashes = [("logit_bias", "repetition_penalty")]  # every other pair of steps commutes
    if not settings.greedy:
        clashes += [("top_p", step) for step in ("temperature", "top_k", "min_p")]
        clashes += [("min_p", "temperature")]
    scales = "repetition_penalty" in active
    subtracts = bool(settings.presence_penalty or settings.frequency_penalty)
    groups: dict[tuple[bool, ...], list[str]] = {}
    for name in candidates:
        place = {step: index for index, step in enumerate(ORDERS[name])}
        place["repetition_penalty"] = place["penalties"]
        rule = _RULES[name].penalties
        key = (
            *(place[a] < place[b] for a, b in clashes if {a, b} <= active),
            scales and rule.repetition_counts_prompt,
            subtracts and rule.presence_counts_prompt,
            scales and subtracts and rule.repetition_first,
            replace(settings, order=name).redraws if settings.grammar else False,
        )
        groups.setdefault(key, []).append(name)
    return {names[0]: names for names in groups.values()}


def contexts_along(
    prompt: Sequence[int], tokens: Sequence[int], start: int = 0, stop: int | None = None
) -> RowContexts:
    """The context in which each of `tokens[start:stop]` was chosen."""
    return RowContexts([Span(prompt, tokens, start, len(tokens) if stop is None else stop)])


def process_logits(logits: Tensor, settings: Settings, contexts: Iterable[Context] = ()) -> Tensor:
    """Apply `settings` to logits `[..., V]`, in float32 or wider. Masked tokens get -inf.

    `contexts` holds one entry for each row, and is read only by the penalties, a grammar and
    `min_new_tokens`. Greedy settings leave out the temperature and the filters, which cannot
    change the maximiser. Every filter keeps the tokens that tie with the last one kept.
    The input is never changed, but may be returned as it is.
    """
    shape, dtype = logits.shape, logits.dtype
    rows = logits if dtype in (torch.float32, torch.float64) else logits.float()
    rows = rows if len(shape) == 2 else rows.reshape(-1, shape[-1])
    masks_eos = bool(settings.min_new_tokens and settings.eos_token_ids)
    remembers = settings.penalised or masks_eos or settings.grammar
    history = RowContexts.of(contexts if remembers else ())
    if remembers and len(history) != len(rows):
        raise UsageError(f"{len(rows)} rows of logits need as many contexts, not {len(history)}")
    if settings.grammar:
        return _constrained(rows, settings, settings.grammar, history).reshape(shape)
    if masks_eos:
        eos, least = settings.eos_token_ids, settings.min_new_tokens
        early = [eos if length < least else () for length in history.output_lengths()]
        if any(early):
            rows = rows.masked_fill(_counts(early, rows) > 0, -math.inf)
    for step in ORDERS[settings.order]:
        if step == "logit_bias" and settings.logit_bias:
            rows = _biased(rows, settings.logit_bias)
        elif step == "penalties" and settings.penalised:
            rows = _penalised(rows, settings, history)
        elif settings.greedy:
            continue
        elif step == "temperature" and settings.temperature != 1:
            rows = _tempered(rows, settings.temperature)
        elif step == "top_k" and 0 < settings.top_k < shape[-1]:
            rows = _at_least(rows, kth_largest(rows, settings.top_k))
        elif step == "top_p" and settings.top_p < 1:
            rows = _at_least(rows, _nucleus_edge(rows, settings.top_p))
        elif step == "min_p" and settings.min_p > 0:
            rows = _at_least(rows, rows.amax(-1, keepdim=True) + math.log(settings.min_p))
    return rows if len(shape) == 2 else rows.reshape(shape)


def probabilities(logits: Tensor, settings: Settings, contexts: Iterable[Context] = ()) -> Tensor:
    """The distribution of the next token. Greedy settings put it all on the first maximiser."""
    processed = process_logits(logits, settings, contexts)
    if settings.greedy:
        return torch.zeros_like(processed).scatter_(-1, processed.argmax(-1, keepdim=True), 1.0)
    return processed.softmax(-1)


def kth_largest(rows: Tensor, k: int) -> Tensor:
    """The lowest of the `k` best logits in each of `rows [R, V]`, as `[R, 1]`."""
    if rows.device.type == "cpu" and 16 * k > rows.shape[-1] > 256:  # here numpy is 5 times faster
        place = rows.shape[-1] - k
        return torch.from_numpy(np.partition(rows.detach().numpy(), place)[:, place, None].copy())
    return rows.topk(k).values[:, -1:]


def _constrained(
    rows: Tensor, settings: Settings, grammar: Grammar, history: RowContexts
) -> Tensor:
    allowed = [list(grammar.allowed(output)) for _, output in history]
    legal = _counts(allowed, rows) > 0
    legal |= ~legal.any(-1, keepdim=True)  # the fault lies with the token that left the grammar
    others = replace(settings, grammar=None)
    masked = process_logits(rows.masked_fill(~legal, -math.inf), others, history)
    if not settings.redraws:
        return masked
    first = process_logits(rows, others, history).log_softmax(-1)
    illegal = first.masked_fill(legal, -math.inf).logsumexp(-1, keepdim=True)
    return first.masked_fill(~legal, -math.inf).logaddexp(illegal + masked.log_softmax(-1))


def _tempered(rows: Tensor, temperature: float) -> Tensor:
    if temperature < 1e-6:  # the quotient could overflow, or the divisor round to 0
        return (rows - rows.amax(-1, keepdim=True)) / max(temperature, torch.finfo(rows.dtype).tiny)
    return rows / temperature


def _at_least(rows: Tensor, edge: Tensor) -> Tensor:
    return rows.masked_fill(rows < edge, -math.inf)


def _nucleus_edge(rows: Tensor, top_p: float) -> Tensor:
    """The lowest logit of the smallest set of best tokens whose mass reaches `top_p`."""
    if rows.device.type == "cpu":  # numpy sorts a real vocabulary about ten times faster
        ascending = torch.from_numpy(np.sort(rows.detach().numpy()))
    else:
        ascending = rows.sort().values
    dropped = (ascending.softmax(-1).cumsum(-1) <= 1 - top_p).sum(-1, keepdim=True)
    return ascending.gather(-1, dropped.clamp(max=rows.shape[-1] - 1))


def _biased(rows: Tensor, bias: Mapping[int, float]) -> Tensor:
    require_in_vocabulary(bias, rows.shape[-1])
    values = torch.tensor(list(bias.values()), dtype=rows.dtype, device="cpu")
    shift = rows.new_zeros(rows.shape[-1])
    shift[ids_on(rows.device, list(bias))] = sent_to(rows.device, values)
    return rows + shift


def _penalised(rows: Tensor, settings: Settings, history: RowContexts) -> Tensor:
    rule, window = _RULES[settings.order].penalties, settings.penalty_window

    def counted(with_prompt: bool) -> Tensor:
        counts = history.counts(rows.shape[-1], with_prompt=with_prompt, window=window)
        return sent_to(rows.device, torch.from_numpy(counts).to(rows.dtype))

    def scaled(rows: Tensor) -> Tensor:
        if (penalty := settings.repetition_penalty) == 1:
            return rows
        seen = counted(rule.repetition_counts_prompt) > 0
        return torch.where(seen, torch.where(rows > 0, rows / penalty, rows * penalty), rows)

    def lowered(rows: Tensor) -> Tensor:
        if not (settings.presence_penalty or settings.frequency_penalty):
            return rows
        counts = counted(rule.presence_counts_prompt)
        rows = rows - settings.frequency_penalty * counts
        return rows - settings.presence_penalty * counts.clamp(max=1)

    return lowered(scaled(rows)) if rule.repetition_first else scaled(lowered(rows))


def _counts(sequences: Sequence[Sequence[int]], like: Tensor) -> Tensor:
    """How often each token occurs in each sequence, shaped as `like`."""
    vocabulary = like.shape[-1]
    cells: list[int] = []
    for row, tokens in enumerate(sequences):
        require_in_vocabulary(tokens, vocabulary)
        cells += [row * vocabulary + token for token in tokens]
    index = ids_on(like.device, cells)
    flat = like.new_zeros(like.numel()).index_add_(0, index, like.new_ones(len(cells)))
    return flat.view(like.shape)
