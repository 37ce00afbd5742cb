"""Driving a store that has a remote tier, and looking at what it asks of the backend."""

import os
import signal
import threading

import psutil

from tests.support.stores import FORMAT, assert_content, chain, eventually, put
from ucm.store.labels import NO_LABEL
from ucm.store.remote.link import stretch_of
from ucm.store.remote.objects import Objects

KEYS = chain("a", 60)


def publish(store, keys=KEYS, fmt=FORMAT, parts=None, label=NO_LABEL, namespace="ns"):
    shelf = store.shelf(namespace, fmt, parts)
    assert put(shelf, keys, label=label)
    eventually(lambda: store.flush(1), 60)
    return shelf


def record_calls(store):
    """The calls that the store makes of its agent from now on, as (method, arguments, thread)."""
    supervisor, calls = store.remote.supervisor, []
    call = supervisor.call

    def recorded(method, *arguments):
        calls.append((method.__name__, arguments, threading.current_thread()))
        return call(method, *arguments)

    supervisor.call = recorded
    return calls


def before_first(method, store, fault):
    supervisor, faults, turn = store.remote.supervisor, [fault], threading.Lock()
    call = supervisor.call

    def with_fault(called, *arguments):
        with turn:  # no other batch slips past the fault
            if called.__name__ == method and faults:
                faults.pop()()
        return call(called, *arguments)

    supervisor.call = with_fault


def stall(remote, store):
    """Stops what would send the data. For a folder, that is the process that the mount blocks."""
    pid = remote.processes[-1].pid if remote.processes else store.remote.supervisor.agent_pid
    os.kill(pid, signal.SIGSTOP)
    return psutil.Process(pid)


def object_names(shelf, keys, label=NO_LABEL):
    """The remote's name for each part of each page. A pack has the name of its first."""
    stretch = stretch_of(shelf, shelf.ids(keys), label.tenant)
    return shelf.store.remote.link.seal.names(stretch.owner, stretch.ids, stretch.parts)


def held_pages(shelf, keys, label=NO_LABEL):
    """How many pages of this chain the remote holds, as a server finds them."""
    supervisor = shelf.store.remote.supervisor
    stretch = stretch_of(shelf, shelf.ids(keys), label.tenant)
    eventually(lambda: supervisor.wait_connected(60), 60)
    return sum(supervisor.at_leisure(Objects.has, stretch, []))


def publish_in_steps(store, keys, step, **options):
    """As a conversation grows. Each step begins an object, whatever the backend."""
    shelf = store.shelf("ns", FORMAT)
    for at in range(0, len(keys), step):
        assert put(shelf, keys[at : at + step], keys[at - 1] if at else None, **options)
        assert store.flush(60)
    return shelf


def is_healthy(store):
    return store.stats()["remote"].healthy


def with_fault_in_agent(monkeypatch, folder, source):
    """New agents run `source` first."""
    from ucm.store.remote import agent

    (folder / "fault.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(agent, "_PROGRAM", f"import fault; {agent._PROGRAM}")


def stage_all(store, keys, needs):
    """Stages without marking anything as used. Returns the pages wanted and staged, and why."""
    with store.stage(keys, needs, 60) as staging:
        staging.wait()
        with store.lookup(keys, needs) as hit:
            for need in needs:
                assert_content(need.shelf, keys[need.start(hit.pages) :], hit.offsets(need.shelf))
            assert hit.pages == staging.staged_pages
        return staging.wanted_pages, staging.staged_pages, staging.reason
