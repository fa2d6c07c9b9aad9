"""A comparison with a baseline means something only if the baseline works."""

from functools import partial

import pytest
import torch

from benchmarks import baselines
from benchmarks.adapters import as_decoder, as_verifier
from losscheck import reference
from losscheck.faults import loops, samplers, verifiers

POSITIONS = partial(baselines.vllm_positions, scale=0.1, wide=False)


@pytest.mark.parametrize(
    ("test", "adapt", "correct", "faulty"),
    [
        (POSITIONS, as_verifier, reference.verify, verifiers.resample_from_p),
        (POSITIONS, as_verifier, reference.sample, samplers.noise_shared_by_rows),
        (baselines.vllm_convergence, as_verifier, reference.verify, verifiers.coin_fixed_at_zero),
        (
            baselines.tensorrt_joint,
            as_verifier,
            reference.verify,
            verifiers.bonus_from_previous_row,
        ),
        (baselines.transformers_order, as_verifier, reference.verify, verifiers.leaking(0.01)),
        (baselines.vllm_end_to_end, as_decoder, reference.verify, verifiers.resample_from_next_row),
        (baselines.sglang_logprob_gap, as_decoder, reference.decode, loops.no_rollback),
    ],
)
def test_a_baseline_passes_a_correct_subject_and_fails_a_gross_fault(test, adapt, correct, faulty):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert not test(adapt(correct))
        assert test(adapt(faulty))
