"""vllm-router in front of two hosts, set up as the manual says."""

import pytest

from tests.support import models
from tests.support.hints import envelope, retain
from tests.support.hits import leave_on_ssd_only
from tests.support.logs import wait_until
from tests.support.routers import await_subscription, two_hosts, vllm_router

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def hosts():
    with two_hosts(page_size=32) as servers:
        yield servers


def new_body(route):
    ids = models.prompt(300)
    messages = [{"role": "user", "content": " ".join(map(str, ids[:70]))}]
    prompt = {"messages": messages} if "chat" in route else {"prompt": ids}
    return {"model": "tiny", "max_tokens": 1} | prompt


def loads(hosts, router, route, body):
    """The `[CacheLoad]` line of each host that restored the request."""
    logs = [host.log.from_now() for host in hosts]
    answer = router.post(route, body).json()
    if not answer["usage"]["prompt_tokens_details"]["cached_tokens"]:
        return [None, None]
    wait_until(lambda: any(log.events("CacheLoad") for log in logs), "the load's line")
    return [next(iter(log.events("CacheLoad")), None) for log in logs]


def restored_at_home(hosts, route, tier):
    """For prompts that one host has in that tier alone: whether the router's request hits there."""
    homes = [0, 1, 1, 0, 0, 1] * 2
    with vllm_router(hosts, "kv_aware") as router:
        await_subscription(hosts, router)
        bodies = [new_body(route) for _ in homes]
        for home, body in zip(homes, bodies, strict=True):
            hosts[home].post(route, body).raise_for_status()
        for host in hosts:
            host.flush()
            if tier == "disk":
                leave_on_ssd_only(host)
        await_subscription(hosts, router)  # Its events follow those of the flush.
        pairs = zip(homes, bodies, strict=True)
        found = [loads(hosts, router, route, body)[home] for home, body in pairs]
    return [load is not None and load[f"{tier}_tokens"] == load["tokens"] for load in found]


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_kv_aware_finds_the_host_that_has_a_prompt_only_in_ucm(hosts, route, tier):
    assert all(restored_at_home(hosts, route, tier))


def test_it_does_not_when_ucm_announces_nothing(hosts):
    for host in hosts:
        host.reopen(UCM_KV_EVENTS="off")
    assert not all(restored_at_home(hosts, "/v1/completions", "host"))
    for host in hosts:
        host.reset()


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_the_router_passes_salts_wishes_and_hints_on(hosts, route):
    log = hosts[0].log.from_now()
    with vllm_router(hosts[:1], "kv_aware") as router:
        fields = {"cache_salt": "a", "kv_transfer_params": {"ucm": {"store": False}}}
        router.post(route, new_body(route) | fields).raise_for_status()
        [match] = log.wait("CacheMatch")
        assert match["store"] == "false" and match["tenant"] != "default"
        router.post(route, new_body(route) | {"kv_hints": envelope(retain("a"))}).raise_for_status()
        log.wait("CacheHint", kind="retain")
