"""Settings against the logits processors of transformers, which share no code with them."""

import math

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from losscheck.errors import UsageError
from losscheck.models.toy import toy_model
from losscheck.settings import (
    ORDERS,
    USUAL_ORDERS,
    Settings,
    contexts_along,
    distinct_orders,
    probabilities,
    process_logits,
)

V = 12
ids = st.integers(0, V - 1)


def by_transformers(logits, chosen, prompt, output):
    """transformers has no presence or frequency penalty, so those follow OpenAI's formula."""
    bias = {(token,): value for token, value in chosen.logit_bias.items()}
    counts = torch.tensor([output.count(token) for token in range(V)])
    steps = {
        "logit_bias": [transformers.SequenceBiasLogitsProcessor(bias)] if bias else [],
        "penalties": [
            transformers.RepetitionPenaltyLogitsProcessor(chosen.repetition_penalty),
            lambda _, s: (
                s - chosen.frequency_penalty * counts - chosen.presence_penalty * (counts > 0)
            ),
            transformers.MinNewTokensLengthLogitsProcessor(
                len(prompt), chosen.min_new_tokens, list(chosen.eos_token_ids)
            ),
        ],
        "temperature": [transformers.TemperatureLogitsWarper(chosen.temperature)],
        "top_k": [transformers.TopKLogitsWarper(chosen.top_k or V)],
        "top_p": [transformers.TopPLogitsWarper(chosen.top_p)],
        "min_p": [transformers.MinPLogitsWarper(chosen.min_p)],
    }
    scores = logits[None].clone()
    for name in ORDERS[chosen.order]:
        for step in steps[name]:
            scores = step(torch.tensor([prompt + output]), scores)
    return scores[0].softmax(-1)


def on_or_off(off, *values):
    return st.just(off) | st.sampled_from(values)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    chosen=st.builds(
        Settings,
        logit_bias=st.dictionaries(ids, st.sampled_from([-3.0, 0.5, 2.0]), max_size=3),
        repetition_penalty=on_or_off(1.0, 0.7, 1.8),
        presence_penalty=on_or_off(0.0, -0.5, 1.0),
        frequency_penalty=on_or_off(0.0, -0.3, 0.6),
        min_new_tokens=st.integers(0, 4),
        temperature=on_or_off(1.0, 0.3, 2.0),
        top_k=on_or_off(0, 1, 4, V, V + 5),
        top_p=on_or_off(1.0, 0.01, 0.5, 0.9),
        min_p=on_or_off(0.0, 0.05, 0.4, 1.0),
        eos_token_ids=st.lists(ids, min_size=1, max_size=2),
        order=st.sampled_from(USUAL_ORDERS),
    ),
    prompt=st.lists(ids, min_size=1, max_size=4),
    output=st.lists(ids, max_size=5),
    seed=st.integers(0, 1000),
)
def test_every_row_agrees_with_transformers(chosen, prompt, output, seed):
    logits = 2 * torch.randn(len(output) + 1, V, generator=torch.Generator().manual_seed(seed))
    before = logits.clone()
    ours = probabilities(logits, chosen, contexts_along(prompt, output, stop=len(logits)))
    theirs = [by_transformers(row, chosen, prompt, output[:i]) for i, row in enumerate(logits)]
    torch.testing.assert_close(ours, torch.stack(theirs))
    assert torch.equal(ours > 0, torch.stack(theirs) > 0)
    assert torch.equal(logits, before)


def test_the_default_order_is_that_of_generate():
    options = {
        "repetition_penalty": 1.6,
        "temperature": 1.7,
        "top_k": 8,
        "top_p": 0.8,
        "min_p": 0.3,
    }
    result = toy_model(V).generate(
        torch.tensor([[1, 2]]),
        do_sample=True,
        max_new_tokens=30,
        sequence_bias={(2,): 1.5},
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    contexts = contexts_along([1, 2], result.sequences[0, 2:].tolist())
    chosen = Settings(logit_bias={2: 1.5}, **options)
    ours = probabilities(torch.cat(result.logits), chosen, contexts)
    torch.testing.assert_close(ours, torch.cat(result.scores).softmax(-1))


def test_top_p_agrees_with_transformers_at_a_real_vocabulary():
    logits = 3 * torch.randn(4, 50_257, generator=torch.Generator().manual_seed(0))
    theirs = transformers.TopPLogitsWarper(0.95)(None, logits)
    assert torch.equal(process_logits(logits, Settings(top_p=0.95)), theirs)


@pytest.mark.parametrize("filters", [{"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.3}])
def test_filters_keep_the_tokens_that_tie_with_the_last(filters):
    kept = probabilities(torch.tensor([1.0, 2, 0, 1]), Settings(**filters)) > 0
    assert kept.tolist() == [True, True, False, True]


def test_greedy_takes_the_first_maximiser_after_the_penalties():
    chosen = Settings(temperature=0, presence_penalty=2.0, top_k=1)
    p = probabilities(torch.tensor([3.0, 2, 2]), chosen, [([1], [0])])
    assert p.tolist() == [0, 1, 0]


@pytest.mark.parametrize("temperature", [1e-5, 1e-38, 1e-300])
def test_a_tiny_temperature_does_not_overflow(temperature):
    p = probabilities(torch.tensor([30.0, 40, -math.inf]), Settings(temperature=temperature))
    assert p.tolist() == [0, 1, 0]


def test_half_precision_is_widened_first():
    logits = torch.tensor([10.0, 10.0625, -3], dtype=torch.bfloat16)
    expected = (logits.float() / 0.7).softmax(-1)
    torch.testing.assert_close(probabilities(logits, Settings(temperature=0.7)), expected)


def test_an_output_is_cut_after_its_first_stop_or_at_its_budget():
    chosen = Settings(eos_token_ids=[9], stop_sequences=[[1, 2]])
    assert chosen.cut([2, 1, 2, 9]) == [2, 1, 2]
    assert chosen.cut([2, 9, 1, 2]) == [2, 9]
    assert chosen.cut([2, 1, 2], 2) == [2, 1]


def test_settings_survive_a_round_trip():
    chosen = Settings(logit_bias={"3": 1}, top_k=2, stop_sequences=[[1]])
    assert Settings.from_mapping(chosen.to_dict() | {"seed": 1, "top_p": None}) == chosen
    assert chosen.active() == {"logit_bias": {3: 1.0}, "top_k": 2, "stop_sequences": [[1]]}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", math.nan),
        ("temperature", "1"),
        ("top_k", 1.5),
        ("top_p", 0),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("logit_bias", [1]),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {1: math.inf}),
        ("stop_sequences", [1]),
        ("order", "other"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(UsageError, match=name):
        Settings(**{name: value})


def test_rows_that_do_not_fit_the_settings_are_refused():
    with pytest.raises(UsageError, match="outside the vocabulary"):
        process_logits(torch.zeros(3), Settings(logit_bias={3: 1.0}))
    with pytest.raises(UsageError, match="as many contexts"):
        process_logits(torch.zeros(3), Settings(presence_penalty=1.0))


def test_orders_are_grouped_only_when_they_give_one_distribution():
    logits = torch.randn(200, 30, generator=torch.Generator().manual_seed(0)) * 2
    every = {"temperature": 0.6, "top_k": 5, "top_p": 0.8, "min_p": 0.2}
    every |= {"logit_bias": {3: 2.0}, "repetition_penalty": 1.5, "presence_penalty": 0.7}
    for chosen in range(2 ** len(every)):
        stated = {key: every[key] for bit, key in enumerate(every) if chosen >> bit & 1}
        for group in distinct_orders(Settings(**stated), ORDERS).values():
            first, *rest = (
                probabilities(logits, Settings(**stated, order=order), [([3, 4], [4, 5])] * 200)
                for order in group
            )
            assert all(torch.allclose(first, other, atol=1e-6) for other in rest), (stated, group)


@pytest.mark.parametrize(
    ("order", "window", "expected"),
    [
        # Token 0 is in the prompt, token 1 in both, token 2 twice in the output.
        ("transformers", 0, [4, 2.5, 2, 8]),
        ("vllm", 0, [4, 2.5, 2, 8]),
        ("sglang-order", 0, [4, 2.5, 2, 8]),
        ("llama.cpp-order", 0, [4, 2.5, 2, 8]),
        ("sglang", 0, [8, 3.25, 3, 8]),
        ("llama.cpp", 0, [2.5, 2, 2, 8]),
        ("ollama", 0, [2.5, 2, 2, 8]),
        ("mlx-lm", 0, [2.5, 2, 2, 8]),
        ("llama.cpp", 4, [8, 2, 2, 8]),
        ("mlx-lm", 1, [8, 8, 2.5, 8]),
    ],
)
def test_each_engine_has_its_own_penalties(order, window, expected):
    penalties = {"repetition_penalty": 2, "presence_penalty": 1, "frequency_penalty": 0.5}
    chosen = Settings(**penalties, order=order, penalty_window=window)
    logits = process_logits(torch.full((4,), 8.0), chosen, [([0, 1], [1, 2, 2])])
    assert logits.tolist() == expected
