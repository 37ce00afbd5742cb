"""Everything that depends on an age follows the clock that tests set, in every process."""

import itertools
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


def test_the_write_budget_is_spread_over_the_day(open_store, clock):
    clock.set(clock.now() // 3600 * 3600 + 3600)
    store = open_store(disk_write_budget=120 * FORMAT.slot_bytes)
    totals = []
    for hour in range(60):  # Far more pages come than may be written, and none is ever hit.
        assert put(store.shelf("model", FORMAT), chain(hour, 20)) and store.flush(20)
        totals.append(store.stats()["disk"].pages)
        clock.advance(3600)
    assert totals[:25] == list(range(10, 60, 2))
    days = [late - early for early, late in zip(totals, totals[24:], strict=False)]
    assert min(days) >= 48 and max(days) <= 60
    assert min(late - early for early, late in itertools.pairwise(totals)) >= 2
