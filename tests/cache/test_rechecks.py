import itertools
import zlib

import pytest
import torch

from tests.cache.rig import HEADS, PAGE_SIZE, new_keys, new_ticket
from tests.support.logs import wait_until
from ucm.cache.base import Alarm, PageRun, Prefix, Ticket
from ucm.cache.comparison import distances
from ucm.cache.rechecks import HEARINGS, WITNESSES
from ucm.identity import Namespace
from ucm.store import admin, namespaces

NUMBERS = itertools.count()


def swapped(kv):
    return kv.flip(-2)


def serve(rig, keys, fault=lambda kv: kv, rid=None, **wishes):
    """One request. Its KV follows from the keys, unless `fault` changes it. Returns its hit."""
    ticket = new_ticket(keys, wishes=wishes)
    ticket.rid = rid or f"r{next(NUMBERS)}"
    rig.requests.arrive(ticket, Prefix(keys))
    hit, _ = rig.admit(rig.wait_for(ticket), keys)
    for first in range(hit, len(keys), 50):  # in chunks, as an engine computes them
        chunk = keys[first : first + 50]
        seeds = (torch.Generator().manual_seed(zlib.crc32(key.encode())) for key in chunk)
        kv = torch.cat([torch.randn(3, PAGE_SIZE, HEADS, 32, generator=each) for each in seeds], 1)
        [run] = rig.runs(chunk)
        for tensor, rows in zip(rig.tensors, fault(kv), strict=True):
            tensor[run.slots] = rows
        if ticket.wishes.store:
            run = PageRun(rig.pool, chunk, run.slots, keys[first - 1] if first else None)
            rig.copies.offload([run], ticket.label(0))
            rig.copies.drain()
    return hit


def stored(rig, fault=lambda kv: kv, head=(), pages=4):
    keys = [*head, *new_keys(pages)]
    serve(rig, keys, fault)
    return keys


def is_marked(rig):
    [namespace] = admin.status(rig.cache.store.options).namespaces
    return bool(namespace.doubts.at)


@pytest.fixture
def rig(make_rig):
    return make_rig(recheck_rate=1)


def test_auto_checks_the_first_long_hit_of_a_namespace_and_one_in_a_hundred_after_it(make_rig):
    rig, keys = make_rig(), [f"page {number}" for number in range(128)]
    for weights in "ab":
        rig.namespace = Namespace.of("rig", {"weights": weights})
        serve(rig, keys)
        assert [serve(rig, keys[:n], rid="r") for n in (127, 128, 128)] == [127, 127, 128]
    tickets = [new_ticket(keys) for _ in range(3000)]
    for number, ticket in enumerate(tickets):
        ticket.rid = str(number)

    def sampled(each):
        return [t.rid for t in tickets if each.requests.lookup(t, Prefix(keys))[-1] == 127]

    other_rank = make_rig()
    other_rank.namespace = rig.namespace
    serve(other_rank, keys)
    assert 15 < len(sampled(rig)) < 45
    assert sampled(rig) == sampled(other_rank)


@pytest.mark.parametrize(
    ("rate", "pages", "rid", "hit"),
    [
        (1, 2, "r", 1),
        (1, 1, "r", 1),
        (0, 4, "ucm-recheck-1", 4),
        ("auto", 4, "r", 4),
        ("auto", 4, "cmpl-ucm-recheck-1-0", 3),
    ],
)
def test_the_rate_and_the_id_choose(make_rig, rate, pages, rid, hit):
    rig = make_rig(recheck_rate=rate)
    assert serve(rig, stored(rig, pages=pages), rid=rid) == hit
    assert rig.log.match.miss == ("recheck" if hit < pages else "complete")


def test_an_engine_may_ask_for_more_first_rechecks(make_rig):
    rig = make_rig(recheck_rate=1e-9)
    rig.requests.recheck_first(3)
    keys = stored(rig)
    assert [serve(rig, keys) for _ in range(5)] == [3, 3, 3, 4, 4]


def test_the_length_that_ranks_agreed_on_is_not_shortened_again(rig):
    keys = stored(rig)
    ticket = new_ticket(keys)
    assert [rig.requests.lookup(ticket, Prefix(keys[:n]))[-1] for n in (4, 2)] == [3, 2]


def test_a_request_that_opts_out_is_not_sampled(rig):
    assert serve(rig, stored(rig), store=False) == 4


def noisy(share):
    return lambda kv: kv + share * torch.randn(kv.shape, generator=torch.Generator().manual_seed(0))


def few_tokens_go_to_other_experts(kv):
    return torch.where(torch.arange(kv.shape[1])[:, None, None] % 3 == 0, -kv, kv)


def one_head_of_one_layer(value):
    def change(kv):
        kv[1, :, 1] = value
        return kv

    return change


@pytest.mark.parametrize(
    ("fault", "options", "alarm"),
    [
        (noisy(0.2), {}, Alarm.NONE),
        (noisy(0.4), {"quantization": [None, ""]}, Alarm.EVICT),
        (noisy(0.4), {"quantization": ["fp8", ""]}, Alarm.NONE),
        (noisy(0.8), {"quantization": ["fp8", ""]}, Alarm.EVICT),
        (noisy(0.8), {"quantization": [None, {"quant_algo": "NVFP4"}]}, Alarm.NONE),
        (swapped, {"quantization": [None, {"quant_algo": "NVFP4"}]}, Alarm.EVICT),
        (few_tokens_go_to_other_experts, {}, Alarm.NONE),
        (one_head_of_one_layer(0), {}, Alarm.EVICT),
        (one_head_of_one_layer(torch.nan), {}, Alarm.EVICT),
        (noisy(0.01), {"is_packed": True}, Alarm.NONE),
        (torch.zeros_like, {"is_packed": True}, Alarm.EVICT),
    ],
)
def test_rounding_passes_and_faults_do_not(make_rig, fault, options, alarm):
    rig = make_rig(recheck_rate=1, **options)
    serve(rig, stored(rig, fault))
    assert rig.requests.take_alarm() is alarm
    assert rig.requests.take_alarm() is Alarm.NONE


def test_pages_that_another_request_has_loaded_answer_no_recheck(rig):
    keys = stored(rig, swapped)
    assert rig.lookup(keys)[-1] == 3  # Its last page is to be computed again.
    [run] = rig.runs([*keys, *new_keys(1)])  # The pool still holds what was stored.
    run.loaded = keys[-1]
    rig.copies.offload([run], new_ticket(keys).label(0))
    rig.copies.drain()
    assert not rig.copies.take_comparisons()


def test_heads_that_are_only_padding_are_equal():
    assert distances(*torch.zeros(2, 16, 1, 8)) == 0


def test_an_odd_prompt_costs_neither_the_others_nor_the_beginning_that_they_share(rig):
    shared, others = stored(rig), [stored(rig) for _ in range(WITNESSES + 1)]
    odd = stored(rig, swapped, head=shared[:1])
    assert serve(rig, odd) == 4
    assert [serve(rig, odd) for _ in range(5)] == [0] * 5
    assert is_marked(rig)

    assert [serve(rig, keys) for keys in others] == [0] * WITNESSES + [3]
    assert (rig.requests.take_alarm(), is_marked(rig)) == (Alarm.EVICT, False)
    assert (serve(rig, shared), serve(rig, odd), serve(rig, odd + new_keys(2))) == (3, 1, 1)


def test_a_doubt_ends_where_no_other_prompt_ever_hits(rig):
    odd, other = stored(rig, swapped), stored(rig)
    for _ in range(1 + HEARINGS):
        serve(rig, odd)
    assert (serve(rig, other), serve(rig, odd)) == (3, 0)


def test_a_second_wrong_prompt_ends_all_hits_until_the_namespace_is_left(rig):
    wrong, sound = [stored(rig, swapped) for _ in range(2)], [stored(rig) for _ in range(5)]
    assert [serve(rig, keys) for keys in wrong + sound] == [3, 0, 0, 0, 0, 0, 0]
    assert (rig.requests.take_alarm(), is_marked(rig)) == (Alarm.LEAVE, True)
    rig.namespace = Namespace.of("rig", {"weights": "first", "left": "private"})
    assert [serve(rig, wrong[0]) for _ in range(2)] == [0, 3]


def test_a_mark_outlives_a_reboot_and_is_lifted_by_prompts_that_agree(make_rig, rig):
    rig.cache.start()
    odd, others = stored(rig, swapped), [stored(rig) for _ in range(WITNESSES + 1)]
    serve(rig, odd)
    rig.requests.step()
    [ssd] = admin.open_folders(rig.settings.disk_path, create=False)
    wait_until(lambda: namespaces.read_note(ssd, rig.namespace.id).doubts.at, "the SSD's note")
    options = rig.cache.store.options
    rig.cache.close()
    for note in options.host_path.rglob("namespaces/*"):
        note.unlink()
    assert admin.clear(options, ["host"]).memory_freed

    again = make_rig()
    again.cache.start()
    assert [serve(again, keys) for keys in others] == [0] * WITNESSES + [4]
    assert (serve(again, odd), serve(again, odd), is_marked(again)) == (0, 0, False)


def test_a_dropped_prefix_comes_back_from_no_tier_and_to_no_server_of_the_host(
    make_rig, remote_url
):
    rig, neighbour = make_rig(recheck_rate=1, remote_url=remote_url), make_rig()
    odd, others = stored(rig, swapped), [stored(rig) for _ in range(WITNESSES)]
    assert serve(neighbour, odd) == 4
    for keys in [odd, *others]:
        serve(rig, keys)
    for tiers in (["host"], ["host", "disk"]):
        assert rig.cache.store.flush(60)
        admin.clear(rig.cache.store.options, tiers)
        assert (serve(rig, others[0]), serve(rig, odd)) == (3, 0)
    wait_until(lambda: serve(neighbour, odd) == 0, "the neighbour to read the note")


class AfterFourPages(Ticket):
    """Its prompt's first pages are on the device."""

    def earlier_keys(self, pages):
        return self.keys[:pages]

    def hit(self, rig, keys):
        self.keys = keys
        return max(rig.requests.lookup(self, Prefix(keys[4:], {}, 4 * PAGE_SIZE)), default=0)


def test_what_was_computed_after_a_dropped_prefix_is_dropped_with_it(make_rig, rig):
    odd, others = stored(rig, swapped), [stored(rig) for _ in range(WITNESSES)]
    longer = [[*keys, *new_keys(3)] for keys in (odd, others[0])]
    neighbour = make_rig(recheck_rate=0)
    assert [serve(neighbour, keys) for keys in longer] == [4, 4]
    for keys in [odd, odd, *others]:
        serve(rig, keys)
    wishes = new_ticket(odd).wishes
    tickets = [AfterFourPages(rid="r", prompt_tokens=0, wishes=wishes) for _ in longer]
    assert [each.hit(rig, keys) for each, keys in zip(tickets, longer, strict=True)] == [0, 2]
