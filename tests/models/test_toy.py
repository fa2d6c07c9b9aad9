"""The toy's shortcut and its views compute what transformers' own GPT-2 does."""

import copy

import numpy as np
import pytest
import torch
from scipy.special import softmax

from losscheck.checks.decoder.target import logit_error
from losscheck.models.compat import cache_keyword, crop_cache
from losscheck.models.toy import Toy, exact_logits, toy_model
from losscheck.models.views import Model

IDS = torch.randint(8, (6, 90), generator=torch.Generator().manual_seed(0))
EXACT = exact_logits(Toy(8), IDS.numpy())


def decode_padded(model):
    """A left-padded prefill, a block, a rollback, and one more token."""
    mask = (torch.arange(12) >= torch.arange(6)[:, None]).long()
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    cache, rows = None, []
    for start, stop, crop in ((0, 8, 0), (8, 12, 2), (10, 11, 0)):
        inputs = {"attention_mask": mask[:, :stop], "position_ids": positions[:, start:stop]}
        output = model(IDS[:, start:stop], **inputs, **{cache_keyword(): cache})
        cache = crop_cache(getattr(output, cache_keyword()), crop)
        rows.append(output.logits[:, -1])
    return torch.stack(rows)


def decode_unpadded(model):
    """A prefill, a block and one token, with neither a mask nor positions."""
    cache, rows = None, []
    for start, stop in ((0, 8), (8, 12), (12, 13)):
        output = model(IDS[:, start:stop], **{cache_keyword(): cache})
        cache = getattr(output, cache_keyword())
        rows.append(output.logits)
    return torch.cat(rows, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["numpy", "torch"])
def test_the_shortcut_equals_the_real_forward_pass(dtype):
    model = toy_model(8, dtype=dtype)
    torch.testing.assert_close(decode_unpadded(model), decode_unpadded(copy.deepcopy(model)))
    torch.testing.assert_close(decode_padded(model), decode_padded(copy.deepcopy(model)))


@pytest.mark.parametrize("used", [copy.deepcopy, lambda model: model], ids=["copy", "shortcut"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_stays_well_within_its_bound(dtype, used):
    logits = used(toy_model(8, dtype=dtype))(IDS).logits.double().numpy()
    assert 0 < np.abs(logits - EXACT).max() < logit_error(Toy(8), dtype) / 3
    distance = np.abs(softmax(logits, -1) - softmax(EXACT, -1)).sum(-1).mean() / 2
    assert distance < torch.finfo(dtype).eps


@pytest.mark.parametrize(
    "alter",
    [
        lambda model: model.transformer.h.pop(1),
        lambda model: model.transformer.h[0].mlp.register_forward_hook(lambda *seen: -seen[2]),
        lambda model: model.transformer.ln_f.weight.mul_(2),
        lambda model: model.lm_head.weight.data.mul_(2),
        lambda model: model.to(torch.bfloat16),
    ],
)
def test_an_altered_model_computes_as_altered(alter):
    model = toy_model(8)
    alter(model)
    torch.testing.assert_close(model(IDS).logits, copy.deepcopy(model)(IDS).logits)
    assert np.abs(model(IDS).logits.float().numpy() - EXACT).max() > 1e-3


def test_a_bad_id_raises_as_in_a_real_model():
    for view in ("", "_legacy"):
        with pytest.raises(IndexError):
            Model(Toy(8), torch.float32, torch.device("cpu")).view(view)(torch.tensor([[1, -1]]))


def test_the_last_logits_depend_on_the_first_token():
    changed = IDS.clone()
    changed[:, 0] = (changed[:, 0] + 1) % 8
    assert np.abs(exact_logits(Toy(8), changed.numpy()) - EXACT)[:, -1].max(-1).min() > 1e-3


def test_planted_ties_are_exact_in_every_dtype():
    for dtype in (torch.float32, torch.bfloat16):
        logits = toy_model(4, tied=True, dtype=dtype)(IDS % 4).logits
        assert torch.equal(logits[..., 1], logits[..., 2])
        assert (logits[..., 1] == logits.amax(-1)).float().mean() > 0.2


@pytest.mark.parametrize("use_cache", [True, False])
def test_the_shortcut_returns_the_fields_that_transformers_does(use_cache):
    model = toy_model(8)
    ours, theirs = (each(IDS, use_cache=use_cache) for each in (model, copy.deepcopy(model)))
    assert type(ours) is type(theirs)
    assert list(ours) == list(theirs)
    assert ours[0] is ours.logits is ours["logits"]
    assert ours.loss is ours.hidden_states is None
    assert type(getattr(ours, cache_keyword())) is type(getattr(theirs, cache_keyword()))
