import tempfile

import pytest

from losscheck.probes import write_probe
from losscheck.reference.engine import serve


@pytest.fixture(scope="package")
def probe(tmp_path_factory):
    return write_probe(tmp_path_factory.mktemp("probe"))


@pytest.fixture(scope="package")
def honest(probe):
    with serve(probe.paths["target"], probe.paths["draft"]) as url:
        yield url


@pytest.fixture(autouse=True)
def saved_triggers_go_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
