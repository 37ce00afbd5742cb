import tempfile

import pytest

from tests.cache.rig import Rig
from tests.support.stores import SECRET


@pytest.fixture
def tiers(tmp_path):
    with tempfile.TemporaryDirectory(prefix="ucm-test-", dir="/dev/shm") as ram:
        yield ram, tmp_path / "ssd"


@pytest.fixture
def make_rig(tiers):
    """Each is another server on the same host."""
    rigs = []

    def make(**settings):
        rigs.append(Rig(*tiers, **settings))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.cache.close()


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture
def remote_url(tmp_path, monkeypatch):
    monkeypatch.setenv("UCM_SECRET", SECRET)
    (tmp_path / "remote").mkdir()
    return (tmp_path / "remote").as_uri()
