"""The toys of each family, long texts, the draft head, and reserved ids."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from losscheck import check_decoder, reference
from losscheck.checks.decoder.target import logit_error
from losscheck.checks.kinds import scenario_labels
from losscheck.errors import UsageError
from losscheck.faults import targets
from losscheck.models.draft_head import DraftHead
from losscheck.models.toy import Toy, exact_logits
from losscheck.models.views import VIEWS, Model
from losscheck.probes.toys import TOYS
from losscheck.subjects.function import load_function

EXAMPLES = Path(__file__).parents[2] / "examples" / "views"
IDS = np.random.default_rng(0).integers(8, size=700).tolist()
CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", TOYS)
def test_transformers_gives_the_exact_logits_within_a_third_of_the_bound(family, dtype):
    toy = TOYS[family](8)
    logits = toy.build(dtype, CPU)(torch.tensor([IDS[:60]])).logits.float().numpy()
    assert np.abs(logits - exact_logits(toy, [IDS[:60]])).max() < logit_error(toy, dtype) / 2.9


@pytest.mark.parametrize("family", TOYS)
def test_a_kept_state_is_a_snapshot_and_a_perfect_head_is_the_target(family):
    model = Model(TOYS[family](8), torch.float32, CPU)
    exact, view = exact_logits(model.spec, [IDS[:30]])[0], model.view("_stateful")
    _, state = view(IDS[:25])
    view([1, 2, 3], state)
    assert view(IDS[25:30], state)[0] == pytest.approx(exact[25:], abs=1e-5)
    head = DraftHead(model, model.hidden_states)
    states = model.module(torch.tensor([IDS[:25]]), output_hidden_states=True).hidden_states[-1]
    _, hidden = head(states[0, [10, 20]], torch.tensor([IDS[11], IDS[21]]))
    assert head(hidden[1], IDS[22])[0].numpy() == pytest.approx(exact[22], abs=1e-5)


def test_every_view_has_a_device_and_a_config():
    model = Model(Toy(8), torch.float32, CPU)
    assert {(v.device, v.config.vocab_size) for v in map(model.view, VIEWS)} == {(CPU, 8)}


def test_a_long_toy_remembers_only_what_two_sequences_share():
    model = Model(Toy(8, positions=1024, sharpness=4.0), torch.float32, CPU)
    for ids in (IDS, [*IDS[:600], 1, 2], IDS[:650], IDS[5:]):
        exact = exact_logits(model.spec, [ids])[0]
        for got in (model.view("_fn")(ids), model.module(torch.tensor([ids])).logits[0]):
            assert np.abs(got.numpy() - exact).max() < logit_error(model.spec, torch.float32) / 3


def test_a_report_names_the_families_left_out_and_replays_those_chosen():
    only, subject = "greedy[window: long prompts]", targets.ring_overwritten
    report = check_decoder(subject, families="window,attention", only=only)
    assert any(line.endswith("did not ask for: hybrid, moe") for line in report.untested)
    assert "families=['attention', 'window']" in report.findings[0].replay


def test_unsuitable_options_are_refused():
    static = load_function(f"{EXAMPLES}/static_cache.py:decode")
    with pytest.raises(UsageError, match="cannot hold the recurrent state"):
        scenario_labels(static, families=["hybrid"])
    with pytest.raises(UsageError, match="one or more of attention, window"):
        scenario_labels(static, families=["mamba"])
    with pytest.raises(UsageError, match="ids from 0 to 255"):
        scenario_labels(static, reserved_ids=[-1])


def test_the_cached_tree_view_shows_a_cropped_cache():
    decode, only = load_function(f"{EXAMPLES}/tree_cached.py:decode"), "all[peaked]"
    assert check_decoder(decode, only=only).verdict == "pass"
    assert check_decoder(partial(decode, keeps_the_path=False), only=only).verdict == "fail"


def test_the_stateful_example_passes():
    decode = load_function(f"{EXAMPLES}/stateful.py:decode")
    assert (
        check_decoder(decode, families="hybrid", only="all[hybrid: long prompts]").verdict == "pass"
    )


def test_a_reserved_id_is_never_given():
    def zero_pads(target, prompt, max_new_tokens, temperature, eos_token_ids):
        settings = {"temperature": temperature, "eos_token_ids": eos_token_ids}
        assert 0 not in prompt and 0 not in eos_token_ids
        return [t for t in reference.decode_plain(target, prompt, max_new_tokens, **settings) if t]

    only = ["all[plain]", "all[eos]", "all[greedy ties]"]
    assert check_decoder(zero_pads, only=only).verdict != "pass"
    assert check_decoder(zero_pads, only=only, reserved_ids=[0]).verdict == "pass"


@pytest.mark.parametrize("crashes", [True, False])
def test_a_subject_may_rely_on_512_positions(crashes):
    def decode(target_fn, prompt, max_new_tokens):
        ids = list(prompt)
        assert not crashes or len(ids) + max_new_tokens <= 512
        while len(ids) < min(512, len(prompt) + max_new_tokens):
            ids.append(int(target_fn(ids)[-1].argmax()))
        return ids[len(prompt) :]

    report = check_decoder(decode, greedy=True, only=["all[budgets]", "all[very long outputs]"])
    assert report.verdict == "pass"
    assert any("Beyond the 512 positions" in note for note in report.notes)


def chain(prompt, max_new_tokens, temperature, wrong_from=None, gap=1.0):
    """After each token, the next in turn is better by `gap` than the same again."""
    ids = list(prompt)
    for index in range(max_new_tokens):
        moves = temperature == 0 or random.random() < 1 / (1 + np.exp(-gap / temperature))
        wrong = wrong_from is not None and index >= wrong_from
        ids.append((ids[-1] + (moves != wrong)) % 4)
    return ids[len(prompt) :]


@pytest.mark.parametrize(("wrong_from", "verdict"), [(None, "pass"), (512, "fail")])
def test_long_sampled_outputs_are_compared_with_the_baseline(wrong_from, verdict):
    subject = partial(chain, wrong_from=wrong_from)
    assert check_decoder(subject, baseline=chain, only="all[very long, sampled]").verdict == verdict


@pytest.mark.parametrize(("gap", "verdict"), [(1.0, "fail"), (1e-6, "inconclusive")])
def test_one_greedy_difference_fails_if_samples_show_no_tie(gap, verdict):
    def subject(prompt, max_new_tokens, temperature):
        return chain(prompt, max_new_tokens, temperature, 199, gap)

    report = check_decoder(subject, baseline=partial(chain, gap=gap), only="greedy[greedy]")
    assert report.verdict == verdict
