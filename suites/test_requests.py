"""Settings, budgets and seeds that differ between the rows of a batch, and returned logprobs."""

import pytest
import torch

import losscheck
from losscheck import reference
from losscheck.faults import CATALOGUE, batches

OWN = ["mixed settings", "greedy mixed settings", "seeds in a batch", "seeded and unseeded"]
ALSO = ["returned", "plain", "top_p", "same seed", "budgets", "greedy ragged batch"]


@losscheck.parametrize_with_checks([batches.correct], only=[f"all[{name}]" for name in OWN + ALSO])
def test_engine(subject, check):
    check(subject)


def sample_by_row(logits, temperatures, top_ks, top_ps, min_ps):
    kinds = torch.stack([temperatures, top_ks, top_ps, min_ps], -1)
    tokens = torch.empty(len(logits), dtype=torch.long)
    for kind in kinds.unique(dim=0):
        rows, (temperature, top_k, top_p, min_p) = (kinds == kind).all(-1), kind.tolist()
        tokens[rows] = reference.sample(logits[rows], temperature, int(top_k), top_p, min_p)
    return tokens


def test_sampler_by_row(losscheck_check):
    only = ["all[mixed settings]", "all[mixed settings, small batches]", "all[top_p]", "greedy"]
    losscheck_check(sample_by_row, only=only)


@pytest.mark.parametrize(
    "name",
    [
        "batches.slot_not_cleared",
        "batches.generators_not_moved",
        "batches.accepted_logprob_zero",
        "samplers.top_k_of_another_row",
    ],
)
def test_planted_fault(name):
    fault = CATALOGUE[name]
    check = losscheck.check_sampler if name.startswith("samplers") else losscheck.check_decoder
    (finding,) = check(fault.subject, only=fault.caught_by, **fault.options).findings
    assert finding.verdict == "fail"
    assert fault.cause in finding.cause if fault.cause else finding.cause is None
