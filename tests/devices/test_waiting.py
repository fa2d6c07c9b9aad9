"""How often the references, the toys and the harness would wait for a GPU. None is needed."""

import copy

import pytest
import torch

from losscheck import check_sampler, check_verifier, reference
from losscheck.models.toy import toy_model
from losscheck.reference import ModelDrafter
from losscheck.settings import Settings
from tests.devices.waits import Operations, Reads, Waits

SETTINGS = Settings(
    logit_bias={1: 0.5},
    repetition_penalty=1.2,
    frequency_penalty=0.3,
    min_new_tokens=2,
    eos_token_ids=[7],
    top_k=6,
    top_p=0.95,
)


def test_the_counter_sees_each_kind_of_wait():
    with Waits() as waits:
        torch.tensor([1], device="meta").tolist()
        torch.ones(1).to("meta")
    assert (waits.reads, waits.copies) == (1, 2)


def test_verify_never_waits_and_needs_few_kernels():
    p, q = (torch.empty(64, rows, 50_257, device="meta") for rows in (5, 4))
    x = torch.empty(64, 4, dtype=torch.long, device="meta")
    with Waits() as waits, Operations() as operations:
        reference.verify(x, p, q)
    assert (waits.reads, waits.copies) == (0, 0)
    assert operations.count <= 30  # plain torch takes 21, and 12 more inside `multinomial`


def test_a_toy_never_waits_and_needs_no_more_kernels_than_transformers():
    model, counts = toy_model(8, device="meta"), []
    ids = torch.empty(3, 5, dtype=torch.long, device="meta")
    with Waits() as waits:
        model(ids, attention_mask=ids, position_ids=ids)
    assert (waits.reads, waits.copies) == (0, 0)
    model = toy_model(8, dtype=torch.float64)
    for each in (model, copy.deepcopy(model)):
        with Operations() as operations:
            each(torch.ones(3, 5, dtype=torch.long))
        counts.append(operations.count)
    assert counts[0] < counts[1]


@pytest.mark.parametrize("prompts", [[[1]], [[1], [2, 3, 4], [5, 6]] * 8])
def test_the_loop_reads_each_draft_and_each_round_and_waits_for_nothing_else(prompts):
    model = toy_model(8, device="meta")
    with Waits() as waits:
        result = reference.generate(model, prompts, SETTINGS, 10, drafter=ModelDrafter(model))
    rounds = result.outputs[0].rounds
    assert waits.copies == 0
    # A round's three results are read one after the other, so only the first of them waits.
    assert waits.reads == sum(each.drafted for each in rounds) + 3 * len(rounds)


@pytest.mark.parametrize(
    ("check", "subject"), [(check_verifier, reference.verify), (check_sampler, reference.sample)]
)
def test_a_main_scenario_reads_back_counts_and_not_rows(check, subject):
    with Reads() as reads:
        report = check(subject, only="all[plain]", method="sample", max_samples=200_000)
    assert report.findings[0].details["samples"] == 200_000
    assert max(reads.sizes) < 1000
    assert sum(reads.sizes) < 200_000 / 10
