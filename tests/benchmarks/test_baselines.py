"""A comparison with a baseline means something only if the baseline works."""

from functools import partial

import pytest
import torch

from benchmarks import baselines
from benchmarks.smallest_bias import as_verifier
from losscheck import reference
from losscheck.faults import loops, verifiers

POSITIONS = partial(baselines.vllm_positions, scale=0.1, wide=False)


def in_a_batch(steps):
    def decode(target, draft, prompts, budget, temperature):
        settings = {"temperature": temperature, "steps": steps}
        return reference.decode_batch(target, draft, prompts, budget, **settings)

    return decode


def one_by_one(subject):
    def decode(target, draft, prompts, budget, temperature):
        given = {"target": target, "draft": draft, "max_new_tokens": budget}
        return [subject(prompt=prompt, temperature=temperature, **given) for prompt in prompts]

    return decode


def accepts_everything(x, p, q, lengths, generator, greedy):
    drafted = torch.nn.functional.one_hot(x.clamp(min=0), p.shape[-1]).to(p.dtype)
    p = torch.cat([drafted, p[:, -1:]], 1)
    return reference.verify(x, p, q, lengths, generator, greedy)


STEPS = reference.Steps(), reference.Steps(verify=accepts_everything)


@pytest.mark.parametrize(
    ("test", "adapt", "correct", "faulty"),
    [
        (POSITIONS, as_verifier, reference.verify, verifiers.resample_from_p),
        (baselines.vllm_convergence, as_verifier, reference.verify, verifiers.coin_fixed_at_zero),
        (
            baselines.tensorrt_joint,
            as_verifier,
            reference.verify,
            verifiers.bonus_from_previous_row,
        ),
        (baselines.transformers_order, as_verifier, reference.verify, verifiers.leaking(0.01)),
        (baselines.vllm_end_to_end, in_a_batch, *STEPS),
        (baselines.sglang_logprob_gap, one_by_one, reference.decode, loops.no_rollback),
    ],
)
def test_a_baseline_passes_a_correct_subject_and_fails_a_gross_fault(test, adapt, correct, faulty):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert not test(adapt(correct))
        assert test(adapt(faulty))
