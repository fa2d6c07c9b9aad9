"""Every path of the whole loop, weighed against what the target gives without a cache."""

from collections import Counter
from functools import partial

import pytest

from losscheck import exact_distribution, reference
from losscheck.judges.options import FLOAT32_TOLERANCE
from losscheck.models.toy import toy_model
from losscheck.reference import CachedModel, ModelDrafter, Steps, schedules
from losscheck.settings import Settings
from tests.reference.distributions import distance
from tests.reference.tiny import distribution_of

PROMPT = [1, 0, 1]
STEPS = {
    "default": Steps(),
    "block": Steps(verify=reference.verify_block),
    "deterministic": Steps(drafter=partial(ModelDrafter, deterministic=True)),
    "unconfident": Steps(drafter=partial(ModelDrafter, min_confidence=0.5)),
    "unconfident block": Steps(
        drafter=partial(ModelDrafter, min_confidence=0.5), verify=reference.verify_block
    ),
    "adaptive": Steps(schedule=schedules.adaptive),
    "unsure": Steps(schedule=schedules.skip_when_unsure(0.5)),
}
SETTINGS = [
    Settings(temperature=0.7, top_k=2, logit_bias={0: 0.5}, presence_penalty=0.6),
    Settings(top_p=0.8, min_p=0.2, repetition_penalty=1.5, frequency_penalty=0.4),
    Settings(eos_token_ids=[0], min_new_tokens=1, stop_sequences=[[1, 2]]),
]


def error_of(decoder, vocabulary, budget, settings, **options):
    target = toy_model(vocabulary)
    if decoder is reference.decode:
        options |= {"draft": toy_model(vocabulary, noise=0.7), "num_draft_tokens": 2}
    run = partial(decoder, target=target, prompt=PROMPT, max_new_tokens=budget, **options)
    distribution = exact_distribution(lambda: tuple(run(**settings.to_dict())), samples=30)
    return distance(distribution, distribution_of(target, PROMPT, settings, budget))


@pytest.mark.parametrize("steps", STEPS)
def test_each_variant_gives_the_target_distribution(steps):
    assert error_of(reference.decode, 2, 4, Settings(), steps=STEPS[steps]) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    "decoder", [reference.decode, reference.decode_lookup, reference.decode_plain]
)
def test_each_decoder_applies_the_settings(decoder, settings):
    assert error_of(decoder, 3, 3, settings) < FLOAT32_TOLERANCE


def test_the_rows_of_a_batch_are_independent_draws_from_the_target():
    target, draft, prompts = toy_model(2), toy_model(2, noise=0.7), [PROMPT, [0]]
    run = partial(reference.decode_batch, target, draft, prompts, 3, 1)
    first, second = (distribution_of(target, prompt, Settings(), 3) for prompt in prompts)
    expected = Counter({(a, b): first[a] * second[b] for a in first for b in second})
    distribution = exact_distribution(lambda: tuple(map(tuple, run())), samples=30)
    assert distance(distribution, expected) < FLOAT32_TOLERANCE


def test_this_measure_sees_a_cache_that_is_not_rolled_back():
    class Stale(CachedModel):
        def rollback(self, count):
            pass

    error = error_of(reference.decode, 2, 4, Settings(), steps=Steps(cached=Stale))
    assert error > 100 * FLOAT32_TOLERANCE
