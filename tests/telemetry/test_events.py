"""The rules of the request lines that a real server cannot show."""

import time
from types import SimpleNamespace

import pytest

from tests.support.logs import parse, unescape
from ucm import logger
from ucm.cache.base import no_cache
from ucm.integration.sglang.reports import HEALTH_CHECK, Reports
from ucm.logger.logger import forget_repeats
from ucm.ranks import Ranks
from ucm.telemetry.events import Events
from ucm.telemetry.faults import contained

ONE_PAGE = SimpleNamespace(host=1, disk=0, remote=0)


class Untouchable:
    """Counts accesses too, since logging swallows exceptions."""

    def __init__(self):
        object.__setattr__(self, "accesses", [])

    def __getattribute__(self, name):
        object.__getattribute__(self, "accesses").append(name)
        raise AssertionError(f"{name} was read")

    def __setattr__(self, name, value):
        object.__getattribute__(self, "accesses").append(name)
        raise AssertionError(f"{name} was written")


def accesses(untouchable):
    return object.__getattribute__(untouchable, "accesses")


@pytest.fixture
def lines(capsys):
    forget_repeats()
    logger.configure("debug")
    yield lambda: parse(capsys.readouterr().out)
    logger.configure_from_environment()


def events(is_designated=True):
    ranks = Ranks(dp_rank=1, tp_rank=0 if is_designated else 1, is_designated=is_designated)
    return Events(ranks, 16, unreported=(HEALTH_CHECK,))


def report_match(events, wrapper, req):
    Reports(no_cache(events), events).matched(wrapper, req)


def wrapper(has_hit=True):
    return SimpleNamespace(has_hit=lambda rid: has_hit)


def request(rid="r", **fields):
    usual = {"origin_input_ids": [7] * 100, "output_ids": [], "prefix_len": 32, "last_node": None}
    usual |= {"cache_salt": None, "sampling_params": SimpleNamespace(custom_params={"ucm": {}})}
    return SimpleNamespace(rid=rid, host_hit_length=64, **usual | fields)


@pytest.mark.parametrize("level", ["warning", "error", "off"])
def test_no_field_is_read_when_disabled(lines, monkeypatch, level):
    logger.configure(level)
    req = Untouchable()
    for clock in ("time", "time_ns", "monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, req)
    report_match(events(), req, req)
    events().load_queued(req, req)
    events().load_completed(req, req, req, req, req)
    monkeypatch.undo()
    assert accesses(req) == [] and lines() == []


def test_the_untouchable_request_is_read_when_enabled(lines):
    req = Untouchable()
    report_match(events(), req, req)
    assert accesses(req)


def test_only_the_designated_rank_reads_and_logs_a_match(lines):
    req = Untouchable()
    report_match(events(is_designated=False), req, req)
    assert accesses(req) == [] and lines() == []


def test_later_matches_are_debug_rematches(lines):
    req = request()
    report_match(events(), wrapper(), req)
    req.output_ids = [1, 2, 3]
    report_match(events(), wrapper(), req)
    first, second = lines()
    assert (first.tag, first.level, second.tag, second.level) == (
        *("CacheMatch", "I"),
        *("CacheRematch", "D"),
    )
    shared = first.message.split(" ", 1)[1].partition(" tenant=")[0]
    assert second.message.endswith(shared + " sequence_tokens=103")


def test_a_rematch_reads_only_its_mark_below_debug(lines):
    logger.configure("info")
    report_match(events(), wrapper(), SimpleNamespace(ucm_ticket=SimpleNamespace(is_reported=True)))
    assert lines() == []


def test_a_host_hit_that_is_not_ours_is_not_external(lines):
    report_match(events(), wrapper(has_hit=False), request())
    (match,) = lines()
    assert (match["hit_hbm_tokens"], match["hit_external_tokens"]) == (32, 0)


def test_a_prefetched_span_counts_only_while_it_is_on_the_device(lines):
    prefetching = SimpleNamespace(has_hit=lambda rid: False, load_mode="prefetch")
    for prefix_len in (96, 48, 16):
        req = request(prefix_len=prefix_len, storage_hit_start=32, storage_hit_length=64)
        report_match(events(), prefetching, req)
    hits = [(e["hit_hbm_tokens"], e["hit_external_tokens"]) for e in lines()]
    assert hits == [(32, 64), (32, 16), (16, 0)]


def test_drifted_fields_warn_once(lines):
    for _ in range(3):
        req = request()
        del req.origin_input_ids
        report_match(events(), wrapper(), req)
    (warning,) = lines()
    assert warning.level == "W" and "origin_input_ids" in warning.message


def test_health_checks_are_not_logged(lines):
    rid = "HEALTH_CHECK_1"
    report_match(events(), wrapper(), request(rid))
    events().looked_up(rid, 1, 1, 0.1)
    events().load_queued(rid, ["kv"])
    events().load_completed(rid, ONE_PAGE, 1, 0.0, 0.1)
    assert lines() == []


def test_every_line_escapes_the_id(lines):
    rid = "x\n y=1"
    report_match(events(), wrapper(), request(rid))
    events().looked_up(rid, 1, 1, 0.1)
    events().load_queued(rid, ["kv"])
    events().load_completed(rid, ONE_PAGE, 1, 0.0, 0.1)
    events().load_failed(rid, "copy_error")
    events().staged(rid, 2, 1, "timeout", 1.0)
    events().audited(rid, "kv", 2, 1)
    assert [unescape(event["request_id"]) for event in lines()] == [rid] * 7


def test_shortened_staging_is_a_rate_limited_warning(lines):
    events().staged("whole", 4, 4, "", 1.0)
    for _ in range(100):
        events().staged("r", 4, 1, "timeout", 1.0)
    warnings = lines()
    assert 0 < len(warnings) < 10 and {event.level for event in warnings} == {"W"}
    assert warnings[0].message == (
        "[CacheStage] request_id=r wanted_tokens=64 staged_tokens=16 reason=timeout "
        "dp_rank=1 attn_dp_rank=0 tp_rank=0"
    )


def test_a_noisy_fault_does_not_hide_another(lines):
    noisy = contained("staging", None)(lambda: 1 / 0)
    rare = contained("staging", None)(lambda: {}["rare"])
    for _ in range(100):
        noisy()
    rare()
    errors = [event.message for event in lines() if event.level == "E"]
    assert sum("ZeroDivisionError" in error for error in errors) == 3
    assert sum("KeyError" in error for error in errors) == 1
