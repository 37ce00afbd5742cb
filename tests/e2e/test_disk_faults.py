"""Whatever happens to the SSD under a running server, every request gets its right answer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import faults, models
from tests.support.hits import (
    HIT,
    assert_restored,
    leave_on_ssd_only,
    pinned_pages,
    store,
    stored_on_ssd,
)
from tests.support.logs import wait_until
from tests.support.shared_servers import on
from tests.support.stores import options_of
from tests.support.vllm_server import VllmServer
from ucm.store import admin

SETTINGS = {
    "UCM_STAGE_TIMEOUT_MS": 3000,
    "UCM_STALL_TIMEOUT_MS": 4000,
    "UCM_PROBE_INTERVAL_MS": 100,
}


@pytest.fixture
def server(server):
    server.reopen(**SETTINGS)
    yield server
    assert not server.log.events(level="E")


def status(server):
    return admin.status(options_of(server.folders))


def assert_recomputed(reply, expected):
    assert (reply.external_tokens, reply.output_ids) == (0, expected.output_ids)


def assert_works_again(server):
    wait_until(lambda: status(server).disk.healthy, "a healthy tier")
    [(ids, on_device)] = stored_on_ssd(server)
    assert_restored(server, server.generate(ids), on_device, "disk")


def assert_one_outage(server):
    server.log.wait_text("SSD tier is on again")
    assert_works_again(server)
    assert server.log.text.count("SSD tier is off") == 1


@pytest.mark.parametrize(
    ("server", "damage"),
    [
        *(("tp1", damage) for damage in faults.DAMAGE),
        *(("vllm_tp1", damage) for damage in faults.DAMAGE[:-1]),
        ("tp2", faults.flip_bits),
        ("tp2", faults.delete_folder),
        *(pytest.param("tp2", damage, marks=pytest.mark.long) for damage in faults.DAMAGE[1:-1]),
    ],
    indirect=["server"],
)
def test_damaged_pages_are_recomputed_and_stored_anew(server, damage):
    [(ids, on_device)] = stored_on_ssd(server)
    damage(server.folders.disk)
    assert_recomputed(server.generate(ids), on_device)
    server.flush()
    assert_restored(server, server.generate(ids), on_device, "host")
    if damage is faults.delete_folder:
        wait_until(lambda: status(server).disk.processes == server.tp, "every rank to return")
        admin.clear(options_of(server.folders), ["host"])
        assert_one_outage(server)
    else:
        server.flush()
        leave_on_ssd_only(server)
        assert_restored(server, server.generate(ids), on_device, "disk")


@on("tp1", "tp2", "vllm_tp1")
@pytest.mark.parametrize("mode", ["full", "read-only"])
def test_a_disk_that_takes_no_writes_still_serves_its_pages(server, mode):
    [(old, old_on_device)] = stored_on_ssd(server)
    with faults.injected(server.folders.disk, mode):
        new, on_device = store(server)
        server.log.wait_text("SSD tier is off: a write failed")
        assert_restored(server, server.generate(new), on_device, "host")
        assert_restored(server, server.generate(old), old_on_device, "disk")
    server.flush()
    admin.clear(options_of(server.folders), ["host"])
    assert_one_outage(server)


@on("tp2", "vllm_tp1", long=["tp1"])
def test_one_rank_with_a_failing_disk_shortens_the_hit_for_all(server):
    [(ids, on_device)] = stored_on_ssd(server)
    with faults.injected(server.folders.disk, "failing", server.schedulers()[-1].pid):
        assert_recomputed(server.generate(ids), on_device)
        # vLLM's worker is in the same process, and its write may be noticed first.
        cause = "Input/output error" if isinstance(server, VllmServer) else "reads fail"
        server.log.wait_text(f"SSD tier is off: .*{cause}")
    server.flush()
    admin.clear(options_of(server.folders), ["host"])
    assert_one_outage(server)


@on("tp2", "vllm_tp1", long=["tp1"])
def test_others_decode_while_a_read_stalls_and_the_waiting_request_is_recomputed(server):
    [(ids, on_device)] = stored_on_ssd(server)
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


def test_kills_leave_one_cap_a_working_restart_and_an_unharmed_neighbour(
    tp1, new_server, folders, long_run
):
    neighbour = tp1
    folders.env |= {"UCM_HOST_SIZE": "8MiB", "UCM_DISK_SIZE": "32MiB"}
    neighbour.reopen(folders=folders)
    ids, on_device = store(neighbour)
    victim = new_server(folders=folders, start=False)
    for kill in range(10 if long_run else 2):
        victim.launch()
        if kill % 2:
            victim.wait_ready()
            with ThreadPoolExecutor() as pool:
                for _ in range(4):
                    pool.submit(victim.generate, models.prompt(200))
                victim.log.wait("CacheMatch", count=4 - kill // 3)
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
