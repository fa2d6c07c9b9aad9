import contextlib
from functools import partial

import pytest
import torch

from losscheck import reference
from losscheck.models.toy import toy_model
from losscheck.reference import LookupDrafter, ModelDrafter
from losscheck.reference.sampling import race
from losscheck.settings import Settings, probabilities
from losscheck.stats.counts import fit_p_value

EVERY_SETTING = Settings(
    logit_bias={1: 0.5},
    repetition_penalty=1.2,
    presence_penalty=0.2,
    frequency_penalty=0.3,
    min_new_tokens=2,
    temperature=0.8,
    top_k=6,
    top_p=0.95,
    min_p=0.01,
    eos_token_ids=[0],
    stop_sequences=[[3, 3]],
)
PROMPTS = [[1], [2, 3, 4, 2, 3], [5, 6]]


def kernels(device, vocabulary):
    """Every sampler and verifier, ready to be called on `device`."""
    p = torch.rand(6, 3, vocabulary, device=device).softmax(-1)
    q, x = p[:, 1:], torch.ones(6, 2, dtype=torch.long, device=device)
    lengths = torch.arange(6, device=device) % 3
    yield partial(reference.sample, p[:, 0], 0.7, 5, 0.9, 0.1)
    yield partial(reference.sample, p[:, 0], 0)
    yield partial(reference.draw_many, p[:, 0], 9)
    for verify in (reference.verify, reference.verify_block, reference.verify_sample_and_match):
        yield partial(verify, x, p, q.contiguous())
        yield partial(verify, x, p.bfloat16(), q.bfloat16(), lengths)
        yield partial(verify, x, p)
        yield partial(verify, x, p, greedy=True)
    yield partial(reference.verify_tree_with_replacement, x, [-1, -1], q, p)
    yield partial(reference.verify_tree_without_replacement, x, [-1, -1], q, p)
    yield partial(reference.verify_tree_deterministic, x, [-1, 0], p)
    yield partial(reference.verify_tree_greedy, x, [-1, 0], p)


@contextlib.contextmanager
def waiting_forbidden(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("vocabulary", [8, 5_000])
def test_samplers_and_verifiers_stay_on_the_device(device, vocabulary):
    generator = torch.Generator(device)
    for kernel in list(kernels(device, vocabulary)):
        with waiting_forbidden(device):
            tokens = kernel(generator=generator)
        assert tokens.device == device
        assert tokens.min() >= -1 and 0 <= tokens.max() < vocabulary


@pytest.mark.parametrize("vocabulary", [8, 5_000])
def test_samplers_and_verifiers_never_read_a_value(vocabulary):
    """Tensors on "meta" have no values, so whatever would wait for a GPU raises here."""
    assert all(kernel().is_meta for kernel in kernels("meta", vocabulary))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_loop_stays_on_the_device(device, dtype):
    target, draft = (toy_model(8, noise=noise, dtype=dtype, device=device) for noise in (0, 0.5))
    for drafter in (None, LookupDrafter(), ModelDrafter(draft, min_confidence=0.3)):
        generator = torch.Generator(device).manual_seed(0)
        result = reference.generate(
            target, PROMPTS, EVERY_SETTING, 12, drafter=drafter, generator=generator
        )
        assert all(tokens and tokens == EVERY_SETTING.cut(tokens, 12) for tokens in result.tokens)
    run = partial(reference.decode, target, draft, [1], 12, seed=3)
    assert run() == run(device=device)


def test_greedy_speculation_equals_plain_decoding(device):
    target, draft = (toy_model(8, noise=noise, device=device) for noise in (0, 0.5))
    plain = [reference.decode_plain(target, prompt, 20, temperature=0) for prompt in PROMPTS]
    assert reference.decode_batch(target, draft, PROMPTS, 20, temperature=0) == plain


def test_settings_give_what_they_give_on_the_cpu(device):
    logits = torch.randn(3, 8, generator=torch.Generator().manual_seed(0), device="cpu")
    contexts = [(prompt, prompt[1:]) for prompt in PROMPTS]
    with torch.device("cpu"):
        expected = probabilities(logits, EVERY_SETTING, contexts)
    found = probabilities(logits.to(device), EVERY_SETTING, contexts)
    torch.testing.assert_close(found, expected.to(device))


def test_a_race_draws_in_proportion_and_never_a_token_without_weight(device):
    weights = torch.tensor([0, 6, 3, 0, 1.0], device=device)
    tokens = race(weights.expand(40_000, -1), torch.Generator(device).manual_seed(0))
    counts = tokens.bincount(minlength=5).tolist()
    assert counts[0] == counts[3] == 0
    assert fit_p_value(counts, [0, 0.6, 0.3, 0, 0.1]) > 1e-6
    assert race(torch.tensor([[0, 0], [1, torch.nan]], device=device)).tolist() == [-1, -1]
