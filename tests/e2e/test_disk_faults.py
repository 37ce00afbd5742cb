"""Whatever happens to the SSD under a running server, every request gets its right answer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import faults, models
from tests.support.hits import HIT, assert_restored, pinned_pages, store
from tests.support.logs import wait_until
from tests.support.server import Folders, Server
from tests.support.stores import options_of
from ucm.store import admin

SETTINGS = {
    "UCM_STAGE_TIMEOUT_MS": 3000,
    "UCM_STALL_TIMEOUT_MS": 4000,
    "UCM_PROBE_INTERVAL_MS": 100,
}


@pytest.fixture(scope="module", params=[1, 2], ids=["tp1", "tp2"])
def running(request):
    with Folders() as folders:
        env = SETTINGS | faults.environment(folders.disk)
        with Server(tp=request.param, folders=folders, env=env) as server:
            yield server


@pytest.fixture
def server(running):
    running.flush()
    admin.clear(options_of(running.folders))
    running.log = running.log.from_now()
    yield running
    print(running.log.tail())
    assert not running.log.events(level="E")
    wait_until(lambda: pinned_pages(running) == 0, "the last pin to go")


def status(server):
    return admin.status(options_of(server.folders))


def leave_on_ssd_only(server):
    server.flush()

    def written():
        now = status(server)
        return now.disk.pages >= now.host.pages and now.host.pinned_pages == 0

    wait_until(written, "write-behind")
    admin.clear(options_of(server.folders), ["host"])


def stored_on_ssd(server):
    ids, on_device = store(server)
    leave_on_ssd_only(server)
    return ids, on_device


def assert_recomputed(reply, expected):
    assert (reply.external_tokens, reply.output_ids) == (0, expected.output_ids)


def assert_works_again(server):
    wait_until(lambda: status(server).disk.healthy, "a healthy tier")
    ids, on_device = stored_on_ssd(server)
    assert_restored(server, server.generate(ids), on_device, "disk")


def assert_one_outage(server):
    server.log.wait_text("SSD tier is on again")
    assert_works_again(server)
    assert server.log.text.count("SSD tier is off") == 1


@pytest.mark.parametrize("damage", faults.DAMAGE)
def test_damaged_pages_are_recomputed_and_stored_anew(server, damage):
    ids, on_device = stored_on_ssd(server)
    damage(server.folders.disk)
    assert_recomputed(server.generate(ids), on_device)
    server.flush()
    assert_restored(server, server.generate(ids), on_device, "host")
    if damage is faults.delete_folder:
        wait_until(lambda: status(server).disk.processes == server.tp, "every rank to return")
        admin.clear(options_of(server.folders), ["host"])
        assert_one_outage(server)
    else:
        leave_on_ssd_only(server)
        assert_restored(server, server.generate(ids), on_device, "disk")


@pytest.mark.parametrize("mode", ["full", "read-only"])
def test_a_disk_that_takes_no_writes_still_serves_its_pages(server, mode):
    old, old_on_device = stored_on_ssd(server)
    with faults.injected(server.folders.disk, mode):
        new, on_device = store(server)
        server.log.wait_text("SSD tier is off: a write failed")
        assert_restored(server, server.generate(new), on_device, "host")
        assert_restored(server, server.generate(old), old_on_device, "disk")
    server.flush()
    admin.clear(options_of(server.folders), ["host"])
    assert_one_outage(server)


def test_one_rank_with_a_failing_disk_shortens_the_hit_for_all(server):
    ids, on_device = stored_on_ssd(server)
    with faults.injected(server.folders.disk, "failing", server.schedulers()[-1].pid):
        assert_recomputed(server.generate(ids), on_device)
        server.log.wait_text("SSD tier is off: reads fail")
    server.flush()
    admin.clear(options_of(server.folders), ["host"])
    assert_one_outage(server)


def test_others_decode_while_a_read_stalls_and_the_waiting_request_is_recomputed(server):
    ids, on_device = stored_on_ssd(server)
    stalled = faults.injected(server.folders.disk, "stalled", server.schedulers()[-1].pid)
    with stalled, ThreadPoolExecutor() as pool:
        waiting, answered = pool.submit(server.generate, ids), threading.Event()
        waiting.add_done_callback(lambda _: answered.set())
        wait_until(lambda: pinned_pages(server) > 0, "the read to start")
        assert len(server.generate(models.prompt(8), 4).output_ids) == 4
        assert not answered.is_set()
        assert_recomputed(waiting.result(), on_device)
        server.log.wait_text("SSD tier is off: an access has taken over")
        server.flush()  # a reset during I/O
        assert_restored(server, server.generate(ids), on_device, "host")
    assert_one_outage(server)


def test_ten_kills_leave_one_cap_a_working_restart_and_an_unharmed_neighbour(new_server):
    with Folders(host_size="8MiB", disk_size="32MiB") as folders:
        neighbour = new_server(folders=folders)
        ids, on_device = store(neighbour)
        victim = new_server(folders=folders, start=False)
        for kill in range(10):
            victim.launch()
            if kill % 2:
                victim.wait_ready()
                with ThreadPoolExecutor() as pool:
                    for _ in range(4):
                        pool.submit(victim.generate, models.prompt(200))
                    victim.log.wait("CacheMatch", count=1 + kill // 3)
                    victim.kill()
            else:
                wait_until(lambda: status(neighbour).host.processes == 2, "the store to open")
                victim.kill()
            reply = neighbour.generate(ids)
            assert (reply.external_tokens, reply.output_ids) == (HIT, on_device.output_ids)
            neighbour.flush()
            files = [path for path in folders.host.rglob("*") if path.is_file()]
            assert sum(path.stat().st_size for path in files) <= 8 << 20
        assert victim.start().generate(ids).external_tokens == HIT
        wait_until(lambda: pinned_pages(neighbour) == 0, "the dead servers' pins to go")
        victim.close()
        neighbour.close()
