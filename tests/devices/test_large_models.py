"""Weights that are kept off the device give the logits of those that are on it."""

import pytest
import torch

from losscheck.models import weights
from losscheck.models.loading import Loading, ModelCopies
from losscheck.models.placement import Memory
from tests.models.checkpoints import build, logits, own_logits, save


@pytest.mark.parametrize("cap", [None, "300kB"])  # which leaves some in each place
def test_a_mixture_of_experts_is_scored_from_its_stored_weights(device, cap, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_SMALL", 0)
    with torch.device("cpu"):  # transformers loads nothing while the default is "meta"
        model = build("qwen3_moe")
        copies = ModelCopies(save(model, tmp_path), device, Loading(memory=Memory(cap)))
        expected, models = own_logits(model), (copies.precise, copies.at("bfloat16"))
    exact, rounded = map(logits, models)
    assert (exact.device, weights.is_spread(copies.precise)) == (copies.device, bool(cap))
    torch.testing.assert_close(exact.cpu(), expected, atol=1e-4, rtol=0)
    assert 0 < (rounded - exact).abs().median() < 0.1  # bfloat16's step is 0.03 at these logits
