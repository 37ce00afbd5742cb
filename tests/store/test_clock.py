"""Everything that depends on an age follows the clock that tests set, in every process."""

import subprocess
import sys
import time

from tests.support.stores import FORMAT, chain, eventually, in_ram, put
from ucm.store import Label, Tier, admin

DAY_S = 86_400
KEYS = chain("a", 5)


def test_another_process_follows_the_clock_as_it_moves(clock):
    program = "from ucm.store import _core; print(flush=True); input(); print(_core.now())"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as child:
        child.stdout.readline()
        clock.set(4e9)
        assert 4e9 <= float(child.communicate(b"\n")[0]) <= clock.now()
    assert time.time() < 4e9


def test_pages_expire_by_it(open_store, clock):
    shelf = open_store(ttl_s=2 * DAY_S).shelf("model", FORMAT)
    assert put(shelf, KEYS) and shelf.store.flush(20)
    clock.advance(DAY_S)
    assert in_ram(shelf, KEYS) == 5
    clock.advance(DAY_S)
    assert shelf.locate(KEYS).tolist() == [Tier.ABSENT] * 5


def test_keeping_begins_and_ends_by_it(open_store, clock):
    store = open_store()
    clock.advance(9 * DAY_S)
    assert put(store.shelf("model", FORMAT), KEYS, label=Label(keep_s=DAY_S)) and store.flush(20)
    assert all(tier.kept_bytes for tier in store.stats().values())
    clock.advance(DAY_S + 1)
    eventually(lambda: not any(tier.kept_bytes for tier in store.stats().values()))


def test_clears_go_by_it(open_store, clock):
    store = open_store()
    shelf = store.shelf("model", FORMAT)
    assert put(shelf, KEYS) and store.flush(20)
    clock.advance(2 * DAY_S)
    admin.clear(store.options)
    assert not put(shelf, KEYS, label=Label(asked_at=clock.now() - DAY_S))
    assert put(shelf, KEYS, label=Label(asked_at=clock.now()))


def test_the_write_budget_comes_back_by_it(open_store, clock):
    store = open_store(disk_write_budget=10 * FORMAT.slot_bytes)

    def pages_on_ssd_after(name):
        assert put(store.shelf("model", FORMAT), chain(name, 5)) and store.flush(20)
        return store.stats()["disk"].pages

    assert pages_on_ssd_after("first") == 5
    clock.advance(23 * 3600)
    assert pages_on_ssd_after("second") == 5
    clock.advance(2 * 3600)
    assert pages_on_ssd_after("third") == 10
