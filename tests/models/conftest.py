import hashlib

import huggingface_hub
import pytest

from losscheck.models import weights


@pytest.fixture
def as_if_large(monkeypatch):
    """No weight is small enough to be copied, and each takes several tiles."""
    for name, size in {"_SMALL": 0, "_CPU_TILE": 3000, "_CPU_WIDE_TILE": 5000}.items():
        monkeypatch.setattr(weights, name, size)


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Gives the folder for a revision of some/model, in an empty cache and with the hub off."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)

    def folder_of(revision):
        commit = hashlib.sha1(revision.encode()).hexdigest()
        (repository / "refs" / revision).write_text(commit)
        return repository / "snapshots" / commit

    return folder_of
