"""What the scheduler and the workers do for a request. It runs as check_layouts.py does."""

import json

import msgspec
import pytest
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.request import Request

from tests.integration.vllm.check_layouts import TOKENS, WINDOW, group, heads
from tests.integration.vllm.check_layouts import settings as settings
from tests.integration.vllm.older import LACKS
from tests.integration.vllm.rig import Engine
from ucm.cache.base import CopyPath
from ucm.integration.vllm import saves, wishes, worker
from ucm.store import admin
from ucm.store.labels import tenant_of

ANSWER = list(range(300, 400))
PLAIN = [group("kv", heads())]


def only_the_first_step(offers, ticket, new_tokens, after_step=saves.Saves.after_step):
    if ticket.offered_pages is None:
        after_step(offers, ticket, new_tokens)


def host_status(settings):
    return admin.status(settings.store_options(to_inspect=True)).host


def test_a_wish_to_keep_holds_only_for_the_prompt(settings, monkeypatch):
    """The prompt's last page is offered together with the answer, as when copies lag."""
    monkeypatch.setattr(saves.Saves, "after_step", only_the_first_step)
    with Engine(PLAIN, settings) as engine:
        engine.compute(TOKENS[:192], ANSWER, {"keep_s": 3600})
        host = engine.scheduler.cache.store.stats()["host"]
        assert (host.pages, host.kept_bytes / host.used_bytes) == (18, pytest.approx(12 / 18))


@pytest.mark.parametrize("answer_tokens", [44, 70])
def test_a_window_is_whole_at_the_end_of_a_long_answer(answer_tokens, settings, monkeypatch):
    monkeypatch.setattr(saves, "DECODE_BATCH_TOKENS", 48)
    groups = [group("full", heads(2)), group("window", heads(2), WINDOW, sliding_window=48)]
    turn = TOKENS + ANSWER[:answer_tokens]
    with Engine(groups, settings) as engine:
        engine.compute(TOKENS, ANSWER[:answer_tokens])
        assert engine.restore([*turn, 1]) == (len(turn) - 1) // 16 * 16


@pytest.mark.parametrize(("requests", "are_awaited"), [(1, True), (3, False)])
def test_an_empty_step_waits_only_if_all_its_loads_are_brief(requests, are_awaited, settings):
    with Engine(PLAIN, settings) as engine:
        engine.compute(TOKENS)
        (rank,) = engine.ranks
        two_loads_bytes = 2 * 12 * 2 * heads().page_size_bytes  # 12 pages of 2 layers
        rank.worker.handshake.path = CopyPath(bytes_per_s=two_loads_bytes / worker.BRIEF_LOAD_S)
        plan = engine.plan_load(*[TOKENS] * requests)
        rank.worker.start_loads(plan)
        assert len(rank.worker.ended_loads()) == requests * are_awaited
        engine.scheduler.end_loads([load.rid for load in plan.loads], [])


def test_an_empty_step_never_waits_if_other_replicas_would_wait_for_it(settings):
    with Engine(PLAIN, settings, dp=2) as engine:
        engine.compute(TOKENS)
        (rank,), plan = engine.ranks, engine.plan_load(TOKENS)
        rank.worker.handshake.path = CopyPath(bytes_per_s=float("inf"))
        waits = rank.gpu.synchronisations
        rank.worker.start_loads(plan)
        assert not rank.worker.ended_loads() and rank.gpu.synchronisations == waits
        rank.gpu.api.synchronize()
        assert rank.worker.ended_loads() == {plan.loads[0].rid: True}
        engine.scheduler.end_loads([plan.loads[0].rid], [])


def test_a_hit_that_a_worker_finds_shorter_fails_and_leaves_no_pin(settings):
    with Engine(PLAIN, settings) as engine:
        engine.compute(TOKENS)
        plan = engine.plan_load(TOKENS)
        (load,), (rank,) = plan.loads, engine.ranks
        load.claim.prefix.keys = [*load.claim.prefix.keys[:-1], b"a page that is gone"]
        rank.worker.start_loads(plan)
        rank.gpu.api.synchronize()
        assert rank.worker.ended_loads() == {load.rid: False}
        engine.scheduler.end_loads([load.rid], [load.rid])
        assert host_status(settings).pinned_pages == 0


def test_the_scheduler_alone_publishes_the_rates_that_the_workers_measure(settings):
    def rates(recorder):
        changes = msgspec.msgpack.decode(msgspec.msgpack.encode(recorder.take().data))["changes"]
        assert {labels[0] for _, _, labels, _, _ in changes} == {"tiny"}
        return {name: values for _, name, _, _, values in changes if name.endswith("per_second")}

    with Engine(PLAIN, settings) as engine:
        (rank,), requests = engine.ranks, engine.scheduler.cache.requests
        plan = worker.Plan(prefills=[(512, 0)])
        rank.worker.start_loads(plan)
        rank.worker.start_saves(plan)
        rank.worker.cache.copies.payoff.copied(10**12, 1.0)
        engine.scheduler.acknowledge(rank.worker.acks())
        assert requests.payoff.copy_page_s == 1e-12
    assert rates(engine.recorder)["prefill_tokens_per_second"][0] > 0
    assert rates(rank.recorder) == {}


def test_ram_pages_are_announced_as_the_device_s_and_outlast_its_reset(settings):
    with Engine(PLAIN, settings, events=True) as engine:
        engine.manager.take_events()
        engine.compute(TOKENS)
        on_device, flushed, in_ram = engine.manager.take_events()
        assert type(flushed).__name__ == "AllBlocksCleared"
        assert in_ram == msgspec.structs.replace(on_device, medium="CPU")
        assert engine.restore(TOKENS) == 192
        assert not any(
            type(event).__name__ == "AllBlocksCleared" for event in engine.manager.take_events()
        )


@pytest.mark.parametrize("is_async", [True, False])
def test_what_another_connector_loads_is_stored_only_if_it_cannot_fail_later(is_async, settings):
    with Engine([group("full", heads())], settings) as engine:
        assert bool(engine.saves_after_a_sibling(TOKENS, is_async)) == is_async


def test_vllm_forgets_a_deleted_tenant_whose_salt_a_route_has_changed(settings):
    def hashes(engine, salt):
        headers = {wishes._HEADER: json.dumps({"store": True, "keep_s": 0, "salt": salt})}
        hasher = get_request_block_hasher(16, sha256)
        options = {"cache_salt": f"prefix-lm:0:{salt}", "trace_headers": headers}
        request = Request(salt, TOKENS, SamplingParams(), None, block_hasher=hasher, **options)
        engine.scheduler.arrive(request)
        engine.scheduler.finish(request)
        return request.block_hashes

    with Engine(PLAIN, settings) as engine:
        ann, bob, options = hashes(engine, "ann"), hashes(engine, "bob"), settings.store_options()
        admin.apply(options, admin.journal(options).with_deletion(None, tenant_of("ann")))
        assert set(ann).isdisjoint(hashes(engine, "ann")) and hashes(engine, "bob") == bob


@pytest.mark.parametrize("is_stamped", [True, False])
@pytest.mark.parametrize("salt", ["ann", None])
def test_a_prefix_lm_request_keeps_its_tenant(salt, is_stamped):
    reason = f"{LACKS} PrefixLM scheduler"
    prefix_lm = pytest.importorskip("vllm.v1.core.sched.prefix_lm_scheduler", reason=reason)
    extra = {prefix_lm.PREFIX_LM_LEN: 20, "kv_transfer_params": {"ucm": {"store": True}}}
    stamp = {wishes._HEADER: json.dumps({"store": True, "keep_s": 0, "salt": salt})}
    options = {"cache_salt": salt, "trace_headers": stamp if is_stamped else None}
    request = Request("r", TOKENS, SamplingParams(extra_args=extra), None, **options)
    prefix_lm.PrefixLMScheduler._salt_by_kind(None, request)
    assert request.cache_salt != salt and wishes.wishes_of(request).label.tenant == tenant_of(salt)
