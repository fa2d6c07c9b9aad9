from functools import cache

import pytest

from losscheck.probes import write_probe


@pytest.fixture(scope="session")
def probes(tmp_path_factory):
    """`probes(family)` is that family's probe, written once."""
    return cache(lambda family: write_probe(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def probe(probes):
    return probes("attention")
