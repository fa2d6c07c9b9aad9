"""Judging one scenario's replies, by themselves, against the model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from losscheck.judges.counting import counted
from losscheck.judges.endings import Limits, judge_endings
from losscheck.judges.greedy.alone import judge_greedy
from losscheck.judges.hidden_stops import ends_on_an_unseen_token, judge_hidden_stops
from losscheck.judges.judge import SampledJudge
from losscheck.judges.losses import LossAwareJudge, is_greedy, judgeable
from losscheck.judges.options import Options
from losscheck.judges.probe_text import judge_text
from losscheck.judges.results import Results
from losscheck.report import Finding, worst
from losscheck.serving.subject import ServerUnderTest
from losscheck.serving.workload import Exchange
from losscheck.subjects.refusals import CONTEXT_LENGTH
from losscheck.transcript import Generation

# The parts of a scenario's alpha. The last is for the findings that it makes itself.
_SAMPLED_SHARE, _GREEDY_SHARE, OWN_SHARE = 0.6, 0.3, 0.1

# One scenario has few tokens, and its pass states what they rule out. `resolution` is for all.
ANY_RESOLUTION = 0.999
_MOST_ADDED = 2  # tokens by which a server's count of a prompt may differ, as by a BOS
_BEST_FIRST = ("pass", "inconclusive", "error", "fail")


def sampled_judge(
    subject: ServerUnderTest, alpha: float, resolution: float | None = ANY_RESOLUTION
) -> LossAwareJudge:
    precision, model = subject.precision, subject.model
    judge = SampledJudge(
        target=model.precise,
        low_precision=model.at(precision.assumed) if precision.needs_low_precision else None,
        draft=subject.draft.precise if subject.draft else None,
        options=Options(alpha=alpha / 2, dtype=precision.dtype, resolution=resolution),
        logit_tolerance=precision.logit_tolerance,
        order=subject.order,
        convention=subject.convention,
    )
    return LossAwareJudge(judge, _limits(subject), alpha / 2)


def judge(
    subject: ServerUnderTest,
    scenario: str,
    exchanges: Sequence[Exchange],
    alpha: float,
    pool: LossAwareJudge | None = None,
) -> Results:
    """The findings and counts of these exchanges. Their sampled tokens count for `pool` too."""
    replies = [
        _with_eos(subject, _unless_cut(each)) for each in exchanges if not each.request.cancel
    ]
    taken = [each for each in replies if not each.generation.refused]
    readings = list(_readings(subject, taken))
    sampled = (
        pool.part(alpha * _SAMPLED_SHARE, ANY_RESOLUTION) if pool and not readings[1:] else None
    )
    results = min(
        (_judged(subject, lines, alpha, sampled) for lines in readings),
        key=lambda each: _BEST_FIRST.index(worst(f.verdict for f in each.findings)),
    )
    refusals = [each.generation for each in replies if each.generation.refused]
    why = refusals and f"the server refused {refusals[0].refused}: {refusals[0].failure}"
    coverage = counted(scenario, "distribution", readings[0])
    results.coverage = [coverage.model_copy(update={"declined": None if taken else why or None})]
    if why:
        share = f"for {len(refusals):,} of {len(replies):,} requests, " if taken else ""
        results.untested.append(f"{share}{why}")
    return results


def _judged(
    subject: ServerUnderTest,
    lines: Sequence[Generation],
    alpha: float,
    sampled: LossAwareJudge | None,
) -> Results:
    results, sampled = Results(), sampled or sampled_judge(subject, alpha * _SAMPLED_SHARE)
    sampled.add(lines)
    sampled.conclude(results)
    answered = [line for line in lines if not line.failure]
    greedy = [judgeable(line) for line in answered if is_greedy(line)]
    if greedy := [line for line in greedy if line.token_ids]:
        results.findings += judge_greedy(
            greedy,
            subject.model,
            dtype=subject.precision.dtype,
            logit_tolerance=subject.precision.logit_tolerance,
            alpha=alpha * _GREEDY_SHARE,
        ).findings
    results.findings += judge_endings(answered, _limits(subject))
    results.findings += judge_hidden_stops(answered, subject.model, subject.precision)
    # Only a probe has an EOS switch. A server of no known engine may answer with ids alone.
    if subject.eos_switch and (subject.server.engine or any(line.text for line in answered)):
        results.findings += judge_text(answered)
    return results


def _limits(subject: ServerUnderTest) -> Limits:
    limits = Limits.of(subject.model, subject.server.capabilities.context_length)
    return replace(limits, stops_at_eos=bool(subject.eos_switch))


def _with_eos(subject: ServerUnderTest, exchange: Exchange) -> Exchange:
    """A probe has one special token. So an output that stops on nothing else has drawn that."""
    line, ends = exchange.generation, subject.model.eos_token_ids
    only_end = subject.eos_switch and {*exchange.request.settings.eos_token_ids} <= {*ends}
    if only_end and ends_on_an_unseen_token(line, subject.model):
        return Exchange(exchange.request, line.plus(ends[0]))
    return exchange


def _unless_cut(exchange: Exchange) -> Exchange:
    """Some servers cut a prompt that is too long, and answer another question than was asked."""
    read, sent = exchange.generation.prompt_token_count, exchange.request.prompt_token_ids or ()
    if read is None or read + _MOST_ADDED >= len(sent):
        return exchange
    why = f"it read only {read:,} of a prompt's {len(sent):,} tokens"
    cut = exchange.generation.model_copy(update={"failure": why, "refused": CONTEXT_LENGTH})
    return Exchange(exchange.request, cut)


def _readings(
    subject: ServerUnderTest, exchanges: Sequence[Exchange]
) -> Iterator[list[Generation]]:
    """The replies as they were asked for, and with each other default of a setting left out.

    A fail needs every reading to fail, the true one included, so having several is free.
    """
    yield [each.generation for each in exchanges]
    for name in {name for each in exchanges for name in each.request.omit}:
        for value in subject.defaults_of(name)[1:]:
            yield [restated(each.generation, name, value) for each in exchanges]


def restated(line: Generation, name: str, value: object) -> Generation:
    return line.model_copy(update={"settings": line.settings | {name: value}})


def named(findings: Sequence[Finding], scenario: str) -> list[Finding]:
    """Under the scenario's name, with one pass for a check at most, and that without its charts."""
    kept = [each for each in findings if each.verdict != "pass"]
    for each in findings:
        if all(other.check != each.check for other in kept):
            kept.append(each.model_copy(update={"tables": [], "charts": []}))
    return [each.model_copy(update={"scenario": scenario}) for each in kept]
