"""Two real servers with separate local tiers, at TP 1 and TP 2, and one remote between them."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support import hits, stores
from tests.support.logs import wait_until
from tests.support.remotes import loopback_library, open_remote, with_remotes
from tests.support.remotes.minio import CLIENT_ENV
from ucm.store import PageFormat, Store, StoreOptions

PAGES = 12  # of one prompt
TOKEN_BYTES = 2048
PAGE_BYTES = 16 * TOKEN_BYTES
CAP = 16 << 20

# While the flag file exists, the agent is stopped before a read, as a dead mount would stop it.
PREPARE = """
import os, signal, sys
from ucm.store.remote.supervisor import AgentSupervisor

call = AgentSupervisor.call

def stalling_call(supervisor, method, *arguments):
    if method.__name__ == "read" and os.path.exists(FLAG) and supervisor.agent_pid:
        os.kill(supervisor.agent_pid, signal.SIGSTOP)
    return call(supervisor, method, *arguments)

patch(AgentSupervisor, "call", stalling_call)
patch(sys, "path", sys.path + PATHS)
"""


@pytest.fixture
def fleet(request, tp1, tp2, tmp_path):
    flag = tmp_path / "stall"
    with open_remote(getattr(request, "param", "file"), CAP) as remote:
        env = CLIENT_ENV | {
            "UCM_REMOTE_URL": remote.url,
            "UCM_SECRET": stores.SECRET,
            "UCM_REMOTE_SIZE": CAP,
            "UCM_STAGE_TIMEOUT_MS": 2000,
            "UCM_STALL_TIMEOUT_MS": 4000,
            "UCM_PROBE_INTERVAL_MS": 100,
            "LD_PRELOAD": loopback_library(),
        }
        for server in (tp1, tp2):
            server.inject(PREPARE, FLAG=flag, PATHS=getattr(remote, "import_paths", []))
            server.reopen(**env)
        fleet = SimpleNamespace(remote=remote, one=tp1, two=tp2, flag=flag)
        publish(fleet, tp2)  # by then it has connected
        yield fleet
        for server in (tp1, tp2):
            server.reset()


def outages(server):
    """How often a rank switched the tier off, and how often on again."""
    text = server.log.text
    return text.count(" is off: "), text.count(" is back on")


def wait_until_on(fleet):
    for server in (fleet.one, fleet.two):
        wait_until(lambda server=server: len(set(outages(server))) == 1, server.log.tail)


def wait_for_upload(fleet, server, pages_before):
    def names():
        return {name for name in fleet.remote.names() if name[:32] not in pages_before}

    def has_arrived():
        if fleet.remote.url.startswith("s3:"):  # its objects hold many pages each
            return sum(len(fleet.remote.get(name)) for name in names()) > PAGES * PAGE_BYTES
        return len(names()) >= PAGES * 4

    wait_until(has_arrived, "the upload")
    wait_until(lambda: hits.pinned_pages(server) == 0, "the end of the upload")
    return names()


def publish(fleet, server):
    """A new prompt that `server` has computed and the remote holds, and its objects' names."""
    before = fleet.remote.pages()
    ids, expected = hits.store(server)
    return ids, expected, wait_for_upload(fleet, server, before)


def assert_shared(fleet):
    ids, expected, _ = publish(fleet, fleet.one)
    hits.assert_restored(fleet.two, fleet.two.generate(ids), expected, "remote")


def assert_recomputed(reply, expected):
    assert (reply.output_ids, reply.cached_tokens) == (expected.output_ids, 0)


@contextlib.contextmanager
def reads_stalled(fleet):
    if fleet.remote.processes:
        with fleet.remote.stalled(fleet.remote.processes[-1]):
            yield
    else:
        fleet.flag.touch()
        yield
        fleet.flag.unlink()


@with_remotes("mooncake", "s3", "redis", fixture="fleet")
def test_pages_cross_hosts_and_tp_sizes_and_are_local_afterwards(fleet):
    def read(name):
        return hits.metric(fleet.two, f"ucm:{name}", tier="remote")

    for writer, reader in ((fleet.one, fleet.two), (fleet.two, fleet.one)):
        ids, expected, _ = publish(fleet, writer)
        hits.assert_restored(reader, reader.generate(ids), expected, "remote")
        reader.flush()
        hits.assert_restored(reader, reader.generate(ids), expected, "host")
    wait_until(lambda: read("tier_healthy") == 1 and read("tier_capacity_bytes") == CAP, "metrics")


@with_remotes("s3", fixture="fleet")
def test_a_hit_goes_on_from_the_device_in_the_middle_of_a_pack(fleet):
    ids, expected, _ = publish(fleet, fleet.one)
    fleet.two.generate(ids[: 4 * 16 + 1], 1)
    reply = fleet.two.generate(ids)
    [load, *_] = fleet.two.log.wait("CacheLoad", request_id=reply.rid)
    assert (reply.output_ids, load["remote_tokens"]) == (expected.output_ids, (PAGES - 4) * 16)


@with_remotes("redis", fixture="fleet")
def test_serving_goes_on_while_the_remote_is_stalled_killed_and_restarted(fleet):
    server = fleet.two
    (ids, expected, _), (later_ids, later, _) = (publish(fleet, fleet.one) for _ in range(2))
    with reads_stalled(fleet), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.generate, ids)
        server.generate(later_ids[:10], 1)
        assert_recomputed(waiting.result(), expected)
        wait_until(lambda: outages(server)[0] >= 2, "both ranks to give up")
    wait_until_on(fleet)
    assert_shared(fleet)

    before = fleet.remote.pages()
    fleet.remote.stop()
    assert_recomputed(server.generate(later_ids), later)
    ids, expected = hits.store(fleet.one)
    wait_until(lambda: len(set(outages(fleet.one))) == 2, "the other host to notice")
    fleet.remote.start()
    wait_until_on(fleet)
    wait_for_upload(fleet, fleet.one, before)
    hits.assert_restored(server, server.generate(ids), expected, "remote")


def test_a_stall_costs_the_deadline_and_holds_up_no_other_request(fleet):
    server = fleet.two
    ids, expected, _ = publish(fleet, fleet.one)
    with reads_stalled(fleet), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.generate, ids)
        wait_until(lambda: hits.pinned_pages(server) > 0, "the read")
        other = server.generate(ids[:10], 1)
        assert_recomputed(waiting.result(), expected)
        rids = [event["request_id"] for event in server.log.events("CacheMatch")]
        assert rids[-2:] == [other.rid, waiting.result().rid]
        assert server.log.wait("CacheStage", request_id=rids[-1])[0]["reason"] == "timeout"


def test_metrics_and_status_cover_the_remote(fleet):
    def read(name):
        return hits.metric(fleet.two, f"ucm:{name}", tier="remote")

    read_bytes, tokens = read("tier_read_bytes_total"), read("load_tokens_total")
    assert_shared(fleet)
    loaded = sum(load["remote_tokens"] for load in fleet.two.log.events("CacheLoad", tp_rank=0))
    wait_until(lambda: read("tier_read_bytes_total") == read_bytes + loaded * TOKEN_BYTES, "counts")
    assert read("load_tokens_total") == tokens + loaded
    env = os.environ | fleet.one.folders.env | {"UCM_REMOTE_URL": fleet.remote.url}
    env["UCM_SECRET"] = stores.SECRET
    argv = [sys.executable, "-m", "ucm", "status", "--json"]
    found = json.loads(subprocess.run(argv, env=env, capture_output=True, check=True).stdout)
    assert found["remote"]["reachable"]
    assert found["remote"]["objects"] == len(fleet.remote.names()) > 0


@with_remotes("file", fixture="fleet")
def test_spoiled_bytes_are_recomputed_and_replaced(fleet):
    ids, expected, names = publish(fleet, fleet.one)
    fleet.remote.spoil(names)
    reply = fleet.two.generate(ids)
    assert_recomputed(reply, expected)
    assert fleet.two.log.wait("CacheStage", request_id=reply.rid)[0]["reason"] == "corrupt"
    wait_until(lambda: fleet.remote.names() >= names, "the replacements")
    clear = [sys.executable, "-m", "ucm", "clear", "--yes"]
    subprocess.run(clear, env=os.environ | fleet.one.folders.env, check=True)
    hits.assert_restored(fleet.one, fleet.one.generate(ids), expected, "remote")


@pytest.mark.long
def test_a_full_remote_fails_no_request(fleet, folders):
    ids, expected, _ = publish(fleet, fleet.one)
    fmt = PageFormat("filler", 64 << 10)
    options = StoreOptions(
        folders.host, 4 * CAP, remote_url=fleet.remote.url, remote_size=CAP, secret=stores.SECRET
    )
    with Store(options, [fmt]) as filler:
        stores.put(filler.shelf("filler", fmt), stores.chain("filler", 2 * CAP // fmt.part_bytes))
        later = [hits.store(fleet.one) for _ in range(2)]
        assert filler.flush(60)
    assert len(fleet.remote.names()) < 2 * CAP // fmt.part_bytes
    for prompt, right in [(ids, expected), *later]:
        assert fleet.two.generate(prompt).output_ids == right.output_ids
    assert outages(fleet.one) == outages(fleet.two) == (0, 0)
