import copy
import math
from functools import partial

import pytest
import torch

from losscheck import reference
from losscheck.errors import UsageError
from losscheck.reference import CachedModel, LookupDrafter, ModelDrafter, Output, Steps, schedules
from losscheck.reference.outputs import Round
from losscheck.settings import Settings
from tests.reference.tiny import CONTEXT, greedy_output, tiny, uncached_logits

GREEDY = Settings(temperature=0, frequency_penalty=0.7)  # the penalty keeps outputs varied
PROMPTS = [[1], [3, 1, 4, 1, 5, 2, 6, 5, 3], [2, 0, 2, 6], [6, 6]]
TO_THE_END = CONTEXT + 1 - max(map(len, PROMPTS))
CACHEABLE = ["absolute", "rotary", "sliding", "alibi"]
DRAFTERS = {
    "none": lambda kind: None,
    "model": lambda kind: ModelDrafter(tiny(kind, noise=0.3)),
    "same": lambda kind: ModelDrafter(tiny(kind)),
    "unconfident": lambda kind: ModelDrafter(tiny(kind, noise=0.3), min_confidence=0.5),
    "short context": lambda kind: ModelDrafter(tiny(kind, noise=0.3, context=8)),
    "lookup": lambda kind: LookupDrafter(),
}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("kind", CACHEABLE)
def test_a_ragged_greedy_batch_equals_uncached_decoding_to_the_end_of_the_context(kind, drafter):
    result = reference.generate(
        tiny(kind), PROMPTS, GREEDY, TO_THE_END, drafter=DRAFTERS[drafter](kind)
    )
    assert result.tokens == [greedy_output(tiny(kind), p, GREEDY, TO_THE_END) for p in PROMPTS]
    assert (result.accepted > 0) == (drafter != "none")


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("kind", CACHEABLE)
def test_sampled_rows_that_stop_apart_report_the_uncached_logprobs(kind, drafter):
    settings = Settings(temperature=1.5, eos_token_ids=[0], min_new_tokens=3)
    result = reference.generate(
        tiny(kind),
        PROMPTS * 2,
        settings,
        TO_THE_END,
        drafter=DRAFTERS[drafter](kind),
        generator=seeded(),
        steps=Steps(schedule=schedules.skip_when_unsure(0.2, schedules.adaptive)),
    )
    assert len(set(map(len, result.tokens))) > 1
    for output in result.outputs:
        assert output.tokens == settings.cut(output.tokens, TO_THE_END)
        assert output.stopped == (output.tokens[-1] == 0)
        logits = uncached_logits(tiny(kind), output.prompt + output.tokens[:-1])
        rows = logits[len(output.prompt) - 1 :].log_softmax(-1)
        expected = rows[range(len(rows)), output.tokens].tolist()
        assert output.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", CACHEABLE)
def test_the_cache_follows_any_edits_to_its_rows(kind):
    model, generator = CachedModel(tiny(kind)), seeded()
    below = lambda n: int(torch.randint(n, (), generator=generator))  # noqa: E731
    rows = {key: [key] for key in range(4)}
    for _ in range(30):
        for key, tokens in rows.items():
            kept = tokens[: max(len(tokens) - below(4), 1)]
            rows[key] = (kept + [below(7) for _ in range(below(6))])[:CONTEXT]
        asked = {key: rows[key] for key in rows if key == 0 or below(5)}
        for tokens, logits in zip(asked.values(), model.logits(asked), strict=True):
            expected = uncached_logits(tiny(kind), tokens)[-1:]
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_the_target_reads_each_token_once_when_every_draft_is_accepted():
    target, widths = copy.deepcopy(tiny("rotary")), []
    target.register_forward_pre_hook(
        lambda _, args, kwargs: widths.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    reference.decode(target, tiny("rotary"), [1, 2, 3], 10, 3, temperature=0)
    assert widths == [3 + 3, 1 + 3, 1 + 1]


@pytest.mark.parametrize("offset", range(7))
def test_a_stop_sequence_ends_the_output_at_any_offset_of_a_block(offset):
    model = tiny("rotary")
    whole = greedy_output(model, [1], GREEDY, 12)
    stop = whole[: offset + 1]
    options = GREEDY.to_dict() | {"stop_sequences": [stop]}
    assert reference.decode(model, model, [1], 12, 3, **options) == stop


@pytest.mark.parametrize("budget", range(7))
def test_the_budget_is_met_exactly(budget):
    model = tiny("absolute")
    assert len(reference.decode(model, model, [1], budget, 3, seed=0)) == budget


def test_greedy_decoding_equals_generate():
    model, prompt = tiny("rotary"), [3, 1, 4]
    options = {"max_new_tokens": 15, "repetition_penalty": 1.5}
    expected = model.generate(torch.tensor([prompt]), do_sample=False, **options)[0, 3:].tolist()
    options |= {"target": model, "temperature": 0}
    draft = tiny("rotary", noise=0.3)
    assert reference.decode_plain(prompt=prompt, **options) == expected
    assert reference.decode_lookup(prompt=prompt, **options) == expected
    assert reference.decode(draft=draft, prompt=prompt, **options) == expected
    assert reference.decode_batch(draft=draft, prompts=[prompt], **options) == [expected]


def test_a_seed_fixes_the_output_and_leaves_the_global_generator_alone():
    run = partial(reference.decode, tiny("rotary"), tiny("rotary", noise=0.3), [1], 20)
    state = torch.get_rng_state()
    assert run(seed=1) == run(seed=1) != run(seed=-2)
    assert torch.equal(state, torch.get_rng_state())
    assert run(temperature=5) != run(temperature=5)


@pytest.mark.parametrize("deterministic", [False, True])
def test_acceptance_agrees_with_its_theoretical_value(deterministic):
    drafter = ModelDrafter(tiny("rotary", noise=0.5), deterministic=deterministic)
    result = reference.generate(
        tiny("rotary"), [[1]] * 200, Settings(), 20, drafter=drafter, generator=seeded()
    )
    tested = sum(one.tested for one in result.rounds)
    assert 0.1 < result.expected_acceptance < 0.9
    # Five standard deviations of a mean of coins, each of variance at most 1/4.
    assert abs(result.acceptance - result.expected_acceptance) < 2.5 / math.sqrt(tested)
    assert result.tokens_per_pass == pytest.approx(1 + result.accepted / len(result.rounds))


def test_plain_decoding_has_no_acceptance_rate():
    result = reference.generate(tiny("rotary"), [[1]], GREEDY, 3)
    assert math.isnan(result.acceptance)
    assert result.tokens_per_pass == 1


def test_schedules():
    def after(*rounds, logprobs=()):
        return Output(0, [1], logprobs=list(logprobs), rounds=[Round(*r, 0.0) for r in rounds])

    pasts = [after(), after((3, 3)), after((3, 2)), after((1, 0)), after((6, 6), (0, 0))]
    assert [schedules.adaptive(past, 4) for past in pasts] == [4, 5, 2, 1, 8]
    pasts = [after(), after(logprobs=[0.0, -1.0]), after(logprobs=[-1.0, -0.1])]
    assert [schedules.skip_when_unsure(0.5)(past, 4) for past in pasts] == [4, 0, 4]


def test_a_draft_ends_with_its_first_unconfident_token():
    drafter = ModelDrafter(tiny("rotary"), min_confidence=0.3)
    draft = drafter([Output(row, [1]) for row in range(40)], [5] * 40, Settings(), seeded())
    assert len(set(map(len, draft.tokens))) > 2
    for tokens, q in zip(draft.tokens, draft.probs, strict=True):
        sure = (q[range(len(tokens)), tokens] >= 0.3).tolist()
        assert all(sure[:-1])
        assert len(tokens) == 5 or not sure[-1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1, 2, 3, 4, 5, 2, 6, 1, 2], [3, 4, 5]),
        ([2, 3, 2, 4, 5, 2], [4, 5, 2]),
        ([1, 2, 1], [2, 1, 2]),
        ([1, 2, 3], []),
        ([1], []),
    ],
)
def test_lookup_prefers_the_longest_match_and_then_the_latest(text, expected):
    assert LookupDrafter()([Output(0, text)], [3], GREEDY, None).tokens == [expected]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": "text"}, "list of token ids"),
        ({"prompt": [7]}, "outside the vocabulary of 7"),
        ({"prompt": [1] * CONTEXT}, f"context of {CONTEXT}"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"num_draft_tokens": 1.5}, "num_draft_tokens"),
        ({"top_p": 0}, "top_p"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    model = tiny("absolute")
    with pytest.raises(UsageError, match=message):
        reference.decode(model, model, **{"prompt": [1], "max_new_tokens": 2} | changes)


@pytest.mark.parametrize("size", [6, 8])
def test_a_draft_may_pad_its_vocabulary_to_another_size(size):
    target, draft, prompt = tiny("rotary"), tiny("rotary", size), [6, 1, 6]
    drafted = reference.generate(target, [prompt], GREEDY, 12, drafter=ModelDrafter(draft))
    assert (
        drafted.outputs[0].tokens
        == reference.generate(target, [prompt], GREEDY, 12).outputs[0].tokens
    )
    drawn = reference.generate(
        target, [prompt], Settings(), 12, drafter=ModelDrafter(draft), generator=seeded()
    )
    assert len(drawn.outputs[0].tokens) == 12


def test_unsuitable_models_are_refused():
    with pytest.raises(UsageError, match="vocabulary has 5 tokens"):
        reference.decode(tiny("rotary"), tiny("rotary", 5), [1], 2)
    with pytest.raises(UsageError, match="cannot be rolled back"):
        reference.decode(tiny("recurrent"), tiny("rotary"), [1], 2)
    with pytest.raises(UsageError, match="no key-value cache"):
        reference.decode_plain(tiny("cacheless"), [1], 2)
    with pytest.raises(UsageError, match="one prompt at a time"):
        reference.generate(tiny("unpaddable"), PROMPTS, GREEDY, 2)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("side", ["target", "draft"])
def test_nan_logits_raise(side, temperature):
    broken = copy.deepcopy(tiny("rotary"))
    broken.lm_head.weight.fill_(math.nan)
    models = {"target": tiny("rotary"), "draft": tiny("rotary"), side: broken}
    with pytest.raises(UsageError, match=f"the {side}.* gave NaN"):
        reference.decode(**models, prompt=[1], max_new_tokens=4, temperature=temperature)
