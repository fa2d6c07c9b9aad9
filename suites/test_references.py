"""The references must pass: every correct way to speculate, however unlike the textbook's."""

from functools import partial

import pytest

import losscheck
from losscheck import reference
from losscheck.reference import ModelDrafter, Steps, schedules

LOOP = ["all[plain]", "all[residual]", "all[top_p]", "all[greedy]", "all[budgets]", "all[stops]"]
REAL_ROWS = ["all[GPT-2]", "all[SmolLM2]"]

VARIANTS = {
    "lookup": reference.decode_lookup,
    **{
        name: partial(reference.decode, steps=steps)
        for name, steps in {
            "block": Steps(verify=reference.verify_block),
            "sample_and_match": Steps(verify=reference.verify_sample_and_match),
            "argmax_drafts": Steps(drafter=partial(ModelDrafter, deterministic=True)),
            "confident_drafts": Steps(drafter=partial(ModelDrafter, min_confidence=0.4)),
            "adaptive": Steps(schedule=schedules.adaptive),
            "skip_when_unsure": Steps(schedule=schedules.skip_when_unsure(0.4)),
        }.items()
    },
}


@pytest.mark.subjects([reference.decode])
def test_decoder(subject, check):
    check(subject)


@losscheck.parametrize_with_checks([reference.decode_batch], only=["batching", "all[plain]"])
def test_batched_decoder(subject, check):
    check(subject)


@pytest.mark.parametrize("name", VARIANTS)
def test_decoder_variant(name, losscheck_check):
    losscheck_check(VARIANTS[name], only=LOOP)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_decoder_in_half_precision(dtype, losscheck_check):
    losscheck_check(
        reference.decode, dtype=dtype, only=["all[residual]", "all[top_k]", "all[greedy]"]
    )


def test_a_batch_in_half_precision(losscheck_check):
    losscheck_check(reference.decode_batch, dtype="bfloat16", only="all[ragged batch]")


@pytest.mark.subjects([reference.verify])
def test_verifier(subject, check):
    check(subject)


@pytest.mark.parametrize("subject", [reference.verify_block, reference.verify_sample_and_match])
def test_other_verifier(subject, losscheck_check):
    losscheck_check(subject, skip=["all[131,073 tokens]", "all[SmolLM2]"])


def test_greedy_verifier(losscheck_check):
    losscheck_check(reference.verify, greedy=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("subject", [reference.verify, reference.sample])
def test_real_rows_in_half_precision(subject, dtype, losscheck_check):
    losscheck_check(subject, dtype=dtype, only=["all[plain]", *REAL_ROWS])


@pytest.mark.subjects([reference.sample])
def test_sampler(subject, check):
    check(subject)


@pytest.mark.subjects([reference.verify_tree_with_replacement])
def test_tree_verifier(subject, check):
    check(subject)


@pytest.mark.parametrize(
    ("subject", "options"),
    [
        (reference.verify_tree_without_replacement, {"children": "without_replacement"}),
        (reference.verify_tree_deterministic, {}),
        (reference.verify_tree_greedy, {"greedy": True}),
    ],
)
def test_other_tree_verifier(subject, options, losscheck_check):
    losscheck_check(subject, **options)
