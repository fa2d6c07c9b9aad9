"""Correct decoders pass on each family of target, with a draft head, and on a smaller draft.

The default check of the reference has the long texts. `losscheck.faults.targets` has a fault for
each of these.
"""

from functools import partial

import pytest

import losscheck
from losscheck import reference
from losscheck.faults import CATALOGUE, targets
from losscheck.subjects.transformers_generate import assisted

FAMILIES = pytest.mark.parametrize("family", ["window", "hybrid", "moe"])


@FAMILIES
@pytest.mark.parametrize("subject", [reference.decode, assisted])
def test_family(subject, family, losscheck_check):
    losscheck_check(subject, families=[family], only=f"all[{family}: long prompts]")


def test_a_recurrent_state_is_rolled_back_exactly(losscheck_check):
    losscheck_check(reference.decode, families="hybrid", only="all[hybrid: plain]", method="exact")


def test_head_of_depth_8(losscheck_check):
    subject = partial(reference.decode_head, num_draft_tokens=8)
    losscheck_check(subject, only=["all[greedy]", "all[deep drafts]"])


def test_own_drafts(losscheck_check):
    losscheck_check(targets.own_drafts, only=["all[own drafts]", "all[own drafts, peaked]"])


def test_smaller_draft(losscheck_check):
    losscheck_check(reference.decode, smaller_draft=True, only="all[smaller draft, greedy]")


@pytest.mark.parametrize("name", [name for name in CATALOGUE if name.startswith("targets.")])
def test_the_fault_needs_its_scenario(name):
    """tests/checks/test_faults.py sees each of them caught."""
    assert losscheck.check_decoder(CATALOGUE[name].subject, only="all[budgets]").verdict == "pass"
