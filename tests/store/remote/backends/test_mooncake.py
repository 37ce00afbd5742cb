"""Mooncake, where it behaves unlike other storage."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest

from tests.support.remotes import Mooncake, open_remote
from tests.support.remotes.base import free_port, wait_for_port
from tests.support.remotes.hosts import (
    KEYS,
    is_healthy,
    object_names,
    publish,
    record_calls,
    stage_all,
)
from tests.support.stores import FORMAT, MIB, chain, eventually, put, restore
from ucm.store import Label, Need, PageFormat, StoreError, TierCounts
from ucm.store.labels import Selection
from ucm.store.remote import admin, probe
from ucm.store.remote.backends import Backend


def test_the_test_cluster_and_its_client_listen_on_loopback_only(mooncake, new_host):
    store = new_host(mooncake)
    assert store.remote.supervisor.wait_connected(60)
    for pid in (mooncake.master.pid, mooncake.node.pid, store.remote.supervisor.agent_pid):
        sockets = psutil.Process(pid).net_connections()
        hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1"}


CLIENT = """
import os, socket, sys, psutil
from tests.support.remotes.client import Client
client = Client(sys.argv[1])
for each in psutil.Process().net_connections():
    if each.status == psutil.CONN_LISTEN:
        sock = socket.socket(fileno=os.dup(each.fd))
        print("device", sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16), flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(
    ("protocol", "variables"), [("tcp", {}), ("rdma", {}), ("rdma", {"MC_FORCE_TCP": "1"})]
)
def test_a_client_on_tcp_does_not_offer_the_ram_tier_to_the_network(mooncake, protocol, variables):
    if protocol == "rdma" and not variables and os.path.exists("/dev/infiniband"):
        pytest.skip("with an RDMA card, Mooncake does not fall back to TCP")
    argv = [sys.executable, "-c", CLIENT, f"{mooncake.url}&protocol={protocol}"]
    lines = subprocess.check_output(argv, env=os.environ | variables, text=True).splitlines()
    assert {line for line in lines if line.startswith("device")} == {r"device b'lo\x00'"}


def test_32k_tokens_take_few_calls_in_a_row(mooncake, new_host):
    """Each call begins with a round trip, and two reads run at once."""
    fmt, keys = PageFormat("kv", 1000, parts=8), chain("a", 512)
    writer, store = (new_host(mooncake, [fmt], host_size=64 * MIB) for _ in range(2))
    publish(writer, keys, fmt)
    calls = record_calls(store)
    assert stage_all(store, keys, [Need(store.shelf("ns", fmt))]) == (512, 512, "")
    assert Counter(method for method, *_ in calls) == {"has": 2, "read": 8}


def test_thousands_of_pages_are_dated_at_once(mooncake, new_host):
    """The client queues only so many transfers, and a page without a date counts as expired."""
    fmt, keys = PageFormat("kv", 100), chain("a", 4000)
    store = new_host(mooncake, [fmt], host_size=64 * MIB)
    shelf = publish(store, keys, fmt)
    assert all(
        store.remote.supervisor.call(Backend.touch, object_names(shelf, keys), fmt.stored_bytes)
    )
    assert admin.clear(store.options, Selection(older_than_s=3600)).objects == 0


def test_a_dead_storage_node_costs_only_its_own_keys(new_host):
    with open_remote("mooncake", flags=["--client_ttl=600"]) as cluster:
        writer, store = new_host(cluster), new_host(cluster)
        publish(writer, chain("safe", 5))
        doomed = cluster.add_node()
        publish(writer)
        assert store.remote.supervisor.wait_connected(60)
        doomed.kill(), doomed.wait()
        shelf = store.shelf("ns", FORMAT)
        tiers, staging = restore(shelf, KEYS)
        assert (tiers.remote < 60, staging.reason, is_healthy(store)) == (True, "io_error", True)
        assert len(cluster.pages()) == 65
        assert restore(shelf, chain("safe", 5))[0] == TierCounts(remote=5)


def test_replicas_on_disk_are_read(new_host, tmp_path):
    fmt = PageFormat("kv", 256 << 10)
    flags = [f"--root_fs_dir={tmp_path}", "--default_kv_lease_ttl=100"]
    with open_remote("mooncake", 16 * MIB, flags=flags) as cluster:
        writer, store = (new_host(cluster, [fmt], host_size=64 * MIB) for _ in range(2))
        first = chain(0, 8)
        for number in range(16):
            publish(writer, chain(number, 8), fmt)
        eventually(lambda: restore(store.shelf("ns", fmt), first)[0].remote == 8)
        assert len(cluster.pages()) > 64
        assert store.stats()["remote"].errors == 0


HALF_WRITER = """
import os, sys
from mooncake.store import MooncakeDistributedStore
client = MooncakeDistributedStore()
assert client.setup("127.0.0.1", "P2PHANDSHAKE", 0, 1 << 20, "tcp", "", sys.argv[1]) == 0
assert client.batch_put_session_start([sys.argv[2]], [int(sys.argv[3])]) == [0]
os._exit(0)
"""


def test_a_key_that_a_killed_writer_began_is_sent_again_later(new_host):
    with open_remote("mooncake", flags=["--put_start_discard_timeout_sec=2"]) as cluster:
        store = new_host(cluster)
        assert store.remote.supervisor.wait_connected(60)
        key = "ucm-v1/" + object_names(store.shelf("ns", FORMAT), KEYS)[10]
        arguments = [cluster.address, key, str(FORMAT.stored_bytes)]
        subprocess.run([sys.executable, "-c", HALF_WRITER, *arguments], check=True)
        publish(store)
        assert restore(new_host(cluster).shelf("ns", FORMAT), KEYS)[0] == TierCounts(remote=60)


def test_an_old_client_is_refused(mooncake, tmp_path, monkeypatch):
    (installed := tmp_path / "mooncake_transfer_engine-0.3.12.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: mooncake-transfer-engine\nVersion: 0.3.12\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(StoreError, match=r"0\.3\.12 runs out of ports.*>=0\.3\.13"):
        probe(mooncake.url)


def test_without_the_http_port_tenants_can_be_cleared_and_ages_are_refused(mooncake, new_host):
    url = mooncake.url.partition("?")[0]
    store = new_host(None, remote_url=url)
    publish(store, label=Label(7))
    assert admin.clear(store.options, Selection(tenant=7)).objects == 120
    left = mooncake.keys()
    assert {key.partition("/")[0] for key in left} == {"ucm-v1-records"}
    with pytest.raises(StoreError, match="metrics_port"):
        admin.clear(store.options, Selection(older_than_s=60))
    with pytest.raises(StoreError, match="metrics_port"):
        new_host(None, remote_url=url, ttl_s=60)


@pytest.mark.long
def test_a_failover_of_the_master_is_followed(new_host, tmp_path):
    if not (etcd := shutil.which("etcd")):
        pytest.skip("etcd is not installed")
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    argv = [etcd, f"--data-dir={tmp_path}/etcd", f"--initial-cluster=default={peers}"]
    argv += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    argv += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
    member = clients.removeprefix("http://")
    cluster = Mooncake(flags=["--enable_ha", f"--etcd_endpoints={member}"])
    cluster.address = f"etcd://{member}"
    with (
        subprocess.Popen(argv, stderr=subprocess.DEVNULL) as server,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(server.kill)
        wait_for_port(server, int(member.partition(":")[2]))
        stack.enter_context(cluster)
        url = f"mooncake://127.0.0.1:{cluster.port}?failover={cluster.address}"
        store = new_host(None, remote_url=url)
        publish(store, chain("before", 5))
        cluster.add_master(free_port(), free_port())
        cluster.master.kill()
        other = new_host(None, remote_url=url)

        def is_shared():
            keys = chain(time.time(), 2)
            put(store.shelf("ns", FORMAT), keys)
            return store.flush(5) and restore(other.shelf("ns", FORMAT), keys)[0].remote == 2

        eventually(is_shared, 120)
