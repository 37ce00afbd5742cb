"""What many pages in one object cost on S3, and that they are still shared page by page."""

import random

import pytest

from tests.support.remotes import open_remote
from tests.support.remotes.hosts import publish
from tests.support.remotes.relay import Relay
from tests.support.stores import MIB, assert_content, chain, put, restore
from ucm.store import Label, Need, PageFormat, Query, TierCounts, admin

TINY = PageFormat("kv", 500, parts=2)
ANN = Label(7)


@pytest.fixture
def s3():
    with open_remote("s3") as remote, Relay(remote.port) as remote.relay:
        remote.url = remote.relay.in_front_of(remote)
        yield remote


def requests_for_pages(s3):
    """Since the last call. Those for records go on whether or not there are pages."""
    requests, s3.relay.requests = s3.relay.requests, []
    return [method for method, path in requests if "/ucm-v1/" in path]


def hit_behind(shelf, keys, on_device):
    """How many pages hit for a request of which the device has the first few."""
    query = Query(keys[on_device:], [Need(shelf)], ANN, on_device, keys[:on_device])
    with shelf.store.fetch(query, len(query.keys), 60) as staging:
        staging.wait()
        with shelf.store.lookup(query.keys, query.needs) as hit:
            assert_content(shelf, query.keys, hit.offsets(shelf))
            return hit.pages


@pytest.mark.parametrize("page_tokens", [16, pytest.param(64, marks=pytest.mark.long)])
def test_32k_tokens_take_at_most_40_requests(s3, new_host, page_tokens):
    fmt, keys = PageFormat("kv", 256 * page_tokens, parts=2), chain("a", 32768 // page_tokens)
    writer, reader = (new_host(s3, [fmt], host_size=64 * MIB) for _ in range(2))
    shelf, step = writer.shelf("ns", fmt), 2048 // page_tokens
    s3.stop()  # so that all the chunks of the prefill are queued, however slow this machine is
    for at in range(0, len(keys), step):
        put(shelf, keys[at : at + step], keys[at - 1] if at else None)
    s3.start()
    publish(writer, keys[:1], fmt)
    assert 0 < len(requests_for_pages(s3)) <= 40
    assert reader.remote.supervisor.health.is_on or publish(reader, chain("b", 1), fmt)
    assert restore(reader.shelf("ns", fmt), keys)[0] == TierCounts(remote=len(keys))
    assert reader.flush(60)
    assert 0 < len(requests_for_pages(s3)) <= 40


def test_a_miss_is_one_round_trip_in_every_turn(s3, new_host):
    store, keys = new_host(s3, [TINY]), chain("a", 120)
    shelf = store.shelf("ns", TINY)
    assert hit_behind(shelf, keys[:10], 0) == 0
    assert requests_for_pages(s3) == ["GET"]
    for prompt_end in range(10, 110, 20):
        for start in (prompt_end - 10, prompt_end):  # the prompt, and then the answer
            put(shelf, keys[start : start + 10], keys[start - 1] if start else None, label=ANN)
            assert store.flush(60)
        requests_for_pages(s3)
        assert hit_behind(shelf, keys[: prompt_end + 20], prompt_end + 10) == 0
        assert len(requests_for_pages(s3)) <= 4  # as many as one round asks at once


def test_prefixes_that_grow_and_branch_are_shared_exactly_from_any_page_on(s3, new_host):
    rng, prompts, stored = random.Random(0), [[]], set()
    *writers, reader = (new_host(s3, [TINY], host_size=64 * MIB) for _ in range(3))
    writers[0].remote.link.write_bytes = 100_000  # as on a host with little RAM

    def branch(name):
        base = rng.choice(prompts)
        shared = rng.choice([len(base), rng.randint(0, len(base))])
        return base[:shared] + chain(name, rng.choice([1, 7, 60, 700]))

    for number in range(25):
        prompts.append(keys := branch(number))
        # A host that computes a prefix again sends all of it.
        start = rng.choice([0, sum(key in stored for key in keys)])
        store = rng.choice(writers)
        put(store.shelf("ns", TINY), keys[start:], keys[start - 1] if start else None, label=ANN)
        assert store.flush(60)
        stored.update(keys)
        keys = branch("asked")
        shared = sum(key in stored for key in keys)
        on_device = rng.choice([0, rng.randint(0, shared)])
        assert hit_behind(reader.shelf("ns", TINY), keys, on_device) == shared - on_device
        assert reader.flush(60)
        admin.clear(reader.options, ["host"], "ns")
    written_bytes = sum(store.stats()["remote"].written_bytes for store in writers)
    assert written_bytes < 1.01 * len(stored) * TINY.parts * TINY.part_bytes
