import tempfile
from pathlib import Path

import pytest

from tests.support import stores
from ucm.logger.logger import forget_repeats
from ucm.store import Store


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory(prefix="ucm-test-", dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "ssd"


@pytest.fixture
def open_store(host, disk):
    """Opens stores on the test's folders, and checks their indexes before closing them."""
    opened = []
    forget_repeats()

    def open_one(formats=(stores.FORMAT,), disks=(disk,), host=host, **changes):
        opened.append(Store(stores.options(host, *disks, **changes), formats))
        return opened[-1]

    yield open_one
    for store in opened:
        with store:
            if hasattr(store, "memory"):
                store.check_integrity()
