"""Scenarios of a few tokens, whose whole distribution can be written down."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from losscheck.checks.decoder.calling import Decoder, DecoderCase
from losscheck.checks.decoder.target import (
    in_order,
    logit_error,
    prefix_logits,
    sequence_distributions,
    token_rounding,
    without,
)
from losscheck.checks.harness.distribution import SequenceDistribution
from losscheck.checks.harness.enumeration import Experiment
from losscheck.checks.harness.explain import Mistakes, speculation_mistakes
from losscheck.checks.harness.joint import Trial, judge_joint
from losscheck.checks.harness.outputs import CheckedOutput
from losscheck.judges import mechanisms
from losscheck.models.toy import Toy
from losscheck.report import Finding
from losscheck.settings import USUAL_ORDERS, Settings, distinct_orders
from losscheck.stats.distance import total_variation

# Enumeration refuses randomness that it cannot see, and the replays of every path must agree.
# The real sample is the net under both, and a report draws this many in each of its scenarios.
_CONFIRMATION = 48
_BATCH = 16  # copies of the prompt in one call, for a subject that takes a batch


def judge_short(
    decoder: Decoder, case: DecoderCase, instead: Callable[[], Iterator[Finding]] | None = None
) -> Iterator[Finding]:
    run, dtype = decoder.run, decoder.run.options.precision
    orders = distinct_orders(case.settings, run.options.orders)
    error = logit_error(case.target, dtype)
    distributions = {
        name: _distribution(case, case.target, in_order(case.settings, name), error)
        for name in orders
    }
    trial = Trial(
        experiment(decoder, case),
        distributions,
        orders,
        rounding=token_rounding(case, dtype) * case.max_new_tokens,
        inputs=case.describe(),
        mistakes=lambda order: _mistakes(case, in_order(case.settings, order)),
        prompt=case.prompt,
        instead=instead,
    )
    return judge_joint(run, trial)


def judge_example(decoder: Decoder, case: DecoderCase) -> Iterable[Finding]:
    """As `judge_short`, for settings that a search chose. It skips those on a filter's edge."""
    error = logit_error(case.target, decoder.run.options.precision)
    distributions = (
        _distribution(case, case.target, in_order(case.settings, name), error)
        for name in USUAL_ORDERS
    )
    return (
        ()
        if any(distribution.slack for distribution in distributions)
        else judge_short(decoder, case)
    )


def experiment(decoder: Decoder, case: DecoderCase) -> Experiment:
    def sample(count: int) -> Counter[CheckedOutput]:
        width = _BATCH if decoder.capabilities.batches else 1
        batch = dataclasses.replace(case, prompts=case.prompts * width)
        rest = dataclasses.replace(case, prompts=case.prompts * (count % width))
        return Counter(decoder.outputs(*[batch] * (count // width), rest))

    return Experiment(sample, lambda: decoder.outputs(case)[0], _CONFIRMATION)


def most_telling(
    case: DecoderCase, prompts: Sequence[tuple[int, ...]], dtype: torch.dtype
) -> DecoderCase:
    """The case with the prompt at which the faintest of several mistakes shows most.

    The mistakes are to ignore one setting, to apply them in another order, to keep every draft
    and to resample from p. Mass on the edge of a filter, where rounding decides, counts against.
    """
    settings = case.settings
    logits = prefix_logits(case.target, prompts, case.max_new_tokens)
    distributions = sequence_distributions(
        logits, prompts, settings, logit_error(case.target, dtype)
    )
    changed = [without(settings, name) for name in settings.active()]
    changed += [
        in_order(settings, order) for order in list(distinct_orders(settings, USUAL_ORDERS))[1:]
    ]
    rivals = [sequence_distributions(logits, prompts, rival, 0.0) for rival in changed]
    drafts = sequence_distributions(prefix_logits(case.draft, prompts, 1), prompts, settings, 0.0)

    def telling(index: int) -> float:
        distribution = distributions[index]
        effects = [total_variation(distribution.joint, rival[index].joint) for rival in rivals]
        p, q = (torch.from_numpy(each.steps[0].p) for each in (distribution, drafts[index]))
        if case.draft != case.target:
            effects.append(total_variation(p.numpy(), q.numpy()))
            effects.append(2 * total_variation(p.numpy(), mechanisms.resample_from_p(p, q).numpy()))
        if case.target.tied:  # the tie should straddle the cut of top_k
            effects.append(float(np.count_nonzero(p) > settings.top_k))
        effects.append(1 - distribution.joint.max())
        # The logarithm favours the faintest, without giving up when one mistake cannot show.
        return float(np.log(np.array(effects) + 0.02).sum()) - 50 * np.sqrt(distribution.slack)

    return dataclasses.replace(case, prompts=(prompts[max(range(len(prompts)), key=telling)],))


def with_uneven_residual(
    case: DecoderCase, prompts: Sequence[tuple[int, ...]], _: torch.dtype
) -> DecoderCase:
    """The case with the prompt at which the shape of the residual matters most.

    A residual on one token hides every fault in drawing from it. The hardest of those to see is
    noise shared with the draft, so that is the measure.
    """
    p, q = (
        np.stack(
            [
                distribution.joint
                for distribution in sequence_distributions(logits, prompts, case.settings, 0.0)
            ]
        )
        for logits in (prefix_logits(toy, prompts, 1) for toy in (case.target, case.draft))
    )
    bias = np.abs(
        mechanisms.shared_noise(torch.from_numpy(p), torch.from_numpy(q)).numpy() - p
    ).sum(-1)
    return dataclasses.replace(case, prompts=(prompts[int(bias.argmax())],))


def with_rejection_after_eos(
    case: DecoderCase, prompts: Sequence[tuple[int, ...]], _: torch.dtype
) -> DecoderCase:
    """The case with the prompt at which it matters most that an accepted EOS stays.

    It is at risk when the draft after it is rejected. To draw it again is the faintest mistake.
    """
    eos, unending = case.settings.eos_token_ids[0], without(case.settings, "eos_token_ids")
    targets, drafts = (
        sequence_distributions(prefix_logits(toy, prompts, 2), prompts, unending, 0.0)
        for toy in (case.target, case.draft)
    )

    def bias(target: SequenceDistribution, draft: SequenceDistribution) -> float:
        p, q = (each.steps[0].p[0, eos] for each in (target, draft))
        rejected = total_variation(target.steps[1].p[eos], draft.steps[1].p[eos])
        return min(p, q) * rejected * (1 - p)

    biases = list(map(bias, targets, drafts))
    return dataclasses.replace(case, prompts=(prompts[int(np.argmax(biases))],))


def _distribution(
    case: DecoderCase, toy: Toy, settings: Settings, error: float = 0.0
) -> SequenceDistribution:
    logits = prefix_logits(toy, case.prompts, case.max_new_tokens)
    return sequence_distributions(logits, case.prompts, settings, error)[0]


def _mistakes(case: DecoderCase, settings: Settings) -> Mistakes:
    def steps(toy: Toy, applied: Settings) -> list[np.ndarray]:
        return [step.p for step in _distribution(case, toy, applied).steps]

    p, q = steps(case.target, settings), steps(case.draft, settings)
    mistakes = {
        f"{name} is ignored, at least when drafts are verified.": steps(
            case.target, without(settings, name)
        )
        for name in settings.active()
    } | speculation_mistakes(p, q)
    raw = steps(case.draft, Settings())
    rows = zip(*(map(torch.from_numpy, each) for each in (p, q, raw)), strict=True)
    mistakes["drafts are drawn after the settings, but verified against the unprocessed q."] = [
        mechanisms.after_verifying(a, unprocessed, b, mechanisms.residual(a, unprocessed)).numpy()
        for a, b, unprocessed in rows
    ]
    return mistakes
