"""What two outputs for one request show of each other's endings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from losscheck.judges.endings import (
    Limits,
    WrongEnding,
    budget_of,
    ending_findings,
    shows_its_stop,
    violations_of,
)
from losscheck.judges.greedy.explain import Explanation, at_fault, sentence
from losscheck.judges.greedy.outputs import ROLES
from losscheck.judges.greedy.pairing import Pair
from losscheck.report import Finding
from losscheck.transcript import Generation


@dataclass(frozen=True)
class PairedEndings:
    pairs: Mapping[int, Pair]
    limits: Sequence[Limits]  # of each side

    @classmethod
    def of(cls, pairs: Mapping[int, Pair], limits: Limits) -> "PairedEndings":
        return cls(pairs, [limits.after(pair[side] for pair in pairs.values()) for side in (0, 1)])

    def findings(self) -> list[Finding]:
        findings = []
        for side, role in enumerate(ROLES):
            found = [
                (number, pair[side], violation)
                for number, pair in self.pairs.items()
                for violation in self._violations(pair, side)
            ]
            findings += ending_findings(found, role, whose=role)
        return findings

    def explain_prefix(self, pair: Pair, index: int) -> Explanation:
        """Why one output ends after `index` tokens, and the other goes on."""
        if any(each.masked for each in pair):
            return Explanation(
                "unknown",
                "One side ends its turn here and the other goes on, after the same tokens.",
                next_step="Give both sides the same stops and the same budget for each turn.",
            )
        found = [[v for v in self._violations(pair, side) if v.index <= index] for side in (0, 1)]
        reasons = [
            sentence(f"the {role} {violations[0].reason}")
            for role, violations in zip(ROLES, found, strict=True)
            if violations
        ]
        if faulty := at_fault([any(each.certain for each in side) for side in found]):
            step = "Test every token of an accepted block for a stop, and cap drafts by the budget."
            return Explanation("fault", " ".join(reasons), side_at_fault=faulty, next_step=step)
        budgets = set(map(budget_of, pair))
        if None not in budgets and len(budgets) > 1:
            reasons.append("The two requests had different budgets.")
        return Explanation(
            "unknown",
            " ".join(reasons) or "Nothing recorded says where the outputs should have ended.",
            next_step="Give both sides the same max_new_tokens and eos_token_ids, and record them.",
        )

    def _violations(self, pair: Pair, side: int) -> list[WrongEnding]:
        generation, other, limits = pair[side], pair[1 - side], self.limits[side]
        if found := violations_of(generation, limits):
            sure = _ends_too_soon(generation, other, limits)
            return [replace(each, certain=each.certain or sure) for each in found]
        if generation.masked or other.masked:
            return []
        return _past_the_models_eos(generation, other, limits)


def choosers(pair: Pair, index: int) -> int:
    """How many of the two sides sampled a token at `index`, rather than were given one or ended."""
    return sum(index < len(each.token_ids or ()) and each.is_sampled(index) for each in pair)


def stops_only_at_eos(generation: Generation) -> bool:
    """Whether its request is on record, and names no stop but EOS."""
    named = generation.settings.get("stop") or generation.settings.get("stop_sequences")
    return budget_of(generation) is not None and not named


def _ends_too_soon(early: Generation, other: Generation, limits: Limits) -> bool:
    """Whether `other` goes on from an end with no reason, or shows that stops are recorded."""
    stops_known = limits.eos_token_ids is not None or early.settings.get("eos_token_ids")
    if early.finish_reason == "length" or not stops_known:
        return False
    return _goes_on(other, early) or shows_its_stop(other, limits)


def _past_the_models_eos(
    generation: Generation, other: Generation, limits: Limits
) -> list[WrongEnding]:
    ended = other.token_ids or []
    undeclared = "eos_token_ids" not in generation.settings | other.settings
    at_eos = bool(ended) and ended[-1] in (limits.eos_token_ids or ())
    chose_to_end = undeclared and at_eos and len(ended) != budget_of(other)
    if not (chose_to_end and generation.output_is_exact and _goes_on(generation, other)):
        return []
    reason = f"goes on after the model's EOS at token {len(ended) - 1}, where the other ends"
    return [WrongEnding("stopping", len(ended), reason)]


def _goes_on(longer: Generation, shorter: Generation) -> bool:
    tokens, start = longer.token_ids or [], shorter.token_ids or []
    return len(tokens) > len(start) and tokens[: len(start)] == start
