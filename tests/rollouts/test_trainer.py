"""`logprobs[trainer]`: its figures, its verdicts and its causes."""

import numpy as np
import pytest
import torch

from losscheck import UsageError, check_rollouts
from losscheck.faults.rollouts import changed, drifting, shifted
from losscheck.judges.trainer import causes
from losscheck.judges.trainer import columns as summing
from losscheck.render.html import to_html
from tests.judges import toys
from tests.rollouts.batch import columns, labelled

FAULTS = {
    "shifted later": (lambda: columns(shifted(1)), "one position: the trainer's values come later"),
    "shifted earlier": (lambda: columns(shifted(-1)), "values come earlier"),
    "trainer has no temperature": (
        lambda: columns(changed(temperature=1.0), temperature=0.7),
        causes.TEMPERATURE.format("sampler"),
    ),
    "sampler reports raw": (
        lambda: columns(sampler=changed(temperature=1.0), temperature=0.7),
        causes.TEMPERATURE.format("trainer"),
    ),
    "top-p": (
        lambda: columns(changed(top_p=1.0), top_p=0.8),
        causes.FILTER.format("sampler", "trainer"),
    ),
    "top-k": (
        lambda: columns(changed(top_k=0), top_k=5),
        causes.FILTER.format("sampler", "trainer"),
    ),
    "drift": (lambda: columns(drifting(1.0)), causes.GROWS),
    "other weights": (lambda: columns(weights=toys.model(noise=0.25)), causes.WEIGHTS),
}


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.7}, {"top_p": 0.8}])
@pytest.mark.parametrize("model", [False, True])
def test_rounding_passes(settings, model):
    report = check_rollouts(**columns(**settings), model=toys.model() if model else None)
    assert report.verdict == "pass", report


def test_the_coarsest_logits_do_not_fail():
    coarse = toys.model(torch.bfloat16, offset=-100.0)
    assert check_rollouts(**columns(weights=coarse)).verdict != "fail"


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("known", ["nothing", "settings", "model"])
def test_a_fault_fails_with_its_cause(name, known):
    make, cause = FAULTS[name]
    given = make()
    if known == "nothing":
        given = {name: given[name] for name in ("rollout_logprobs", "trainer_logprobs")}
    found = labelled(check_rollouts(**given, model=toys.model() if known == "model" else None))
    assert found.verdict == "fail"
    assert cause in (found.cause or ""), found.message
    if known == "model":
        assert found.details["wrong_column"] == ("sampler" if "raw" in name else "trainer")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda values: values.roll(1, 0),
        lambda values: values - 0.2,
        lambda values: values - 8 * (torch.arange(values.shape[1]) % 10 == 0),
    ],
    ids=["another row", "a constant", "every tenth"],
)
def test_a_fault_of_no_known_pattern_gets_no_cause(spoil):
    found = labelled(check_rollouts(**columns(lambda forward: spoil(forward.logprobs()))))
    assert (found.verdict, found.cause) == ("fail", None)


def test_two_columns_that_agree_with_each_other_but_not_the_model_fail():
    report = check_rollouts(**columns(), model=toys.model(noise=0.5))
    assert labelled(report, "logprobs[values]").verdict == "fail"


def test_one_wrong_rollout_is_found():
    given = columns()
    given["trainer_logprobs"][7] = given["trainer_logprobs"][7].roll(1) - 2
    assert "generation 8" in labelled(check_rollouts(**given)).message


def test_the_figures_are_those_that_frameworks_log():
    given = columns()
    mask = torch.rand(48, 32, generator=torch.Generator().manual_seed(0)) < 0.7
    gap = (given["trainer_logprobs"] - given["rollout_logprobs"]).double()
    given["trainer_logprobs"][~mask] = torch.nan
    report = check_rollouts(**given, mask=mask)
    ratios, whole = gap[mask].exp(), (gap * mask).sum(1).exp()
    expected = {
        "tokens": mask.sum(),
        "kl_k1": -gap[mask].mean(),
        "kl_k3": (ratios - 1 - gap[mask]).mean(),
        "ratio_min": ratios.min(),
        "ratio_max": ratios.max(),
        "effective_sample_size": ratios.mean() ** 2 / ratios.square().mean(),
        "effective_sample_size_by_sequence": whole.mean() ** 2 / whole.square().mean(),
    }
    details = labelled(report).details
    assert report.verdict == "pass"
    assert {name: details[name] for name in expected} == pytest.approx(
        {name: float(value) for name, value in expected.items()}, rel=1e-4
    )
    assert to_html(report).count("<svg") == 2


def noisy(deviation, shape=(64, 256), tail=np.inf):
    """Columns whose log-odds differ by noise, as rounding makes them."""
    random = np.random.default_rng(0)
    odds = random.normal(0, 3, shape)
    noise = random.normal(size=shape) if tail == np.inf else random.standard_t(tail, shape)
    return -np.logaddexp(0, -odds), -np.logaddexp(0, -odds - deviation * noise)


def test_the_prediction_is_what_rounding_of_the_allowed_size_gives():
    details = labelled(check_rollouts(*noisy(0.125))).details
    for name in ("kl_k3", "mean_gap", "effective_sample_size"):
        assert details[name] == pytest.approx(details["rounding"][name], rel=0.05)


def test_jumps_as_of_a_mixture_of_experts_neither_fail_nor_pass():
    assert check_rollouts(*noisy(0.2, tail=3)).verdict == "inconclusive"


def test_the_allowance_follows_the_dtype():
    assert check_rollouts(*noisy(0.1)).verdict == "pass"
    assert check_rollouts(*noisy(0.1), dtype="float32").verdict == "fail"


def test_a_repeated_rollout_counts_once():
    sampler, trainer = noisy(0.1, (1, 20))
    assert check_rollouts(sampler.repeat(500, 0), trainer.repeat(500, 0)).verdict == "inconclusive"


def test_batches_and_the_sample_change_no_figure(monkeypatch):
    whole = labelled(check_rollouts(*noisy(0.1))).details
    monkeypatch.setattr(summing, "_BATCH_TOKENS", 512)
    monkeypatch.setattr(summing, "SAMPLE_TOKENS", 1000)
    parts = labelled(check_rollouts(*noisy(0.1))).details
    assert parts.pop("rounding") == pytest.approx(whole.pop("rounding"))
    assert parts == pytest.approx(whole)


def test_tokens_with_a_placeholder_and_no_mask_are_named():
    given = columns()
    given["rollout_logprobs"][:, 20:] = 0
    assert labelled(check_rollouts(**given)).cause == causes.UNMASKED


@pytest.mark.parametrize("value", [np.nan, 0.5])
def test_a_value_that_is_no_logprob_fails(value):
    sampler, trainer = noisy(0.1)
    trainer[2, 5] = value
    found = labelled(check_rollouts(sampler, trainer))
    assert found.verdict == "fail"
    assert "generation 3, token 5" in found.message


def test_lists_bfloat16_and_left_padding_are_taken():
    given = columns()
    for name in ("rollout_logprobs", "trainer_logprobs", "token_ids"):
        given[name] = [row[: 10 + at % 20] for at, row in enumerate(given[name])]
    given["trainer_logprobs"] = [
        row.bfloat16().requires_grad_() for row in given["trainer_logprobs"]
    ]
    given["prompt_token_ids"] = [[0, 0, *prompt] for prompt in given["prompt_token_ids"]]
    report = check_rollouts(**given, attention_mask=[[0, 0, 1, 1, 1, 1]] * 48, model=toys.model())
    assert report.verdict == "pass"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trainer_logprobs": np.zeros((4, 7))}, "unequal length.* has 8, trainer_logprobs has 7"),
        ({"mask": np.ones((3, 8))}, "unequal numbers of rollouts"),
        ({"mask": np.zeros((4, 8))}, "the mask leaves no token"),
        ({"mask": np.full((4, 8), 2)}, "only 0 and 1"),
        ({"trainer_logprobs": np.zeros((4, 8, 9))}, "one number for each token"),
        ({"trainer_logprobs": 1.0}, "must be a tensor"),
        ({"model": "a/model"}, "needs token_ids"),
    ],
)
def test_bad_input_is_named(change, message):
    given = dict.fromkeys(("rollout_logprobs", "trainer_logprobs"), -np.ones((4, 8)))
    with pytest.raises(UsageError, match=message):
        check_rollouts(**given | change)
