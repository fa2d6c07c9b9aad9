"""Faults on the paths of a verifier or a sampler that ordinary inputs never take."""

import os
from functools import partial

import numpy as np
import pytest
import torch

from losscheck import check_decoder, check_sampler, check_tree_verifier, check_verifier, reference
from losscheck.checks import verifier
from losscheck.checks.harness.distribution import next_token_distribution
from losscheck.reference import trees
from losscheck.settings import Settings


def samples_when_greedy(draft_tokens, target_probs, draft_probs, greedy=False):
    return reference.verify(draft_tokens, target_probs, draft_probs)


def tree_samples_when_greedy(draft_tokens, parents, draft_probs, target_probs, greedy=False):
    return reference.verify_tree_with_replacement(draft_tokens, parents, draft_probs, target_probs)


def accepts_all_without_lengths(draft_tokens, target_probs, draft_probs, draft_lengths=None):
    q = draft_probs * (draft_lengths is not None)
    return reference.verify(draft_tokens, target_probs, q, draft_lengths)


def uniform_without_q(draft_tokens, target_probs, draft_probs=None, greedy=False):
    if draft_probs is None:
        draft_probs = torch.ones_like(target_probs[:, 1:]).softmax(-1)
    return reference.verify(draft_tokens, target_probs, draft_probs, greedy=greedy)


def top_k_capped(logits, top_k):
    return reference.sample(logits, top_k=min(top_k, 1024))


def large_top_k_one_over(logits, top_k):
    return reference.sample(logits, top_k=top_k + (top_k > 32))


def skips_one_id(logits, skipped):
    if logits.shape[-1] > 4096:
        logits[:, skipped] = -torch.inf
    return reference.sample(logits)


def tiny_temperature_taken_for_unset(logits, temperature):
    return reference.sample(logits, 1.0 if 0 < temperature < 1e-5 else temperature)


def reads_the_storage(logits):
    return reference.sample(logits.as_strided(logits.shape, (logits.shape[1], 1)))


def untempered_in_bfloat16(logits, temperature):
    return reference.sample(logits, temperature if logits.dtype == torch.float32 else 1.0)


def wrong_in_bfloat16(logits, temperature, top_p, wrong):
    if logits.dtype == torch.bfloat16:
        return reference.sample(*wrong(logits, temperature, 0, top_p))
    return reference.sample(logits, temperature, top_p=top_p)


def silent_in_bfloat16(draft_tokens, target_probs, draft_probs):
    tokens = reference.verify(draft_tokens, target_probs, draft_probs)
    return tokens if target_probs.dtype == torch.float32 else torch.full_like(tokens, -1)


NO_TOP_P = partial(wrong_in_bfloat16, wrong=lambda *given: given[:3])
WORST_IF_GREEDY = partial(wrong_in_bfloat16, wrong=lambda x, t, *rest: (x if t else -x, t, *rest))

CASES = [
    (check_sampler, NO_TOP_P, "support[bfloat16]"),
    (check_sampler, WORST_IF_GREEDY, "greedy[bfloat16]"),
    (check_verifier, silent_in_bfloat16, "length[bfloat16]"),
    (check_sampler, reads_the_storage, "distribution[not contiguous]"),
    (check_sampler, untempered_in_bfloat16, "distribution[bfloat16]"),
    (check_verifier, samples_when_greedy, "greedy[greedy, eight drafts]"),
    (check_verifier, accepts_all_without_lengths, "distribution[no draft_lengths]"),
    (check_verifier, uniform_without_q, "distribution[no draft_probs]"),
    (check_sampler, top_k_capped, "distribution[top_k of 1,500]"),
    (check_sampler, large_top_k_one_over, "support[top_k of 40]"),
    (check_sampler, partial(skips_one_id, skipped=0), "distribution[edges of blocks]"),
    (check_sampler, partial(skips_one_id, skipped=4096), "distribution[edges of blocks]"),
    (check_sampler, tiny_temperature_taken_for_unset, "support[tiny temperature]"),
]


@pytest.mark.parametrize(("check", "faulty", "only"), CASES, ids=[case[2] for case in CASES])
def test_the_fault_fails_where_the_reference_passes(check, faulty, only):
    assert check(faulty, only=only).verdict == "fail"
    correct = reference.verify if check is check_verifier else reference.sample
    assert check(correct, only=only).verdict == "pass"


def test_a_tree_verifier_is_checked_in_its_greedy_mode_too():
    assert check_tree_verifier(tree_samples_when_greedy, only="greedy").verdict == "fail"


def test_a_tree_is_also_listed_depth_first():
    def takes_later_parents_for_siblings(draft_tokens, parents, draft_probs, target_probs):
        def proposal(node):
            elders = [each for each in range(node) if parents[each] >= parents[node]]
            left = draft_probs[:, node].scatter(1, draft_tokens[:, elders], 0) + 1e-9
            return left / left.sum(-1, keepdim=True)

        return trees.walk(draft_tokens, parents, target_probs, proposal)

    check = partial(check_tree_verifier, children="without_replacement")
    assert check(takes_later_parents_for_siblings, only="all[deep]").verdict == "pass"
    assert check(takes_later_parents_for_siblings, only="all[depth first]").verdict == "fail"
    correct = reference.verify_tree_without_replacement
    assert check(correct, only="all[depth first]").verdict == "pass"


def test_a_mode_that_is_bound_is_the_only_one_checked():
    scenarios = verifier.plan(partial(samples_when_greedy, greedy=False)).scenarios
    assert scenarios and not [each for each in scenarios if "greedy" in each.checks]


def test_a_subject_may_raise_on_an_input_that_it_need_not_take():
    def needs_lengths(draft_tokens, target_probs, draft_probs, draft_lengths=None):
        return reference.verify(draft_tokens, target_probs, draft_probs, draft_lengths.long())

    report = check_verifier(needs_lengths, only=["all[plain]", "all[no draft_lengths]"])
    assert report.verdict == "pass"
    assert any("no draft_lengths: the subject raised Attr" in line for line in report.untested)


def test_but_it_may_not_return_nonsense():
    def overflows(logits, temperature):
        return reference.draw((logits / temperature).exp())

    report = check_sampler(overflows, only="all[tiny temperature]")
    assert report.verdict == "error"


def test_a_kernel_is_handed_only_contiguous_float32():
    seen = set()

    def kernel(logits):
        seen.add((logits.dtype, logits.is_contiguous()))
        coins = torch.frombuffer(bytearray(os.urandom(len(logits))), dtype=torch.uint8)
        return logits.argmax(-1) * (coins > 127)

    report = check_sampler(kernel, only=["all[not contiguous]", "all[bfloat16]"], workers=0)
    assert seen == {(torch.float32, True)}
    assert sum("is enumerated" in line for line in report.untested) == 2


def test_code_that_is_only_right_in_float32_still_passes():
    def inverse_cdf(logits):  # in bfloat16 the sum may end below the coin
        mass = logits.softmax(-1).cumsum(-1) * (1 - torch.finfo(logits.dtype).eps)
        return (mass < torch.rand(len(logits), 1)).sum(-1).clamp(max=7 + (logits.itemsize < 4))

    report = check_sampler(inverse_cdf, only=["all[plain]", "all[bfloat16]"])
    assert report.verdict == "pass"
    assert [f.label for f in report.findings if f.verdict != "pass"] == ["distribution[bfloat16]"]


def test_code_that_refuses_bfloat16_leaves_it_untested():
    def in_numpy(logits):
        return reference.sample(torch.from_numpy(logits.numpy()))

    report = check_sampler(in_numpy, only=["all[plain]", "all[bfloat16]"])
    assert {each.verdict for each in report.findings} == {"pass"}
    assert any("bfloat16: the subject raised TypeError" in line for line in report.untested)


def test_a_tie_on_the_edge_of_top_k_may_overtake_a_token_by_rounding():
    def slack(lead):
        logits = np.array([[-3.0, 1.0, 1.0, 1.0 + lead]])
        return next_token_distribution(logits, Settings(top_k=2), (), 0.01).slack[0]

    assert slack(0.01) > 0.33 and slack(0.1) == 0
    options = {"only": "all[top_k with ties]", "dtype": "bfloat16"}
    assert check_decoder(reference.decode, **options).verdict == "pass"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rows_that_rounding_leaves_open_are_judged_by_their_support_alone(dtype):
    def unfiltered(logits, top_p):
        return reference.sample(logits)

    options = {"only": "all[GPT-2, top_p]", "dtype": dtype}
    report = check_sampler(reference.sample, **options)
    assert report.verdict == "pass" and "a filter's edge" in str(report.untested)
    assert check_sampler(unfiltered, **options).verdict == "fail"


def test_half_precision_is_listed_as_untested_unless_a_dtype_is_given():
    def listed(**options):
        return "bfloat16" in str(verifier.plan(reference.verify, **options).untested)

    assert listed() and not listed(dtype="bfloat16")
