"""Orders of settings, baselines, the views and their examples, and what the scenarios reach."""

from functools import partial
from pathlib import Path

import pytest
import torch

from losscheck import check_decoder, check_sampler, check_verifier, reference
from losscheck.reference import Steps
from losscheck.subjects.function import load_function
from tests.checks import subjects

EXAMPLES = Path(__file__).parents[2] / "examples" / "views"
PAIRS = ["distribution[temperature+top_p]", "distribution[top_k+top_p]"]


def example(address):
    return load_function(f"{EXAMPLES}/{address}")


@pytest.mark.parametrize(
    "view",
    [
        "ids_to_logits",
        "transformers_cache",
        "tuple_cache",
        "static_cache",
        "numpy_probabilities",
        "tree_mask",
    ],
)
def test_each_view_has_a_correct_example(view):
    only = ["all[plain]", "all[residual]", "all[peaked]", "all[extremes]", "all[budgets]"]
    check_decoder(example(f"{view}.py:decode"), only=only, strict=True).assert_passed()


def test_the_unbatched_example_passes():
    subject = example("unbatched_verifier.py:verify_row")
    check_verifier(subject, batched=False, only=["all[plain]", "all[five drafts]"]).assert_passed()


def test_a_wrong_tree_mask_is_caught():
    def decode(target_tree, draft_fn, prompt, max_new_tokens):
        def causal(ids, positions, mask):
            return target_tree(ids, positions, torch.ones_like(mask).tril())

        return example("tree_mask.py:decode")(causal, draft_fn, prompt, max_new_tokens)

    assert check_decoder(decode, only="distribution[plain]").verdict == "fail"


def test_a_cache_that_forgets_late_is_caught_without_a_greedy_mode():
    def decode(target_fn, draft_fn, prompt, max_new_tokens):
        def forgetful(ids):
            return target_fn([0, *ids[1:]] if len(ids) > 100 else ids)

        return subjects.decode(forgetful, draft_fn, prompt, max_new_tokens)

    assert check_decoder(decode, only="all[peaked]").verdict == "fail"


def test_a_coin_of_zero_is_forced_in_a_loop():
    def decode(target_fn, draft_fn, prompt, max_new_tokens):
        return subjects.loop(target_fn, draft_fn, prompt, max_new_tokens, at_equality=True)

    (finding,) = check_decoder(decode, only="all[extremes]").findings
    assert (finding.verdict, finding.details["rate"]) == ("warning", 2**-24)


def test_noise_kept_between_calls_is_caught():
    calls, noise = [0], [None]

    def sample(logits):
        if calls[0] % 2 == 0 or noise[0].shape != logits.shape:
            noise[0] = torch.empty_like(logits).exponential_()
        calls[0] += 1
        return (logits.softmax(-1) / noise[0]).argmax(-1)

    assert check_sampler(sample, only="seeding[independence]").verdict == "fail"


def test_rows_that_share_a_seed_are_caught():
    def decode(target_fn, draft_fn, prompts, max_new_tokens, seed):
        outputs = []
        for prompt in prompts:
            torch.manual_seed(seed)
            outputs.append(subjects.decode(target_fn, draft_fn, prompt, max_new_tokens))
        return outputs

    assert (
        check_decoder(decode, only="batching[rows of a batch]", max_samples=300).verdict == "fail"
    )


@pytest.mark.parametrize(("last", "engine"), [(False, "transformers"), (True, "llama.cpp")])
def test_the_order_of_settings_is_found_and_can_be_pinned(last, engine):
    subject = partial(subjects.with_settings, last=last)
    report = check_decoder(subject, only=PAIRS)
    assert report.verdict == "pass"
    assert engine in report.findings[-1].message
    pinned = check_decoder(subject, only=PAIRS, order="llamacpp")
    assert pinned.verdict == ("pass" if last else "fail")


def test_one_order_must_fit_every_scenario():
    def sample(logits, temperature, top_k, top_p):
        """Temperature last, as llama.cpp; top_p before top_k, as SGLang."""
        rows = (subjects.process(row, top_p=top_p).log() for row in logits)
        probs = [subjects.process(row, temperature, top_k) for row in rows]
        return torch.multinomial(torch.stack(probs), 1)[:, 0]

    report = check_sampler(sample, only=PAIRS)
    assert [finding.verdict for finding in report.findings] == ["pass", "pass", "fail"]


def test_the_search_finds_and_shrinks_a_fault_at_an_unusual_setting():
    def sample(logits, top_k):
        return reference.sample(logits, top_k=0 if top_k == 1 else top_k)

    assert check_sampler(sample, only="distribution[top_k]").verdict == "pass"
    report = check_sampler(sample, only="distribution[search]")
    assert report.verdict == "fail"
    assert "V=2, top_k=1" in report.findings[0].message


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_a_baseline_stands_in_for_the_target(method):
    decode, plain = example("own_model.py:decode"), example("own_model.py:plain")
    options = {"only": "all[residual]", "method": method, "resolution": 0.1}
    assert check_decoder(decode, baseline=plain, **options).verdict == "pass"
    report = check_decoder(subjects.leaky, baseline=subjects.decode, **options)
    assert report.verdict == "fail"
    assert report.findings[0].witness.token is not None


def test_greedy_is_compared_with_a_baseline():
    def warm(target_fn, draft_fn, prompt, max_new_tokens, temperature):
        return subjects.loop(
            target_fn, draft_fn, prompt, max_new_tokens, temperature=temperature or 0.3
        )

    options = {"baseline": subjects.with_settings, "only": "greedy[greedy]"}
    assert check_decoder(partial(subjects.with_settings, last=True), **options).verdict == "pass"
    assert check_decoder(warm, **options).verdict == "fail"


@pytest.mark.parametrize("scenario", ["plain", "one draft", "residual", "top_k", "greedy"])
def test_scenarios_reach_rejection_and_the_bonus_token(scenario):
    outcomes = set()

    def verify(x, *rest):
        block = reference.verify(x, *rest)
        if x.shape[1]:
            outcomes.add("bonus" if block[0, -1] >= 0 else "rejection")
        return block

    subject = partial(reference.decode, steps=Steps(verify=verify))
    check_decoder(subject, only=f"length[{scenario}]", method="sample").assert_passed()
    assert outcomes == {"bonus", "rejection"}


def test_toy_models_run_on_one_thread_and_the_callers_count_comes_back():
    seen, before = set(), torch.get_num_threads()

    def crashing(target_fn, prompt, max_new_tokens):
        seen.add(torch.get_num_threads())
        raise ValueError("no")

    torch.set_num_threads(2)
    try:
        assert check_decoder(crashing, only="distribution[plain]").verdict == "error"
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(before)
