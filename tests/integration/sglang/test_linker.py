"""The linker's obligations to SGLang, on its real tree and pool, call by call."""

import threading
from array import array
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("sglang")

from sglang.srt.managers.io_struct import TokenizedEmbeddingReqInput
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache import unified_cache_linker as linkers
from sglang.srt.runtime_context import get_parallel
from sglang.srt.sampling.sampling_params import SamplingParams

from tests.support import models
from tests.support.engine import Engine
from tests.support.logs import parse, wait_until
from tests.support.server import Folders
from ucm import logger
from ucm.cache import offloads
from ucm.cache.base import Alarm, Outcome
from ucm.cache.fetch import TTL_S
from ucm.integration.sglang import alarms, deletions, wishes
from ucm.integration.sglang.votes import AllReduceVote
from ucm.integration.versions import FIRST_RECHECKS, Releases
from ucm.store import Reservation, Shelf, admin
from ucm.store.labels import tenant_of
from ucm.transfer import TransferError


@pytest.fixture
def new_engine():
    engines = []
    with Folders("32MiB", "32MiB") as folders:
        yield lambda **options: engines.append(Engine(folders, **options)) or engines[-1]
        for engine in engines:
            engine.close()
    logger.configure_from_environment()


@pytest.fixture
def engine(new_engine):
    return new_engine()


def stored(engine, tokens=160):
    ids = models.prompt(tokens)
    kv = engine.compute(ids)
    engine.flush()
    return ids, kv


def drop_from_ram(engine):
    assert engine.store.flush(60)
    admin.clear(engine.store.options, ["host"], None)


class Gate:
    """Holds the calls of a method until it is opened."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self.opened = threading.Event(), threading.Event()
        method = getattr(owner, name)

        def held(*args, **kwargs):
            self.reached.set()
            assert self.opened.wait(60)
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, held)


def test_a_thousand_lookups_and_an_abort_leave_no_pin(engine):
    ids, _ = stored(engine)
    assert engine.store.flush(60)
    for _ in range(1000):
        req = engine.enqueue(ids)
        assert engine.try_match(req) and req.host_hit_length == 160
    assert engine.pinned_pages == 10
    engine.abort(req)
    engine.step()
    assert engine.pinned_pages == 0


def test_a_matched_hit_survives_a_clear_until_it_is_loaded(engine):
    ids, kv = stored(engine)
    req = engine.enqueue(ids)
    assert engine.match(req) == 160
    drop_from_ram(engine)
    slots = engine.queue_load(req)
    assert engine.run_batch() == [] and torch.equal(engine.read(slots), kv)
    assert engine.pinned_pages == 0


def test_a_hit_that_is_gone_at_load_is_recomputed(engine):
    ids, _ = stored(engine)
    req = engine.enqueue(ids)
    assert engine.match(req) == 160
    engine.step()
    drop_from_ram(engine)
    assert engine.tree.linker.load_back(req)[0] == 0
    assert engine.allocator.available_size() == engine.allocator.size


def test_a_cancelled_load_writes_nothing(engine):
    ids, _ = stored(engine)
    assert engine.store.flush(60)
    req = engine.enqueue(ids)
    engine.match(req)
    slots = engine.queue_load(req)
    engine.abort(req)
    assert engine.tree.ready_to_load_host_cache() == -1
    assert (engine.read(slots) == -1).all() and engine.pinned_pages == 0


def test_a_failed_copy_fails_its_batch_and_leaves_no_pin(engine, monkeypatch, capsys):
    ids, _ = stored(engine)
    assert engine.store.flush(60)
    req = engine.enqueue(ids, rid="r")
    engine.match(req)
    engine.queue_load(req)
    monkeypatch.setattr(engine.linker.cache.copies.copier, "load", lambda *_: 1 / 0)
    assert engine.run_batch() == ["r"] and engine.pinned_pages == 0
    (failed,) = [e for e in parse(capsys.readouterr().out) if e.tag == "CacheLoad"]
    assert (failed.level, failed.kind, failed["reason"]) == ("E", "load_failed", "copy_error")


def test_acks_keep_their_order_when_jobs_fail_or_are_shed(engine, monkeypatch):
    monkeypatch.setattr(offloads, "MAX_QUEUED_JOBS", 3)
    copier = engine.linker.cache.copies.copier
    outcomes = iter([copier.offload, None, copier.offload])

    def offload(*args):
        if (real := next(outcomes)) is None:
            raise TransferError("injected")
        real(*args)

    monkeypatch.setattr(copier, "offload", offload)
    gate = Gate(monkeypatch, copier, "offload")
    for _ in range(4):
        engine.compute(models.prompt(32))
    assert len(engine.tree.linker.pending_offloads) == 4
    assert engine.linker.num_completed_offloads() == 0  # the fourth is shed, behind the others
    gate.opened.set()
    engine.linker.cache.copies.drain()
    assert engine.linker.num_completed_offloads() == 4
    assert [engine.linker.pop_completed_offload() for _ in range(4)] == [True, False, True, False]
    assert engine.store.flush(60) and engine.store.stats()["host"].pages == 4


@pytest.mark.parametrize(
    ("theirs", "left", "more_votes"), [([2, 1], 0, 0), ([1, 1], 1, 0), ([2, 0], 0, 2)]
)
def test_one_vote_ends_offloads_unless_a_rank_has_a_failure(
    engine, monkeypatch, theirs, left, more_votes
):
    for _ in range(2):
        engine.compute(models.prompt(32))
    engine.linker.cache.copies.drain()
    monkeypatch.setattr(engine.linker.stage, "minimum", lambda ours: list(map(min, ours, theirs)))
    monkeypatch.setattr(engine.tree, "_all_reduce_attn_groups", reduce := mock.Mock())
    engine.step()
    assert len(engine.tree.linker.pending_offloads) == engine.linker.offers.count_ended() == left
    assert reduce.call_count == more_votes


def test_reset_waits_for_the_offload_that_reads_the_pool(engine, monkeypatch):
    gate = Gate(monkeypatch, engine.linker.cache.copies.copier, "offload")
    ids = models.prompt(160)
    kv = engine.compute(ids)
    assert gate.reached.wait(60)
    threading.Timer(0.2, gate.opened.set).start()
    engine.tree.reset()
    assert gate.opened.is_set() and engine.linker.num_completed_offloads() == 0
    engine.flush()
    assert torch.equal(engine.restore(ids), kv)


def test_batches_overlap_and_name_their_parents(engine, monkeypatch):
    monkeypatch.setattr(offloads, "BATCH_BYTES", 4 * 16 * 4 * 2 * 4 * 16 * 2)
    reserved, reserve, commit = [], Shelf.reserve, Reservation.commit

    def record(shelf, keys, parent, wait_s, **labels):
        reserved.append((parent, keys))
        return reserve(shelf, keys, parent, wait_s, **labels)

    def commit_after_the_next_batch_began(write):
        wait_until(lambda: len(reserved) > 1, "the second batch", 10)
        commit(write)

    monkeypatch.setattr(Reservation, "commit", commit_after_the_next_batch_began)
    monkeypatch.setattr(Shelf, "reserve", record)
    ids = models.prompt(192)
    kv = engine.compute(ids[:160])
    engine.settle()
    engine.compute(ids)
    engine.flush()
    assert [len(keys) for _, keys in reserved] == [4, 4, 2, 2]
    assert [parent for parent, _ in reserved] == [None] + [keys[-1] for _, keys in reserved[:-1]]
    assert torch.equal(engine.restore(ids[:160]), kv)


def test_restored_pages_are_not_copied_back(engine, monkeypatch):
    ids, _ = stored(engine)
    monkeypatch.setattr(engine.linker.cache.copies.copier, "offload", lambda *_: 1 / 0)
    engine.compute(ids)
    engine.linker.cache.copies.drain()
    assert engine.linker.pop_completed_offload() is True


def test_an_offload_keeps_the_namespace_of_its_submission(engine, monkeypatch):
    gate = Gate(monkeypatch, offloads.Offloads, "_run_job")
    ids = models.prompt(160)
    kv = engine.compute(ids)
    tracker = engine.linker._opened.identity.tracker
    old = tracker.namespace
    tracker.namespace = type(old).of(old.model, old.ingredients | {"weights": "new"})
    assert engine.match(engine.enqueue(models.prompt(32))) == 0
    gate.opened.set()
    engine.flush()
    assert engine.match(engine.enqueue(ids)) == 0
    tracker.namespace = old
    assert torch.equal(engine.restore(ids), kv)


def test_pages_that_enter_the_tree_for_no_request_are_not_stored(engine):
    """SGLang has inserts of its own, whose pages may be those of a request that opted out."""
    ids = models.prompt(160)
    key = RadixKey(array("q", ids))
    engine.tree.insert(InsertParams(key=key, value=engine.allocator.alloc(160)))
    engine.flush()
    assert engine.match(engine.enqueue(ids)) == 0


def test_a_prompt_is_hashed_once_on_its_way_to_a_match(engine, monkeypatch):
    ids, _ = stored(engine)
    hashed, hash_pages = [], linkers.get_storage_hash_str
    monkeypatch.setattr(
        linkers, "get_storage_hash_str", lambda *a, **k: hashed.append(a) or hash_pages(*a, **k)
    )
    assert engine.match(engine.enqueue(ids)) == 160 and len(hashed) == 1


@pytest.mark.parametrize("is_lost", [False, True])
def test_loaded_pages_are_stored_again_only_if_they_were_lost(engine, monkeypatch, is_lost):
    ids, _ = stored(engine)
    req = engine.enqueue(ids)
    engine.match(req)
    slots = torch.cat([engine.queue_load(req), engine.allocator.alloc(32)])
    assert engine.run_batch() == [] and engine.store.flush(60)
    if is_lost:
        admin.clear(engine.store.options)
    reserve = mock.create_autospec(Shelf.reserve, side_effect=Shelf.reserve)
    monkeypatch.setattr(Shelf, "reserve", reserve)
    with engine.linker.offers.on_behalf_of(req.ucm_ticket, 0):
        key = RadixKey(array("q", ids + models.prompt(32)))
        engine.tree.insert(InsertParams(key=key, value=slots))
    engine.settle()
    assert [len(call.args[1]) for call in reserve.call_args_list] == [12 if is_lost else 2]


def test_requests_that_share_a_prefix_on_the_device_offer_it_once(engine):
    engine.compute(ids := models.prompt(160))
    for _ in range(2):
        engine.settle()
        for req in [engine.enqueue(ids) for _ in range(5)]:
            assert engine.try_match(req) and req.prefix_len == 160
            engine.linker.offers.checkpoint_into_tree(mock.Mock(), engine.tree, req, up_to=160)
        assert len(engine.tree.linker.pending_offloads) == 1


def test_a_miss_or_a_ram_hit_is_not_held_and_takes_no_vote(engine, monkeypatch):
    ids, _ = stored(engine)
    monkeypatch.setattr(engine.linker.admission.vote, "count", lambda *_: 1 / 0)
    for prompt in (ids, models.prompt(160)):
        assert engine.try_match(engine.enqueue(prompt))
        engine.step()


def test_ranks_vote_once_a_step_and_only_while_a_request_is_held(engine, monkeypatch):
    ballots = []
    replica = engine.linker._opened.replica
    engine.linker.admission.vote = AllReduceVote(engine.linker.cache, replica)
    monkeypatch.setattr(replica, "minimum", lambda v: ballots.append(v) or v)
    engine.step()
    requests = [engine.enqueue(models.prompt(160)) for _ in range(24)]
    engine.step()
    assert all(engine.try_match(req) for req in requests)
    engine.step()
    assert ballots == [[Outcome.WHOLE] * 24, *[[0, 0]] * 24]  # and each on the length of its hit
    assert engine.try_match(engine.enqueue(models.prompt(160)))  # enqueued after the step's vote


def test_pages_that_left_ram_while_the_request_waited_are_staged(engine):
    ids, kv = stored(engine)
    req = engine.enqueue(ids)
    engine.run_batch()
    drop_from_ram(engine)
    assert engine.match(req) == 160
    slots = engine.queue_load(req)
    assert engine.run_batch() == [] and torch.equal(engine.read(slots), kv)


def test_pages_that_left_the_device_while_the_request_waited_are_staged(engine):
    ids = models.prompt(160)
    engine.compute(ids)
    req = engine.enqueue(ids)
    engine.run_batch()
    engine.flush()
    drop_from_ram(engine)
    assert engine.match(req) == 160


def test_the_pins_of_a_forgotten_request_expire(clock, engine):
    ids, _ = stored(engine)
    drop_from_ram(engine)
    engine.enqueue(ids)
    wait_until(lambda: engine.store.stats()["host"].pages == 10, "staging")
    assert engine.pinned_pages > 0

    def have_expired():
        clock.advance(TTL_S)
        engine.step()
        return engine.pinned_pages == 0

    wait_until(have_expired, "the pins to expire", 20)


def test_waiting_requests_pin_only_their_share(engine):
    budget, page_bytes = engine.store.pin_budget, 32 << 10
    neighbours = budget.charge(budget.limit_bytes - 25 * page_bytes)
    prompts = [stored(engine)[0] for _ in range(8)]
    drop_from_ram(engine)
    requests = [engine.enqueue(ids) for ids in prompts]
    for req in requests:
        assert engine.match(req) == 160
        wait_until(lambda: engine.pinned_pages <= 30, "postponed stagings to let go", 20)
        engine.queue_load(req)
        assert engine.run_batch() == []
    assert budget.used_bytes == neighbours.size_bytes


def test_no_clock_is_read_for_a_lookup_below_debug(new_engine, monkeypatch):
    engine = new_engine(log_level="info", stage_timeout_ms=60_000)
    ids, _ = stored(engine)
    req = engine.enqueue(ids)
    monkeypatch.setattr("ucm.cache.requests.time", None)
    assert engine.try_match(req) and req.host_hit_length == 160
    logger.configure("debug")
    assert engine.try_match(req) and req.host_hit_length == 0  # now the missing clock shows


def test_close_is_idempotent_and_ends_every_thread(new_engine):
    before = set(threading.enumerate())
    engine = new_engine()
    ids, kv = stored(engine)
    assert torch.equal(engine.restore(ids), kv)
    engine.linker.close()
    engine.linker.close()
    assert [t.name for t in set(threading.enumerate()) - before if "ucm" in t.name] == []


def test_no_token_id_reaches_a_log_or_a_stored_file(capsys):
    ids = list(range(9_876_500, 9_876_660))
    with Folders("32MiB", "32MiB") as folders, Engine(folders) as engine:
        logger.configure("debug")
        try:
            assert engine.match(engine.enqueue(ids)) == 0
            kv = engine.compute(ids)
            engine.flush()
            drop_from_ram(engine)
            assert torch.equal(engine.restore(ids), kv) and engine.store.flush(60)
        finally:
            logger.configure_from_environment()
        files = [path for top in (folders.host, folders.disk) for path in top.rglob("*")]
        written = b"".join(path.read_bytes() for path in files if path.is_file())
    log = capsys.readouterr().out
    assert "[LookUp]" in log and "disk_tokens=160" in log and len(written) > kv.nbytes
    written += log.encode() + repr(files).encode()
    for pair in (ids[:2], ids[80:82], ids[-2:]):
        assert str(pair[0]).encode() not in written
        assert array("i", pair).tobytes() not in written
        assert array("q", pair).tobytes() not in written


@pytest.mark.parametrize("is_tested", [True, False])
def test_an_untested_sglang_gets_more_first_rechecks(new_engine, monkeypatch, is_tested):
    monkeypatch.setattr(Releases, "is_tested", lambda _: is_tested)
    engine = new_engine()
    assert engine.linker.cache.requests.rechecks.first_hits == (1 if is_tested else FIRST_RECHECKS)


def test_the_tree_forgets_a_deleted_tenant_on_a_route_that_drops_the_salt(engine):
    def key(salt):
        stamp = {"store": True, "keep_s": 0.0, "salt": salt}
        params, ids = SamplingParams(custom_params={wishes._STAMP: stamp}), array("q", [1, 2])
        sent = TokenizedEmbeddingReqInput(
            input_text="",
            input_ids=ids,
            mm_inputs=None,
            token_type_ids=None,
            sampling_params=params,
        )
        with get_parallel().override(pp_rank=0):
            [pulled] = deletions.pull_requests(lambda _: [sent], None)
        req = Req("r", "", ids, pulled.sampling_params)
        assert wishes.wishes_of(req).label.tenant == tenant_of(salt)
        return req.cache_salt, req.extra_key

    before, options = [key("ann"), key("bob")], engine.store.options
    admin.apply(options, admin.journal(options).with_deletion(None, tenant_of("ann")))
    assert key("ann") != before[0] and key("bob") == before[1]


@pytest.mark.parametrize("is_locked", [True, False])
def test_no_new_request_finds_the_kv_of_a_namespace_that_was_left(engine, monkeypatch, is_locked):
    def arrive():
        with get_parallel().override(pp_rank=0):
            [sent] = deletions.pull_requests(lambda _: [SimpleNamespace(extra_key=None)], None)
        req = engine.request(ids)
        req.extra_key = sent.extra_key
        engine.tree.linker.prefetch(req)
        engine.match(req)
        return req

    monkeypatch.setattr(alarms, "_PATIENCE_STEPS", 20)
    engine.compute(ids := models.prompt(160))
    engine.settle()
    running, tracker = arrive(), engine.linker.alarms._tracker
    shared = tracker.namespace
    assert running.prefix_len == 160
    if is_locked:
        engine.tree.inc_lock_ref(running.last_node)
    monkeypatch.setattr(engine.linker.cache.requests, "take_alarm", lambda: Alarm.LEAVE)
    engine.compute(models.prompt(32))
    engine.settle()
    monkeypatch.setattr(engine.linker.cache.requests, "take_alarm", lambda: Alarm.NONE)
    at_once = arrive()
    wait_until(lambda: engine.step() or tracker.namespace not in (None, shared), "the departure")
    # Whatever the running request goes on to store must not be found either.
    if is_locked:
        engine.compute(ids + models.prompt(32))
        engine.settle()
    later = arrive()
    assert (at_once.prefix_len, later.prefix_len, later.host_hit_length) == (0, 0, 0)
    assert bool(later.extra_key) == is_locked
