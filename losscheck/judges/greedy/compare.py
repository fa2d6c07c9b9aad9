"""Comparing two sides' greedy outputs with the model at hand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from losscheck.judges.endings import Limits, hides_its_stop, says_stopped
from losscheck.judges.greedy.explain import (
    NEXT_STEPS,
    Explanation,
    as_finding,
    at_fault,
    divergence_of,
    own_view,
    sentence,
)
from losscheck.judges.greedy.findings import (
    describe_allowance,
    gap_chart,
    judge_side,
    quote,
    what_would_settle,
)
from losscheck.judges.greedy.outputs import ROLES, completed, output_of, spell
from losscheck.judges.greedy.pairing import Pair, first_difference
from losscheck.judges.greedy.prefixes import PairedEndings, choosers, stops_only_at_eos
from losscheck.judges.greedy.reported import reported_divergences
from losscheck.judges.greedy.scorer import Assessed, GreedyScorer
from losscheck.judges.greedy.screening import screen
from losscheck.judges.greedy.texts import assess_texts, trust_by_witness
from losscheck.judges.results import Results
from losscheck.judges.rotary import fit_rotary_factors
from losscheck.judges.rounding import Precision, cause_of
from losscheck.models.devices import dtype_name
from losscheck.models.loading import ModelCopies
from losscheck.report import Divergence, Side, Table

_EQUAL_STEPS = 2  # a float32 matrix product may sum two equal rows in different orders
_REST_TOKENS = 32  # shown after the divergence


def compare(
    pairs: Sequence[Pair],
    scorer: GreedyScorer,
    precision: Precision,
    *,
    names: Sequence[str] = ROLES,
    alpha: float = 1e-6,
) -> Results:
    """Explain where each pair parts, and judge every token of both sides on its own prefix."""
    results, screened = Results(), screen(pairs)
    candidates = (candidate for _, candidate in screened.comparable.values())
    model = fit_rotary_factors(scorer.model, results, saved=candidates)
    scorer = scorer if model is scorer.model else GreedyScorer(model, scorer.track)
    # With the reasoning cut out of the text, and no ids, the model cannot read what was drawn.
    by_text = {
        number: pair
        for number, pair in screened.comparable.items()
        if any(each.reasoning and not completed(each, model).output_is_exact for each in pair)
    }
    outputs = [
        output_of(number, generation, model, f"the {role}")
        for number, pair in screened.comparable.items()
        if number not in by_text
        for role, generation in zip(ROLES, pair, strict=True)
    ]
    assessed, noise = assess_texts(scorer, outputs, precision)
    couples = [
        (
            trust_by_witness(one, other, model.tokenizer),
            trust_by_witness(other, one, model.tokenizer),
        )
        for one, other in zip(assessed[::2], assessed[1::2], strict=True)
    ]
    with_ids = {a.output.index: (a.output.generation, b.output.generation) for a, b in couples}
    endings = PairedEndings.of({**screened.answered, **with_ids}, Limits.of(model))
    explainer = _Explainer(model, precision, endings, names)
    results.notes += describe_allowance(assessed, noise, precision) if assessed else []
    sides = []
    for role, side in zip(ROLES, zip(*couples, strict=True), strict=False):
        judged, settled = judge_side(role, side, scorer, precision, alpha / len(ROLES))
        sides.append(settled)
        results.findings += judged.findings
        results.notes += judged.notes
        results.untested = judged.untested  # the candidate's
    found = [explainer.divergence(couple) for couple in zip(*sides, strict=True)]
    found += reported_divergences(by_text, precision, endings, names)
    results.divergences = sorted(filter(None, found), key=lambda each: each.prompt_index)
    results.findings.insert(0, as_finding(results.divergences, len(screened.comparable)))
    results.findings += endings.findings()
    if by_text:
        results.untested.append(
            f"{len(by_text):,} outputs against the model: they hold reasoning and no token ids, "
            "so they were only compared as text."
        )
    results.extend(replace(screened, comparable={**screened.comparable, **with_ids}).account())
    return results


@dataclass(frozen=True)
class _Explainer:
    model: ModelCopies
    precision: Precision
    endings: PairedEndings
    names: Sequence[str]

    def divergence(self, couple: Sequence[Assessed]) -> Divergence | None:
        first, second = (assessed.output for assessed in couple)
        index = first_difference(first.tokens, second.tokens)
        if index is None:
            return None
        pair = first.generation, second.generation
        chose = choosers(pair, index) if any(each.masked for each in pair) else None
        if chose == 0:  # they were given other contexts, and each is judged on its own
            return None
        tokens = [o.tokens[index] if index < len(o.tokens) else None for o in (first, second)]
        explained: Explanation | None
        if chose == 1:
            explained = self.endings.explain_prefix(pair, index)
        else:
            explained = (self._prefix if None in tokens else self._fork)(couple, index)
        if explained is None:
            return None
        tokenizer = self.model.tokenizer
        explained = explained._replace(
            explanation=explained.explanation + _elsewhere(couple, index),
            next_step=self._next_step(couple, index, explained),
        )
        return divergence_of(
            first.index,
            index,
            tokens,
            [self._side(name, one, index) for name, one in zip(self.names, couple, strict=True)],
            explained,
            prompt_tokens=len(first.prompt),
            prompt_text=first.generation.prompt or spell(tokenizer, first.prompt),
            shared_text=spell(tokenizer, first.tokens[:index], first.prompt),
            tables=[] if None in tokens or chose == 1 else [self._table(couple, index)],
            charts=[gap_chart("Each token's gap", dict(zip(ROLES, couple, strict=True)))],
        )

    def _fork(self, couple: Sequence[Assessed], index: int) -> Explanation:
        """Both sides chose a token, and not the same one."""
        first, second = (float(assessed.gaps[index]) for assessed in couple)
        margin = abs(first - second) if math.isfinite(first - second) else None
        causes = [assessed.cause_at(index) for assessed in couple]
        facts = self._facts(couple, index, margin)
        if "fault" in causes:
            faulty = at_fault([cause == "fault" for cause in causes])
            return Explanation("fault", f"{facts} That is well beyond it.", margin, faulty)
        if "unknown" in causes:
            return Explanation(
                "unknown", f"{facts} That is beyond it, but proves no fault.", margin
            )
        if tie := self._tie(couple, index):
            return Explanation("tie", f"{tie}, so either token is right. {facts}", margin)
        return Explanation("rounding", f"{facts} Either token is within that.", margin)

    def _facts(self, couple: Sequence[Assessed], index: int, margin: float | None) -> str:
        worse = max(couple, key=lambda assessed: assessed.gaps[index])
        output, best = worse.output, int(worse.ranking.ids[index, 0])
        facts = f"In float32 the best token is {quote(self.model, best, output.prompt)}"
        if margin is None:
            return f"{facts}, and the settings forbid a token that was chosen."
        facts += f" and the two are {margin:.3g} nats apart"
        if self.precision.needs_low_precision and (step := worse.steps[index, 1]):
            facts += f" ({margin / step:,.1f} steps of {dtype_name(self.precision.assumed)})"
        return (
            f"{facts}. The worse one lies {worse.gaps[index]:.3g} below the best, and "
            f"{self.precision} explains {worse.allowances[index]:.2g} here."
        )

    def _tie(self, couple: Sequence[Assessed], index: int) -> str | None:
        """Who shows that the two logits are equal, if anyone does."""
        first, second = couple
        tokens = [assessed.output.tokens[index] for assessed in couple]
        step = first.ranking.steps(torch.float32)[index, 1]
        if max(first.gaps[index], second.gaps[index]) <= _EQUAL_STEPS * step:
            return "The two logits are equal even in float32"
        views = [self._view(assessed, index) for assessed in couple]
        for role, view in zip(ROLES, views, strict=True):
            if view and view.get(tokens[0]) == view.get(tokens[1]) == max(view.values()):
                return f"The {role} itself gave the two tokens the same logit"
        for assessed in () if all(views) else couple:
            if assessed.low_precision is not None:
                low_precision = dict(
                    zip(assessed.ranking.ids[index], assessed.low_precision[index], strict=True)
                )
                if (
                    low_precision.get(tokens[0])
                    == low_precision.get(tokens[1])
                    == max(low_precision.values())
                ):
                    return f"The two logits are equal in {dtype_name(self.precision.assumed)}"
        return None

    def _prefix(self, couple: Sequence[Assessed], index: int) -> Explanation | None:
        """One side ended, and the other went on."""
        shorter, longer = sorted(couple, key=lambda assessed: len(assessed.output.tokens))
        ended = shorter.output.generation
        eos = shorter.output.settings.eos_token_ids or self.model.eos_token_ids
        if eos and says_stopped(ended) and hides_its_stop(ended, Limits.of(self.model)):
            if longer.output.tokens[index:] in [[token] for token in eos]:
                return None  # the same output, with and without its EOS
            leaders, logits = longer.ranking.ids[index, :-1], longer.ranking.logits[index, :-1]
            listed = logits[np.isin(leaders, eos)]
            gap = float(logits[0] - (listed[0] if len(listed) else logits[-1]))
            cause = cause_of(gap, longer.allowances[index])
            facts = (
                f"One side says that it met an EOS, which lies {'' if len(listed) else 'over '}"
                f"{gap:.2g} nats below the best token; {self.precision} explains "
                f"{longer.allowances[index]:.2g} here."
            )
            if len(listed) and cause == longer.cause_at(index) == "rounding":
                return Explanation("rounding", facts, abs(gap - float(longer.gaps[index])))
            if (
                cause == "fault"
                and stops_only_at_eos(ended)
                and index < longer.trusted
                and gap >= longer.proof
            ):
                return Explanation(
                    "fault", facts, None, at_fault([one is shorter for one in couple])
                )
        first, second = (assessed.output.generation for assessed in couple)
        return self.endings.explain_prefix((first, second), index)

    def _next_step(self, couple: Sequence[Assessed], index: int, explained: Explanation) -> str:
        if explained.next_step:
            return explained.next_step
        if explained.cause == "unknown":
            return what_would_settle(max(couple, key=lambda one: one.gaps[index]), index)
        if explained.cause != "fault" and any(len(assessed.faults) for assessed in couple):
            return "This difference is harmless, but other tokens are not: see the findings."
        return NEXT_STEPS[explained.cause]

    def _side(self, name: str, assessed: Assessed, index: int) -> Side:
        output, tokenizer = assessed.output, self.model.tokenizer
        if index >= len(output.tokens) or tokenizer is None:
            return Side(name=name)
        before, token = output.prompt + output.tokens[:index], output.tokens[index]
        rest = output.tokens[index + 1 :][:_REST_TOKENS]
        return Side(
            name=name,
            token_text=spell(tokenizer, [token], before),
            rest_text=spell(tokenizer, rest, [*before, token]),
        )

    def _table(self, couple: Sequence[Assessed], index: int) -> Table:
        tokens = [assessed.output.tokens[index] for assessed in couple]
        precise = [
            f"{a.ranking.logits[index, -1]:.4f} (rank {a.ranking.ranks[index]})" for a in couple
        ]
        rows = [["float32 logit", *precise]]
        for role, assessed in zip(ROLES, couple, strict=True):
            if view := self._view(assessed, index):
                rows.append([f"the {role}'s logprob", *(own_view(view, t) for t in tokens)])
        columns = ["", *(quote(self.model, token, couple[0].output.prompt) for token in tokens)]
        return Table(title="The two tokens", columns=columns, rows=rows)

    def _view(self, assessed: Assessed, index: int) -> dict[int, float] | None:
        """The side's own top logprobs, where they are what it chose by."""
        output = assessed.output
        listed = output.generation.top_logprobs or []
        usable = output.own_tokens and not output.settings.reshapes_logits
        return listed[index] if usable and index < len(listed) else None


def _elsewhere(couple: Sequence[Assessed], index: int) -> str:
    """The first fault of each side, if it is not at the divergence."""
    return "".join(
        " " + sentence(f"the {role} has a fault at token {assessed.faults[0]}")
        for role, assessed in zip(ROLES, couple, strict=True)
        if len(assessed.faults) and assessed.faults[0] != index
    )
