"""Whether an output ends where it should: the `length` and `stopping` checks of every command."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from losscheck.models.compat import context_length
from losscheck.models.loading import ModelCopies
from losscheck.report import Finding, Witness
from losscheck.settings import Settings
from losscheck.subjects.spelling import PART_OF_A_CHARACTER
from losscheck.transcript import Generation

_STOPPED = ("stop", "eos", "word", "eos_token", "stop_sequence")  # as servers spell it
_INTERRUPTED = ("cancelled", "canceled", "abort", "aborted", "content_filter", "tool_calls")
_PASSED = {"length": "stay within their budget", "stopping": "run past none of their stops"}

# Engines end an output a little before the context does, to leave room for a block of drafts.
_MOST_RESERVED = 16
# A context that is not stated is taken to be a multiple of one of these, as 2,048 and 8,000 are.
_CONTEXT_STEPS = (256, 500)
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


@dataclass(frozen=True)
class Limits:
    """What the model and the server add to an output's own settings. None is "not known"."""

    eos_token_ids: Collection[int] | None = None  # the model's
    context: int | None = None  # the server's
    tokenizer: Any = None
    stops_at_eos: bool = False  # whether the model's EOS ends an output that names no other
    model: ModelCopies | None = None  # its tokenizer is loaded only if there is text to read
    maybe_full: int | None = None  # a length at which a context that is not stated may end

    @classmethod
    def of(cls, model: ModelCopies | None, context: int | None = None) -> "Limits":
        return cls(model.eos_token_ids if model else None, context, model=model)

    def after(self, generations: Iterable[Generation]) -> "Limits":
        """With what one subject's outputs show of a context that it does not state."""
        return _with_lengths(self, set(map(_lengths, generations)))


@dataclass(frozen=True)
class WrongEnding:
    check: str  # "length" or "stopping"
    index: int  # of the first token that should not be there, or that is missing
    reason: str  # completes "The output ..."
    certain: bool = True


LocatedEnding = tuple[int, Generation, WrongEnding]
"""The number of a generation, that generation, and how it ends wrongly."""


def judge_endings(generations: Iterable[Generation], limits: Limits) -> list[Finding]:
    """The findings on one subject's outputs, which are read once. Failed requests are skipped."""
    suspects, lengths = [], set()
    judged: Counter[str] = Counter()
    for index, generation in enumerate(generations):
        if generation.failure:
            continue
        exact, settings = generation.output_is_exact, _settings(generation, limits)
        by_ids = exact and (settings.eos_token_ids or settings.stop_sequences)
        judged["length"] += exact and budget_of(generation) is not None
        judged["stopping"] += bool(by_ids or generation.settings.get("stop")) > generation.masked
        lengths.add(_lengths(generation))
        if violations_of(generation, limits):
            suspects.append((index, generation))
    limits = _with_lengths(limits, lengths)
    found = [(i, one, wrong) for i, one in suspects for wrong in violations_of(one, limits)]
    findings = ending_findings(found, "")
    for check, wording in _PASSED.items():
        if judged[check] and all(finding.check != check for finding in findings):
            said = f"All {judged[check]:,} outputs that could be judged {wording}."
            findings.append(Finding(check=check, verdict="pass", message=said))
    return findings


def violations_of(generation: Generation, limits: Limits) -> list[WrongEnding]:
    """Each way in which one output ends wrongly."""
    if generation.masked:
        return _long_turns(generation)
    found = []
    if generation.output_is_exact:
        tokens, budget = generation.token_ids or [], budget_of(generation)
        found = overruns(tokens, _settings(generation, limits), budget)[1]
    if past := _past_stop_string(generation, limits):
        return [*found, past]
    early = None if found else _early_end(generation, limits)
    return [early] if early else found


def _long_turns(generation: Generation) -> list[WrongEnding]:
    """A stop may end any turn, and the budget may be each turn's or the whole line's."""
    budget, longest = budget_of(generation), max(generation.turns(), key=len, default=range(0))
    if budget is None or len(longest) <= budget:
        return []
    reason = f"has a turn of {len(longest)} tokens, over its budget of {budget}"
    return [WrongEnding("length", longest[budget], reason)]


def overruns(
    tokens: list[int], settings: Settings, budget: int | None
) -> tuple[list[int], list[WrongEnding]]:
    """The tokens up to the budget or the first stop, and the rules that the others break."""
    stops = settings.eos_token_ids or settings.stop_sequences
    kept = settings.cut(tokens, budget) if stops else tokens[:budget]
    found = []
    if len(tokens) > len(kept) and settings.ends(kept):
        reason = f"goes on for {len(tokens) - len(kept)} more after the stop at token"
        found.append(WrongEnding("stopping", len(kept), f"{reason} {len(kept) - 1}"))
    if budget is not None and len(tokens) > budget:
        reason = f"has {len(tokens)} tokens, over its budget of {budget}"
        found.append(WrongEnding("length", budget, reason))
    return kept, found


def shortfall(tokens: list[int], settings: Settings, budget: int | None) -> WrongEnding | None:
    """An end before the budget, on a token that stops nothing."""
    if budget is None or len(tokens) >= budget or settings.ends(tokens):
        return None
    reason = f"ends after {len(tokens)} of {budget} tokens, and not on a token that stops it"
    return WrongEnding("length", len(tokens), reason)


def budget_of(generation: Generation) -> int | None:
    return generation.settings.get("max_new_tokens")


def says_stopped(generation: Generation) -> bool:
    return generation.finish_reason in _STOPPED


def shows_its_stop(generation: Generation, limits: Limits) -> bool:
    """Whether its last token is one that ends an output."""
    return _settings(generation, replace(limits, stops_at_eos=True)).ends(
        generation.token_ids or []
    )


def hides_its_stop(generation: Generation, limits: Limits) -> bool:
    """Whether a token was drawn that ended the output, and is left out, as many servers do."""
    budget, reason = budget_of(generation), generation.finish_reason
    early = len(generation.token_ids or ()) < budget if budget else reason is not None
    if generation.masked or not early or reason in ("length", *_INTERRUPTED):
        return False
    if shows_its_stop(generation, limits):
        return False
    if limits.eos_token_ids is None:  # engines that list ids list the EOS too; it adds no text
        texts = generation.token_texts
        return bool(texts and texts[-1] and (generation.text or "").endswith(texts[-1]))
    return True


def ending_findings(
    found: Iterable[LocatedEnding], scenario: str, whose: str = "output"
) -> list[Finding]:
    """One finding for each kind of wrong ending. One that is not certain is a warning."""
    kinds: dict[tuple[str, bool], list[LocatedEnding]] = {}
    for each in found:
        kinds.setdefault((each[2].check, each[2].certain), []).append(each)
    return [_finding(alike, scenario, whose) for alike in kinds.values()]


def _finding(found: Sequence[LocatedEnding], scenario: str, whose: str) -> Finding:
    index, generation, violation = found[0]
    tokens = generation.token_ids or []
    message = f"On prompt {index} the {whose} {violation.reason}."
    if len(found) > 1:
        message += f" {len(found)} outputs end wrongly in this way."
    if not violation.certain and generation.finish_reason != "length":
        message += " Record the stopping token and eos_token_ids, or a finish_reason, to settle it."
    return Finding(
        check=violation.check,
        scenario=scenario,
        verdict="fail" if violation.certain else "warning",
        message=message,
        witness=Witness(
            prompt=generation.prompt_token_ids or [],
            prefix=tokens[: violation.index],
            token=tokens[violation.index] if violation.index < len(tokens) else None,
        ),
        details={"prompts": [index for index, _, _ in found]},
    )


def _settings(generation: Generation, limits: Limits) -> Settings:
    settings = Settings.from_mapping(generation.settings)
    if limits.stops_at_eos and limits.eos_token_ids and not settings.eos_token_ids:
        return replace(settings, eos_token_ids=tuple(limits.eos_token_ids))
    return settings


def _early_end(generation: Generation, limits: Limits) -> WrongEnding | None:
    """It is certain only where the subject's own reason for it is false."""
    reason, tokens = generation.finish_reason, generation.token_ids or []
    if not generation.output_is_exact or reason in _INTERRUPTED:
        return None
    settings = _settings(generation, replace(limits, stops_at_eos=True))
    short = shortfall(tokens, settings, budget_of(generation))
    if says_stopped(generation):
        return _before_its_minimum(generation, settings)
    length = _lengths(generation)[0]
    contexts = (limits.context, context_length(limits.model.config) if limits.model else None)
    if short is None or any(_fills(length or len(tokens), context) for context in contexts):
        return None
    if reason != "length":  # a file may just omit each stopping token
        return None if generation.settings.get("stop") else replace(short, certain=False)
    said = f'ends after {len(tokens)} of {budget_of(generation)} tokens with finish_reason "length"'
    if not length or _fills(length, limits.maybe_full):
        doubt = "which is right only if the server's context, which is not stated, is full"
    elif not _ids_cover_the_text(generation, limits):
        doubt = "but its text holds more than those tokens"
    else:
        return replace(short, reason=f"{said}, though the context has room after {length:,}")
    return replace(short, reason=f"{said}, {doubt}", certain=False)


def _before_its_minimum(generation: Generation, settings: Settings) -> WrongEnding | None:
    tokens, least = generation.token_ids or [], settings.min_new_tokens
    if generation.settings.get("stop") or settings.stop_sequences:
        return None  # engines differ on whether the minimum holds those back
    index = len(tokens) - settings.ends(tokens)
    if index >= least or index == budget_of(generation):
        return None
    return WrongEnding("stopping", index, f"stops at token {index}, under min_new_tokens={least}")


def _lengths(generation: Generation) -> tuple[int, int | None]:
    """That of prompt and output (0 if unknown), and the output's if it was cut short."""
    prompt = generation.prompt_token_count or len(generation.prompt_token_ids or ())
    count = len(generation.token_ids or ())
    cut = generation.finish_reason == "length" and count < (budget_of(generation) or 0)
    return prompt and prompt + count, count if cut else None


def _with_lengths(limits: Limits, lengths: Collection[tuple[int, int | None]]) -> Limits:
    """A full context ends the longest sequence, at a round length or whatever the prompt."""
    if limits.context is not None:
        return limits
    longest = max((length for length, _ in lengths), default=0)
    cuts = {count for length, count in lengths if length == longest} - {None}
    round_ = any(-longest % step <= _MOST_RESERVED for step in _CONTEXT_STEPS)
    return replace(limits, maybe_full=longest if round_ or len(cuts) > 1 else None)


def _fills(length: int, context: int | None) -> bool:
    return context is not None and length >= context - min(_MOST_RESERVED, context // 16)


def _ids_cover_the_text(generation: Generation, limits: Limits) -> bool:
    """Ids that are read from logprobs lack each token that had no entry."""
    text = (generation.text or "").replace(PART_OF_A_CHARACTER, "").strip()
    spell = _speller(generation, limits, special=True) if text else None
    return spell is None or len(spell(len(generation.token_ids or ()))) >= len(text)


def _past_stop_string(generation: Generation, limits: Limits) -> WrongEnding | None:
    stops = [stop for stop in generation.settings.get("stop") or () if stop]
    if not stops:
        return None
    text, spell = generation.text or "", _speller(generation, limits)
    count = len(generation.token_ids or generation.token_texts or ())
    least = generation.settings.get("min_new_tokens") or 0
    if least and spell is None:
        return None
    # Some engines look for no stop string until the minimum is reached.
    start = len(spell(least)) if spell and least else 0
    listed = spell(count)[start:] if spell else ""
    for stop in stops:
        if spell and stop in listed:
            if (kept := _tokens_to_reach(stop, spell, start, count)) < count:
                which = "it" if stop in text else "its text ends there, but its list of tokens"
                return WrongEnding(
                    "stopping", kept, f"meets the stop {stop!r}, and {which} runs on"
                )
        elif not least and text.partition(stop)[2].strip():
            return WrongEnding("stopping", 0, f"has text beyond the stop {stop!r}")
    return None


def _tokens_to_reach(stop: str, spell: Callable[[int], str], start: int, count: int) -> int:
    first = bisect_left(range(count), True, key=lambda end: stop in spell(end)[start:])
    # Engines hold text back while it ends in the middle of a character.
    ends = range(first, min(first + _LONGEST_CHARACTER, count))
    return next((end for end in ends if not spell(end).endswith(PART_OF_A_CHARACTER)), ends.stop)


def _speller(
    generation: Generation, limits: Limits, special: bool = False
) -> Callable[[int], str] | None:
    """From a count to the text of so many tokens, where the tokens are the subject's own."""
    ids, texts = generation.token_ids, generation.token_texts
    if ids is not None and not generation.output_is_exact:
        return None
    tokenizer = limits.tokenizer or (limits.model and limits.model.tokenizer)
    if ids and tokenizer and max(ids) < len(tokenizer):
        options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
        return lambda count: tokenizer.decode(ids[:count], **options)
    return (lambda count: "".join(texts[:count])) if texts else None
