"""The remote keeps what the hosts use, although it sees none of their local hits."""

import subprocess
import sys
import time

import pytest

from tests.support.remotes import KINDS, open_remote, with_remotes
from tests.support.remotes.hosts import KEYS, held_pages, publish, publish_in_steps, record_calls
from tests.support.stores import FORMAT, MIB, chain, restore
from ucm.store import PageFormat, TierCounts


@pytest.mark.parametrize("kind", KINDS)
def test_a_hot_prefix_outlives_twice_the_capacity(kind, new_host):
    """One prompt is hit in RAM. Another stays on the GPU, so ucm sees only what follows it."""
    fmt, cap = PageFormat("kv", 256 << 10), 32 * MIB
    in_ram, on_gpu = chain("ram", 8), chain("gpu", 8)
    with open_remote(kind, cap) as remote:
        store, other = (new_host(remote, [fmt], host_size=3 * cap, remote_size=cap) for _ in "ab")
        shelf = publish(store, in_ram, fmt)
        publish(store, on_gpu, fmt)
        for number in range(32):
            assert restore(shelf, in_ram)[0] == TierCounts(host=8)
            with shelf.reserve(chain(number, 8), on_gpu[-1]) as unfilled:
                unfilled.commit()
            assert store.flush(60)
            # Redis notes a key's use to the second, and evicts at random among equal times.
            time.sleep(0.2 if kind == "redis" else 0)
        assert len(remote.pages()) <= cap // fmt.part_bytes
        for keys in (in_ram, on_gpu):
            assert restore(other.shelf("ns", fmt), keys)[0] == TierCounts(remote=8)
        store.close(), other.close()


def test_lost_pages_are_sent_again_heads_first_and_further_hits_cost_nothing(
    remote, new_host, clock
):
    store = new_host(remote)
    shelf = publish_in_steps(store, KEYS, 10)
    ids = shelf.ids(KEYS)
    lost = ids[:10] + ids[50:]
    remote.lose(remote.names_of(lost))
    clock.advance(3600)
    calls = record_calls(store)
    for _ in range(20):
        assert restore(shelf, KEYS)[0] == TierCounts(host=60)
    assert store.flush(60)
    assert [method for method, *_ in calls].count("touch") == 1
    sent = [page for method, given, _ in calls if method == "write" for page in given[0].ids]
    if not store.remote.url.object_bytes:  # Nothing leads to the packs behind a lost one.
        assert sent == lost
    assert restore(new_host(remote).shelf("ns", FORMAT), KEYS)[0] == TierCounts(remote=60)


CRASHING_SERVER = """
import os, sys
from pathlib import Path
sys.path += sys.argv[3:]
from tests.support.remotes.hosts import KEYS, before_first
from tests.support.stores import FORMAT, options, put
from ucm.store import Store

store = Store(options(Path(sys.argv[1]), remote_url=sys.argv[2]), [FORMAT])
before_first("write", store, lambda: os.kill(os.getpid(), 9))
put(store.shelf("ns", FORMAT), KEYS)
store.flush(60)
"""


@with_remotes("file", "s3")
def test_pages_queued_at_a_crash_are_sent_when_they_are_next_used(remote, new_host):
    tier = new_host(None)
    arguments = [str(tier.options.host_path), remote.url, *sys.path]
    assert subprocess.run([sys.executable, "-c", CRASHING_SERVER, *arguments]).returncode == -9
    assert not remote.names()
    shelf = new_host(remote, beside=tier).shelf("ns", FORMAT)
    assert restore(shelf, KEYS)[0] == TierCounts(host=60)
    assert shelf.store.flush(60)
    assert held_pages(shelf, KEYS) == 60
