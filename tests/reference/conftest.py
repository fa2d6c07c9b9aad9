import pytest
import torch


@pytest.fixture(params=["zero", "just under one"])
def extreme_coins(request, monkeypatch):
    """Every uniform takes its lowest or its highest value."""

    def rand(shape, *, generator, dtype, device):
        value = 0 if request.param == "zero" else 1 - torch.finfo(dtype).eps / 2
        return torch.full(shape, value, dtype=dtype, device=device)

    monkeypatch.setattr(torch, "rand", rand)
