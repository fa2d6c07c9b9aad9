"""Whether an output ends where it should, and why one output is a prefix of another."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from losscheck.judges.greedy.explain import Explanation, at_fault, sentence
from losscheck.judges.greedy.outputs import ROLES, greedy_settings, has_own_tokens
from losscheck.judges.greedy.pairing import Pair
from losscheck.report import Finding, Witness
from losscheck.transcript import Generation

_STOPPED = ("stop", "eos", "word", "eos_token", "stop_sequence")  # as servers spell it


@dataclass(frozen=True)
class Limits:
    """What the model, where there is one, adds to an output's settings."""

    eos_token_ids: Collection[int] | None = None
    context: int | None = None


@dataclass(frozen=True)
class Violation:
    check: str  # "length" or "stopping"
    index: int
    reason: str
    certain: bool = True


def overrun(generation: Generation) -> Violation | None:
    """The first token past the budget or past a stop."""
    if not has_own_tokens(generation):
        return None
    tokens, settings = generation.token_ids or [], greedy_settings(generation)
    kept = settings.cut(tokens, _budget(generation))
    if len(kept) == len(tokens):
        return None
    if settings.ends(kept):
        reason = f"goes on for {len(tokens) - len(kept)} more after the stop at token"
        return Violation("stopping", len(kept), f"{reason} {len(kept) - 1}")
    return Violation(
        "length", len(kept), f"has {len(tokens)} tokens, over its budget of {len(kept)}"
    )


def early_stop(generation: Generation, limits: Limits) -> Violation | None:
    """An end before the budget that no stop accounts for."""
    tokens, budget = generation.token_ids or [], _budget(generation)
    if not has_own_tokens(generation) or budget is None or len(tokens) >= budget:
        return None
    settings = greedy_settings(generation)
    length = len(generation.prompt_token_ids or ()) + len(tokens)
    if (
        settings.ends(settings.cut(tokens))
        or _ends_at_eos(generation, limits)
        or says_stopped(generation)
        or generation.settings.get("stop")
        or (limits.context is not None and length >= limits.context)
    ):
        return None
    stops_known = limits.eos_token_ids is not None or bool(settings.eos_token_ids)
    reason = f"ends after {len(tokens)} of {budget} tokens, and not on a token that stops it"
    return Violation("length", len(tokens), reason, certain=stops_known)


def says_stopped(generation: Generation) -> bool:
    return generation.finish_reason in _STOPPED


def hides_its_stop(generation: Generation, limits: Limits) -> bool:
    """Whether the subject says that it met a stop, but left that token out, as servers do."""
    return says_stopped(generation) and not _shows_its_stop(generation, limits)


def stops_only_at_eos(generation: Generation) -> bool:
    """Whether its request is on record, and names no stop but EOS."""
    named = generation.settings.get("stop") or generation.settings.get("stop_sequences")
    return _budget(generation) is not None and not named


def violation_of(
    generation: Generation, other: Generation | None, limits: Limits
) -> Violation | None:
    """How `generation` ends wrongly. `other` is the same request's output on the other side."""
    if violation := overrun(generation):
        return violation
    if violation := early_stop(generation, limits):
        # By itself it proves nothing: the file may just omit each stopping token.
        sure = other is not None and _shows_up(other, generation, limits)
        return replace(violation, certain=violation.certain and sure)
    if other is None or not has_own_tokens(generation) or not _ends_at_eos(other, limits):
        return None
    tokens, ended = generation.token_ids or [], other.token_ids or []
    undeclared = "eos_token_ids" not in generation.settings | other.settings
    chose_to_end = len(ended) != _budget(other)
    if undeclared and chose_to_end and len(tokens) > len(ended) and tokens[: len(ended)] == ended:
        reason = f"goes on after the model's EOS at token {len(ended) - 1}, where the other ends"
        return Violation("stopping", len(ended), reason)
    return None


def explain_prefix(pair: Pair, index: int, limits: Limits) -> Explanation:
    """Why one output ends after `index` tokens, and the other goes on."""
    violations = {
        role: violation
        for role, one, other in zip(ROLES, pair, reversed(pair), strict=True)
        if (violation := violation_of(one, other, limits)) and violation.index <= index
    }
    reasons = [sentence(f"the {role} {violation.reason}") for role, violation in violations.items()]
    faulty = at_fault([role in violations and violations[role].certain for role in ROLES])
    if faulty:
        advice = "Test every token of an accepted block for a stop, and cap drafts by the budget."
        return Explanation("fault", " ".join(reasons), side_at_fault=faulty, next_step=advice)
    budgets = {_budget(generation) for generation in pair}
    if None not in budgets and len(budgets) > 1:
        reasons.append("The two requests had different budgets.")
    return Explanation(
        "unknown",
        " ".join(reasons) or "Nothing recorded says where the outputs should have ended.",
        next_step="Give both sides the same max_new_tokens and eos_token_ids, and record them.",
    )


def judge_endings(pairs: Sequence[Pair], limits: Limits) -> list[Finding]:
    findings = []
    for side, role in enumerate(ROLES):
        violations = [
            (index, pair[side], violation)
            for index, pair in enumerate(pairs)
            if (violation := violation_of(pair[side], pair[1 - side], limits))
        ]
        findings += ending_findings(role, violations)
    return findings


def ending_findings(
    role: str, violations: Iterable[tuple[int, Generation, Violation]]
) -> list[Finding]:
    """One finding for each kind of wrong ending. `role` is empty where there is only one side."""
    kinds: dict[tuple[str, bool], list[tuple[int, Generation, Violation]]] = {}
    for index, generation, violation in violations:
        kinds.setdefault((violation.check, violation.certain), []).append(
            (index, generation, violation)
        )
    return [_finding(role, found) for found in kinds.values()]


def _finding(role: str, found: Sequence[tuple[int, Generation, Violation]]) -> Finding:
    index, generation, violation = found[0]
    tokens = generation.token_ids or []
    message = f"On prompt {index} the {role or 'output'} {violation.reason}."
    if len(found) > 1:
        message += f" {len(found)} outputs end wrongly in this way."
    if not violation.certain:
        message += " Record the stopping token and eos_token_ids, or a finish_reason, to settle it."
    return Finding(
        check=violation.check,
        scenario=role,
        verdict="fail" if violation.certain else "inconclusive",
        message=message,
        witness=Witness(
            prompt=generation.prompt_token_ids or [],
            prefix=tokens[: violation.index],
            token=tokens[violation.index] if violation.index < len(tokens) else None,
        ),
        details={"prompts": [index for index, _, _ in found]},
    )


def _shows_up(other: Generation, early: Generation, limits: Limits) -> bool:
    """Whether `other` goes on from where `early` ends, or shows that stops are recorded."""
    tokens, others = early.token_ids or [], other.token_ids or []
    goes_on = len(others) > len(tokens) and others[: len(tokens)] == tokens
    return goes_on or _shows_its_stop(other, limits)


def _shows_its_stop(generation: Generation, limits: Limits) -> bool:
    ends = greedy_settings(generation).ends(generation.token_ids or [])
    return ends or _ends_at_eos(generation, limits)


def _ends_at_eos(generation: Generation, limits: Limits) -> bool:
    """Whether it ends at the model's own EOS, which is in force unless the settings name one."""
    tokens = generation.token_ids or []
    in_force = not generation.settings.get("eos_token_ids")
    return bool(tokens) and in_force and tokens[-1] in (limits.eos_token_ids or ())


def _budget(generation: Generation) -> int | None:
    return generation.settings.get("max_new_tokens")
