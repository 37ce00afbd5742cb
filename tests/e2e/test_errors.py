"""Trouble on one rank: at start-up it stops or bypasses all ranks; later it fails no request."""

import re

import pytest

from tests.support import models
from tests.support.hits import HIT, PROMPT, assert_restored, metric, pinned_pages, store
from tests.support.logs import wait_until
from tests.support.server import Server
from tests.support.shared_servers import on
from tests.support.steering import HELD_OFFLOADS

RANK_1_CANNOT_OPEN = """
from sglang.srt.runtime_context import get_parallel
from ucm.store import Store, StoreError

def register():
    init = Store.__init__

    def fail(*args):
        if get_parallel().tp_rank == 1:
            raise StoreError("This host's tier is out of order.")
        init(*args)

    Store.__init__ = fail
"""

# On rank 1, the method of `ucm.store` named by PATH raises.
RANK_1_RAISES = """
from sglang.srt.runtime_context import get_parallel
import ucm.store
from ucm.cache.context import Shelves

def fail(*_, **__):
    print("RAISED IN", PATH, flush=True)
    raise RuntimeError("injected into " + PATH)

if get_parallel().tp_rank == 1:
    owner, name = PATH.split(".")
    patch(getattr(ucm.store, owner), name, fail)
    patch(Shelves, "may_read", lambda *_: True)  # or else no fetch would begin
"""

# Once the file SPOIL exists, the last rank's copy path gets one value of each load wrong.
SPOILED_COPY = """
import os
from sglang.srt.runtime_context import get_parallel
from ucm.integration.sglang import startup

def spoil(server_args, params, *args, open_all=startup.open_all):
    opened = open_all(server_args, params, *args)
    pool = params.token_to_kv_pool_allocator.get_kvcache()
    load = opened.cache.copies.copier.load

    def load_badly(moves, fence):
        started = load(moves, fence)
        if os.path.exists(SPOIL) and get_parallel().tp_rank == 1:
            started.finish()
            pool.v_buffer[2][moves[0].indices[40], 0, 0] += 1
        return started

    opened.cache.copies.copier.load = load_badly
    return opened

patch(startup, "open_all", spoil)
"""


def test_store_that_cannot_open_on_one_rank_stops_all_with_one_message():
    output = Server(tp=2, plugins=[RANK_1_CANNOT_OPEN]).start_fails()
    (message,) = re.findall("ucm cannot start: (.*)", output)
    assert "out of order" in message and "UCM_ON_ERROR=bypass" in message


@pytest.mark.long
def test_store_that_cannot_open_stops_a_dp_server(tmp_path):
    (tmp_path / "file").touch()
    output = Server(dp=2, env={"UCM_HOST_PATH": tmp_path / "file"}).start_fails()
    assert re.search(f"ucm cannot start: .*{tmp_path}", output)


@pytest.mark.long
def test_bypass_serves_uncached_if_one_rank_cannot_open_the_store(new_server):
    server = new_server(tp=2, env={"UCM_ON_ERROR": "bypass"}, plugins=[RANK_1_CANNOT_OPEN])
    assert_serves_uncached(server)
    assert server.stop() == 0


def test_bypass_serves_uncached_if_the_host_path_is_a_file(tp2, tmp_path):
    (tmp_path / "file").touch()
    tp2.reopen(UCM_ON_ERROR="bypass", UCM_HOST_PATH=tmp_path / "file")
    assert_serves_uncached(tp2)
    assert (
        f'ucm:tier_healthy{{model_name="{tp2.model}",tier="host"}} 0.0' in tp2.get("/metrics").text
    )


def assert_serves_uncached(server):
    (error,) = server.log.events(level="E")
    assert "UCM_ON_ERROR=bypass" in error.message
    ids, on_device = store(server)
    reply = server.generate(ids)
    assert (reply.cached_tokens, reply.output_ids) == (0, on_device.output_ids)
    assert server.log.wait("CacheMatch", request_id=reply.rid)[0]["hit_external_tokens"] == 0


@on("tp2")
def test_no_exception_of_the_store_reaches_a_request(server):
    for path in ["Store.fetch", "Store.lookup", "Shelf.reserve", "Reservation.commit"]:
        server.inject(RANK_1_RAISES, PATH=path)
        ids, on_device = store(server)
        assert server.generate(ids).output_ids == on_device.output_ids
        server.reset()
        assert f"RAISED IN {path}" in server.log.text
    assert "injected into" in server.log.events(level="E")[0].message
    ids, on_device = store(server)
    assert_restored(server, server.generate(ids), on_device, "host")
    wait_until(lambda: pinned_pages(server) == 0, "the last pin to go", timeout_s=20)


@on("tp2")
def test_audit_counts_and_logs_a_spoiled_copy(server, tmp_path):
    server.inject(SPOILED_COPY, SPOIL=tmp_path / "spoil")
    server.reopen(UCM_AUDIT_RATE=1)
    ids, on_device = store(server)
    assert_restored(server, server.generate(ids), on_device, "host")
    assert metric(server, "ucm:audit_pages_total") == 2 * HIT // 16
    assert metric(server, "ucm:audit_mismatches_total") == 0

    server.flush()
    (tmp_path / "spoil").touch()
    response = server.post("/generate", {"input_ids": ids, "rid": "spoiled"})
    assert response.status_code == 503  # rather than an answer computed from wrong KV
    (mismatch,) = server.log.wait("CacheAudit", level="E")
    assert (mismatch["request_id"], mismatch["tp_rank"]) == ("spoiled", 1)
    assert (mismatch["pages"], mismatch["wrong_pages"]) == (HIT // 16, 1)
    (failed,) = server.log.wait("CacheLoad", kind="load_failed", level="E")
    assert (failed["reason"], failed["tp_rank"]) == ("audit_mismatch", 1)
    assert metric(server, "ucm:audit_mismatches_total", tp_rank=1) == 1
    assert metric(server, "ucm:load_failures_total", reason="audit_mismatch") == 1

    (tmp_path / "spoil").unlink()  # nothing wrong has entered the tree
    assert_restored(server, server.generate(ids), on_device, "host")


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2},
        pytest.param({"dp": 2}, marks=pytest.mark.long),
        pytest.param({"tp": 2, "version": "0.5.23"}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_sigterm_closes_every_rank_after_its_offloads(tp1, new_server, folders, layout, tmp_path):
    report_closing = """
    from ucm.store import Store

    def register():
        close = Store.close
        Store.close = lambda store: close(store) or print("STORE CLOSED", flush=True)
    """
    env = {"_UCM_HOLD": tmp_path / "hold"}
    server = new_server(folders=folders, plugins=[HELD_OFFLOADS, report_closing], env=env, **layout)
    env["_UCM_HOLD"].touch()
    ids = models.prompt(PROMPT)
    cold = server.generate(ids, 1)
    assert server.stop() == 0
    assert "A HELD OFFLOAD WAS DRAINED" in server.log.text
    assert server.log.text.count("STORE CLOSED") == 2
    folders.lose_host_tier()
    if "version" in layout:  # Pages never cross versions of the engine.
        reader = new_server(folders=folders, version=layout["version"])
    else:
        reader = tp1
        reader.reopen(folders=folders)
    assert_restored(reader, reader.generate(ids, 1), cold, "disk")
