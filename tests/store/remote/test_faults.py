"""Faults of the agent and of single objects, which are handled above the backends."""

import errno
import subprocess
import sys

import psutil
import pytest

from tests.support.remotes.hosts import (
    KEYS,
    before_first,
    is_healthy,
    object_names,
    publish,
    with_fault_in_agent,
)
from tests.support.stores import FORMAT, chain, eventually, put, restore
from ucm.store import Need, PageFormat, TierCounts
from ucm.store.journal import Entries
from ucm.store.remote import admin
from ucm.store.remote.deletions import Deletions
from ucm.store.remote.records import Records


def test_an_object_evicted_after_the_question_shortens_the_hit(folder, new_host):
    names = object_names(publish(new_host(folder)), KEYS)
    store = new_host(folder)
    before_first("read", store, folder.files()[names[70]].unlink)
    tiers, staging = restore(store.shelf("ns", FORMAT), KEYS)
    assert (tiers.remote, staging.reason, store.stats()["remote"].errors) == (35, "evicted", 0)


def test_a_wiped_folder_is_set_up_again(folder, new_host):
    store = new_host(folder)
    publish(store)
    folder.stop()
    folder.start()
    shelf = publish(store, chain("b", 5))
    assert folder.names() == set(object_names(shelf, chain("b", 5)))


FAILING_RENAME = """
import os, pathlib
rename, left = os.rename, pathlib.Path({counter!r})

def failing(source, target):
    if str(target).endswith(".kv") and (count := int(left.read_text())):
        left.write_text(str(count - 1))
        raise OSError({code}, "injected")
    rename(source, target)

os.rename = failing
"""


@pytest.mark.parametrize(
    ("code", "failures", "outages"), [(errno.EIO, 2, 0), (errno.EIO, 3, 1), (errno.EINVAL, 1, 1)]
)
def test_only_a_lasting_error_ends_the_agent(
    folder, new_host, tmp_path, monkeypatch, capsys, code, failures, outages
):
    counter = tmp_path / "failures"
    counter.write_text(str(failures))
    with_fault_in_agent(
        monkeypatch, tmp_path, FAILING_RENAME.format(counter=str(counter), code=code)
    )
    fmt = PageFormat("kv", 100)
    store = new_host(folder, [fmt])
    assert store.remote.supervisor.wait_connected(60)
    first_agent = store.remote.supervisor.agent_pid
    put(store.shelf("ns", fmt), KEYS[:1])
    eventually(lambda: store.flush(1))
    assert (len(folder.names()), counter.read_text()) == (1, "0")
    assert capsys.readouterr().out.count(" is off: ") == outages
    assert (store.remote.supervisor.agent_pid == first_agent) == (outages == 0)


def test_many_abandoned_requests_leave_nothing_behind(folder, new_host):
    publish(new_host(folder))
    store = new_host(folder)
    shelf, process = store.shelf("ns", FORMAT), psutil.Process()
    restore(shelf, KEYS[:1])
    threads, files = process.num_threads(), process.num_fds()
    for _ in range(1000):
        with store.stage(KEYS, [Need(shelf)], 60) as staging:
            staging.done()
    assert sum(restore(shelf, KEYS)[0]) == 60
    assert (process.num_threads(), process.num_fds()) <= (threads, files)


ORPHANER = """
import os, signal, sys
from pathlib import Path
from ucm.store import PageFormat, Store, StoreOptions
options = StoreOptions(Path(sys.argv[1]), 8 << 20, remote_url=sys.argv[2], secret="none")
store = Store(options, [PageFormat("", 1)])
store.remote.supervisor.wait_connected(60)
os.kill(store.remote.supervisor.agent_pid, signal.SIGSTOP)
print(store.remote.supervisor.agent_pid, flush=True)
sys.stdin.read()
"""


def test_even_a_stuck_agent_dies_with_its_server(folder, host):
    argv = [sys.executable, "-c", ORPHANER, str(host), folder.url]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        agent = psutil.Process(int(server.stdout.readline()))
        server.kill()

    def is_dead():
        try:
            return agent.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(is_dead)


FAILING_OPEN = """
import os
real_open = os.open

def failing(path, *arguments, **options):
    if str(path).endswith(".kv"):
        raise OSError({code}, "injected")
    return real_open(path, *arguments, **options)

os.open = failing
"""


@pytest.mark.parametrize("code", [errno.EIO, errno.EMFILE, errno.ENOMEM, errno.EACCES])
def test_one_hosts_read_error_deletes_nothing(folder, new_host, tmp_path, monkeypatch, code):
    publish(new_host(folder))
    with_fault_in_agent(monkeypatch, tmp_path, FAILING_OPEN.format(code=code))
    store = new_host(folder)
    tiers, staging = restore(store.shelf("ns", FORMAT), KEYS)
    assert (tiers, staging.reason, is_healthy(store)) == (TierCounts(), "io_error", True)
    publish(store)
    assert store.stats()["remote"].written_bytes == 0
    assert len(folder.names()) == 120


def test_slow_or_failing_upkeep_harms_nothing(folder, new_host, tmp_path, monkeypatch):
    source = f"""if True:
        import pathlib, time
        from ucm.store.remote.backends.file import FileBackend

        def usage(self):
            time.sleep(1.5)
            pathlib.Path({str(tmp_path)!r}, "failed").touch()
            raise TimeoutError

        FileBackend.usage = usage
    """
    with_fault_in_agent(monkeypatch, tmp_path, source)
    store = new_host(folder, stall_timeout_s=1.0)
    eventually((tmp_path / "failed").exists)
    publish(store)
    assert store.stats()["remote"].errors == 0


READING_SERVER = """
import sys
from pathlib import Path
from tests.support.remotes.hosts import KEYS, before_first
from tests.support.stores import FORMAT, options
from ucm.store import Need, Store

store = Store(options(Path(sys.argv[1]), remote_url=sys.argv[2], stall_timeout_s=600), [FORMAT])
pid = lambda: store.remote.supervisor.agent_pid
before_first("read", store, lambda: (print(pid(), flush=True), sys.stdin.read()))
store.stage(KEYS, [Need(store.shelf("ns", FORMAT))], 600).wait()
"""
# In the place of an agent that the kernel cannot end, because a read holds it.
UNDYING = """
import time
from ucm.store.remote import agent_main
agent_main._PR_SET_PDEATHSIG = 0
agent_main.os._exit = lambda code: time.sleep(600)
"""


def test_slots_stay_owned_while_the_agent_of_a_killed_server_lives(folder, new_host, tmp_path):
    publish(new_host(folder))
    survivor = new_host(None)
    (tmp_path / "fault.py").write_text(UNDYING)
    program = f"""if True:
        import sys
        from ucm.store.remote import agent
        sys.path.append({str(tmp_path)!r})
        agent._PROGRAM = "import fault; " + agent._PROGRAM
    \n{READING_SERVER}"""
    argv = [sys.executable, "-c", program, str(survivor.options.host_path), folder.url]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        agent = psutil.Process(int(server.stdout.readline()))
        server.kill()
    try:
        # Joining the tier sweeps up after every owner that is gone.
        new_host(None, beside=survivor)
        assert survivor.stats()["host"].pinned_pages > 0
    finally:
        agent.kill()
    eventually(lambda: survivor.stats()["host"].pinned_pages == 0)


def test_an_unforeseen_error_at_the_first_connection_only_switches_the_tier_off(
    folder, new_host, monkeypatch
):
    monkeypatch.setattr(Records, "join_fleet", lambda records: int("a fault"))
    store = new_host(folder)
    assert not store.remote.supervisor.wait_connected(60) and not store.remote.healthy


def test_an_old_clear_of_everything_erases_nothing_in_a_remote_that_never_heard_of_it(
    folder, new_host
):
    """As when a host moves to another fleet, or a fleet to its first secret."""
    newcomer = new_host(None)
    newcomer.journal.merge(Entries().with_deletion(None, None, is_remote=True))
    fleet = new_host(folder)
    publish(fleet)
    names, deletions = folder.names(), Deletions(newcomer.journal)
    with admin.visit(fleet.options) as remote:
        deletions.sync(remote.records)
        deletions.erase_owed(remote.erase)
    assert folder.names() == names
