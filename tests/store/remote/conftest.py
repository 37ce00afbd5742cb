import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.support import stores
from tests.support.remotes import long_but, open_remote
from ucm.logger.logger import forget_repeats
from ucm.store import Store


@pytest.fixture(params=long_but("file", "s3", "redis"))
def remote(request):
    with open_remote(request.param) as opened:
        yield opened


@pytest.fixture
def folder():
    """For behaviour above the backends, which is the same with any."""
    with open_remote("file") as opened:
        yield opened


@pytest.fixture
def mooncake():
    with open_remote("mooncake") as opened:
        yield opened


@pytest.fixture
def new_host(tmp_path):
    """Opens a store with local tiers of its own, or those of `beside`. No pin may be left."""
    opened = []
    forget_repeats()

    def open_one(remote, formats=(stores.FORMAT,), ssd=False, beside=None, **changes):
        host = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        disks = [tmp_path / f"ssd{len(opened)}"] if ssd is True else ssd or []
        usual = {"remote_url": remote and remote.url, "drain_timeout_s": 0.1, "stall_timeout_s": 60}
        changes = usual | changes
        options = stores.options(beside.options.host_path if beside else host, *disks, **changes)
        opened.append(stack.enter_context(Store(options, formats)))
        return opened[-1]

    with contextlib.ExitStack() as stack:
        yield open_one
        for store in (store for store in opened if hasattr(store, "memory")):
            stores.eventually(lambda store=store: store.stats()["host"].pinned_pages == 0)
            store.check_integrity()
