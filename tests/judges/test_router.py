"""A mixture of experts, whose logits jump under honest rounding, and a draft of another size."""

import functools

import pytest
import torch
import transformers

from losscheck.faults import transcripts as distributions
from losscheck.models.compat import has_router
from losscheck.models.precision import rounded_copy
from losscheck.models.toy import Toy
from losscheck.models.toy_module import build_module
from losscheck.settings import Settings
from tests.judges.toys import PLAIN, VOCABULARY, judge, model, sampled


@functools.cache
def experts():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY, num_local_experts=8, initializer_range=0.25, **sizes, **heads
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.MixtralForCausalLM(config).eval().bfloat16().float()


def verdict(settings, distribution=distributions.honest, lines=500):
    """The engine's attention rounds otherwise than the judge's copy, so other experts swap."""
    engine = rounded_copy(experts(), torch.bfloat16)
    engine.config._attn_implementation = "eager"
    drawn = sampled(settings, distribution, engine=engine, lines=lines, length=8, draft=None)
    return judge(drawn, target=experts(), dtype="bfloat16").verdict


def test_only_a_mixture_of_experts_has_a_router():
    assert has_router(experts()) and not has_router(model())


@pytest.mark.parametrize("settings", [Settings(temperature=0.1), Settings(top_k=3)])
def test_honest_rounding_passes_on_4000_tokens(settings):
    assert verdict(settings) == "pass"


def test_faults_still_fail():
    assert verdict(PLAIN, distributions.changed(temperature=1.3), 150) == "fail"
    assert verdict(Settings(top_k=3), distributions.changed(top_k=6), 100) == "fail"


@pytest.mark.parametrize("size", [VOCABULARY - 8, VOCABULARY + 8])
def test_a_draft_may_pad_its_vocabulary_to_another_size(size):
    draft = build_module(Toy(size), torch.float32, "cpu")
    assert judge(sampled(), draft=draft).verdict == "pass"
