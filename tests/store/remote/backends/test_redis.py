"""Redis and Valkey: passwords, TLS, clusters, fail-overs, and the other programs on a server."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.support.remotes import open_remote
from tests.support.remotes.client import SIZE, Client, new_names
from tests.support.remotes.hosts import KEYS, is_healthy, publish
from tests.support.remotes.relay import Relay
from tests.support.stores import FORMAT, MIB, chain, eventually, put, restore
from ucm.store import Label, StoreError, TierCounts
from ucm.store.labels import Selection
from ucm.store.remote import admin, probe
from ucm.store.remote.backends import Read, RemoteError, terms
from ucm.store.remote.backends.redis import link

FLAVORS = ["redis", pytest.param("valkey", marks=pytest.mark.long)]
ACL = "~ucm-* +@read +@write +@connection -@dangerous +info +eval +cluster|slots"


@pytest.mark.parametrize("flavor", FLAVORS)
def test_a_cluster_over_tls_shares_follows_moved_keys_and_clears(new_host, flavor):
    with open_remote("redis", nodes=2, tls=True, flavor=flavor) as cluster:
        store, label = new_host(cluster), Label(7)
        assert store.remote.supervisor.wait_connected(60)
        publish(new_host(cluster), label=label)
        source, target = cluster.clients
        assert source.dbsize() and target.dbsize()

        key = source.keys()[0]
        slot = source.execute_command("CLUSTER", "KEYSLOT", key)
        moving = source.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 100)
        values = {each: source.getdel(each) for each in moving}
        for client in (target, source):
            new_owner = target.execute_command("CLUSTER", "MYID")
            client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", new_owner)
        for each, value in values.items():
            target.set(each, value, ex=600)

        assert restore(store.shelf("ns", FORMAT), KEYS, label=label)[0] == TierCounts(remote=60)
        assert store.stats()["remote"].errors == 0
        assert probe(cluster.url, timeout_s=30).objects == 120 + 1  # the key of the records
        assert "certificate verify failed" in probe(cluster.url.partition("?")[0]).error
        assert admin.clear(store.options, Selection(tenant=7)) == (120, 0)
        assert not cluster.names()


def test_a_server_that_does_not_evict_refuses_and_is_still_read(new_host, capsys):
    with open_remote("redis", 4 * MIB, flags=["--maxmemory-policy", "noeviction"]) as server:
        store = new_host(server)
        shelf = publish(store, chain("first", 5))
        for number in range(5):
            put(shelf, chain(number, 50))
            assert store.flush(60)
        assert is_healthy(store) and store.stats()["remote"].dropped_writes > 0
        assert "maxmemory" in capsys.readouterr().out
        assert restore(new_host(server).shelf("ns", FORMAT), chain("first", 5))[0].remote == 5


def test_a_wrong_password_is_named_and_no_password_is_shown(new_host, capsys):
    with open_remote("redis") as server:
        assert "needs a password" in probe(f"redis://127.0.0.1:{server.port}").error
        wrong = f"redis://:word@127.0.0.1:{server.port}"
        assert probe(wrong).error == "the server refuses the password or the user name"
        store = new_host(server)
        publish(store)
        agent = psutil.Process(store.remote.supervisor.agent_pid)
        shown = [
            capsys.readouterr().out,
            *agent.cmdline(),
            repr(store.remote.url),
            repr(store.options),
        ]
        env = os.environ | {"UCM_REMOTE_URL": server.url, "UCM_DISK_SIZE": "0"}
        env |= {"UCM_HOST_PATH": str(store.options.host_path), "UCM_HOST_SIZE": "8MiB"}
        for command in ("config", "status"):
            argv = [sys.executable, "-m", "ucm", command, "--json"]
            shown.append(subprocess.check_output(argv, env=env, text=True))
        assert json.loads(shown[-1])["remote"]["reachable"]
        assert not [text for text in shown if "word@" in text or "%2Fword" in text]


@pytest.mark.parametrize("flavor", FLAVORS)
@pytest.mark.parametrize("database", [0, 3])
def test_beside_other_keys_it_writes_only_under_a_cap_that_was_given(flavor, database, clock):
    with open_remote("redis", 8 * MIB, flavor=flavor) as server:
        [other], alone = server.clients, Client(server.url)
        [name] = alone.fill(1)
        other.execute_command("SELECT", database)
        other.mset({f"session:{number}": "x" for number in range(20_000)})
        clock.advance(terms.REREAD_S)
        for client in (alone, Client(server.url), Client(server.url, cap=8 * MIB)):
            written = client.put(new_names(1)[0])
            assert written.refused and "other programs' keys: set UCM_REMOTE_SIZE" in written.reason
            assert client.backend.usage().refusal == written.reason
            assert client.get(name) == Read.DONE

        assert len(Client(server.url, cap=2 * MIB).fill(400, batch=2)) == 400
        assert len(Client(server.url).fill(200, batch=2)) == 200  # the cap is the fleet's
        assert other.info()["evicted_keys"] == 0
        other.execute_command("SELECT", 0)
        assert MIB < sum(map(other.memory_usage, other.keys("ucm-*"))) < 2 * MIB


def test_without_maxmemory_it_only_reads_until_there_is_a_limit(clock):
    with open_remote("redis", flags=["--maxmemory", "0"]) as server:
        client = Client(f"{server.url}/2")
        assert "set maxmemory, or set UCM_REMOTE_SIZE" in client.put(new_names(1)[0]).reason
        assert server.clients[0].info("keyspace") == {}
        server.clients[0].config_set("maxmemory", 8 * MIB)
        clock.advance(terms.REREAD_S)
        [name] = client.fill(1)
        assert client.get(name) == Read.DONE


def test_a_cap_holds_against_large_batches_of_small_objects():
    with open_remote("redis") as server:
        assert len(Client(server.url, cap=2000 * 1024).fill(4500, size=768, batch=500)) == 4500
        assert 1400 < len(server.names()) <= 2000


def test_a_cap_covers_what_was_there_before_it_on_every_node():
    with open_remote("redis", nodes=2) as cluster:
        Client(cluster.url).fill(100, batch=10)
        client = Client(cluster.url, cap=40 * SIZE)
        assert len(client.fill(2)) == 2
        assert 20 < len(cluster.names()) == client.backend.usage().objects <= 40
        assert client.backend.delete(list(cluster.names())) == 0
        assert [key for each in cluster.clients for key in each.keys("*")] == [b"ucm-v1-records"]


@pytest.mark.parametrize("flavor", FLAVORS)
@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.long)])
def test_the_manuals_acl_is_enough_and_a_cap_needs_no_info(flavor, nodes):
    with open_remote("redis", flavor=flavor, nodes=nodes) as server:
        for each in server.clients:
            each.execute_command("ACL", "SETUSER", "ucm", "on", ">word", *ACL.split())
            each.execute_command("ACL", "SETUSER", "app", "on", ">word", *ACL.split(), "-info")
        url = f"redis://%s:word@127.0.0.1:{server.port}"
        assert len(Client(url % "ucm").fill(2)) == 2
        assert "allow INFO" in Client(url % "app").put(new_names(1)[0]).reason
        for user in ("app", "ucm"):
            client = Client(url % user, cap=16 * SIZE, ttl_s=600)
            names = client.fill(20)
            assert len(names) == 20 and len(server.names()) < 16
            assert client.get(names[-1]) == Read.DONE
            assert client.backend.touch(names[-1:], SIZE) == client.backend.has([names[-1:]]) == [1]
            assert client.backend.delete(names) == 0


@pytest.mark.parametrize("flavor", FLAVORS)
def test_a_server_that_another_program_keeps_full_can_be_cleared(new_host, flavor):
    with open_remote("redis", flavor=flavor, flags=["--maxmemory-policy", "noeviction"]) as server:
        with new_host(server) as store:
            publish(store, label=Label(7))
        server.clients[0].config_set("maxmemory", 1)
        Client(server.url).backend.save_record("new", b"it fits")
        assert admin.clear(store.options, Selection(tenant=7)).objects > 0
        assert not server.names()


def test_ages_are_known_without_the_ttl_or_else_clearing_by_age_is_refused(new_host):
    with open_remote("redis") as server:
        with new_host(server, ttl_s=86400) as store:
            publish(store)
        names, [client] = server.names(), server.clients
        server.age(3600)
        command = dataclasses.replace(store.options, ttl_s=None)
        assert admin.clear(command, Selection(older_than_s=7200)).objects == 0
        client.delete(*client.keys("ucm-v1-life/*"))  # as the second release stored them
        with pytest.raises(StoreError, match="cannot tell when"):
            admin.clear(command, Selection(older_than_s=7200))
        assert admin.clear(store.options, Selection(older_than_s=7200)).objects == 0
        assert admin.clear(store.options, Selection(older_than_s=1800)).objects == len(names)


def test_a_name_that_now_leads_to_the_new_primary_is_followed(monkeypatch):
    monkeypatch.setattr(link, "_REOPEN_S", 0)
    with open_remote("redis") as server, Relay(server.port) as name:
        client = Client(name.in_front_of(server))
        [before] = client.fill(1)
        assert client.get(before) == Read.DONE
        port, replica = server.add_replica(0)
        replica.replicaof("no", "one"), server.clients[0].replicaof("127.0.0.1", port)
        eventually(lambda: server.clients[0].info()["master_link_status"] == "up")
        assert client.get(before) == Read.DONE
        assert "read only replica" in client.put(new_names(1)[0]).reason
        name.target_port = port
        assert len(client.fill(3)) == 3
        assert len(replica.keys("ucm-v1/*")) == 4


def test_a_cluster_is_found_again_after_the_node_in_the_url_has_died():
    with open_remote("redis", nodes=2) as cluster:
        _, replica = cluster.add_replica(0)
        first = Client(cluster.url)
        names = first.fill(16)
        eventually(lambda: replica.dbsize() == cluster.clients[0].dbsize())
        eventually(lambda: b"slave" in cluster.clients[1].execute_command("CLUSTER", "NODES"))
        cluster.processes[0].kill(), cluster.processes[0].wait()
        replica.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")

        def is_back():
            with contextlib.suppress(RemoteError):
                client = Client(cluster.url, anchor=first.anchor)
                return {*map(client.get, names)} == {Read.DONE} and len(client.fill(16)) == 16

        eventually(is_back)
