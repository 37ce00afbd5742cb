import os
import re
import shutil

import pytest

from tests.support.commands import FORMAT, keys
from tests.support.stores import SECRET
from ucm.store import Need
from ucm.store.labels import Label, tenant_name, tenant_of
from ucm.units import MIB


def test_before_any_server_it_shows_the_settings_and_makes_nothing(host):
    found = host.json("status")
    assert (found["host"]["used_bytes"], found["host"]["capacity_bytes"]) == (0, 8 * MIB)
    assert (found["disk"]["used_bytes"], found["disk"]["capacity_bytes"]) == (0, 16 * MIB)
    assert (found["namespaces"], found["remote"]) == ([], None)
    assert "No pages are cached" in host.run("status").stdout
    assert re.search(r"disk +off", host.run("status", UCM_DISK_SIZE="0").stdout)
    assert not host.ssd.exists()
    assert list(host.ram.iterdir()) == []


def test_use_and_the_cap_in_force_beside_a_running_store(host):
    host.fill("one", 10)
    with host.open() as store:
        hit = store.lookup(keys(3), [Need(store.shelf("one", FORMAT))])
        found = host.json("status", UCM_HOST_SIZE="32MiB")
        out = host.run("status").stdout
        hit.release()
    assert found["host"]["capacity_bytes"] == 8 * MIB
    assert found["host"]["used_bytes"] == found["disk"]["used_bytes"] == 10 * FORMAT.slot_bytes
    assert re.search(r"host +80 KiB +8 MiB +1% +10 +1 attached, 3 pinned", out)
    assert re.search(r"one +org/model +unknown +80 KiB +80 KiB", out)


def test_it_says_which_ingredient_keeps_one_models_namespaces_apart(host):
    rope = '{"original_max_position_embeddings": 8192, "rope_type": "yarn", "factor": %d}'
    host.fill("old", 2, weights="w", dtype="float16", rope=rope % 4, tag="a")
    host.fill("unrelated", 2, model="org/other", weights="x")
    host.fill("new", 2, weights="w", dtype="bfloat16", rope=rope % 8)
    assert {info["id"]: info["differs_from"] for info in host.json("status")["namespaces"]} == {
        "new": None,
        "unrelated": None,
        "old": {"id": "new", "ingredients": ["dtype", "rope", "tag"]},
    }
    out = host.run("status").stdout
    assert re.search(r"dtype +bfloat16 +float16", out)
    assert re.search(r'rope +\.\.\..*"factor": 8} +\.\.\..*"factor": 4}', out)
    assert re.search(r"tag +not set +a", out)
    assert not re.search(r"^weights", out, re.MULTILINE)


def test_two_fine_tunes_are_told_apart_by_their_served_names(host):
    host.fill("one", 1, served_name="support-bot", weights="a")
    host.fill("two", 1, served_name="sql-helper", weights="b")
    found = {info["id"]: info["served_name"] for info in host.json("status")["namespaces"]}
    assert found == {"one": "support-bot", "two": "sql-helper"}
    assert re.search(r"one +org/model +support-bot ", host.run("status").stdout)


@pytest.mark.parametrize("field", ["model", "served_name"])
def test_a_models_name_stays_text(host, field):
    host.fill("one", 1, **{field: "[/red]\x1b[2J"})
    assert r"[/red]\x1b[2J" in host.run("status").stdout


def test_a_store_of_another_version_is_named(host):
    other = host.ssd / f"ucm-{os.geteuid()}/v2"
    other.mkdir(parents=True)
    assert f"{other} is a store of another ucm version" in host.run("status").stdout


def test_the_remote_tier(host, tmp_path):
    (tmp_path / "share").mkdir()
    url = (tmp_path / "share").as_uri()
    found = host.json("status", UCM_REMOTE_URL=url, UCM_SECRET=SECRET, UCM_REMOTE_SIZE="64MiB")[
        "remote"
    ]
    assert (found["url"], found["reachable"], found["capacity_bytes"]) == (url, True, 64 * MIB)
    out = host.run("status", UCM_REMOTE_URL=f"{url}/not-mounted").stdout
    assert re.search(r"remote +unreachable", out)


def test_tenants_are_shown_by_digest_and_their_number_is_bounded(host):
    with host.open() as store:
        shelf = store.shelf("one", FORMAT)
        shelf.reserve(keys(3), label=Label(tenant_of("secret"), keep_s=60)).commit()
        for number in range(150):
            shelf.reserve([f"page {number}"], label=Label(tenant_of(str(number)))).commit()
    tenants = host.json("status")["tenants"]
    digest = tenant_name(tenant_of("secret"), store.tenant_key)
    assert tenants[0] == {"tenant": digest, "tenants": 1, "host_pages": 3, "disk_pages": 3} | {
        f"{tier}_{what}": 3 * FORMAT.slot_bytes
        for tier in ("host", "disk")
        for what in ("bytes", "kept_bytes")
    }
    assert (len(tenants), tenants[-1]["tenant"], tenants[-1]["disk_pages"]) == (101, "others", 51)
    shown = host.run("status").stdout
    assert digest in shown and "141 others" in shown and "secret" not in shown


def test_a_tenants_name_is_keyed_by_the_fleet_or_else_by_the_host(host):
    def name(**variables):
        return host.json("status", **variables)["tenants"][0]["tenant"]

    def store_a_page():
        with host.open() as store:
            store.shelf("one", FORMAT).reserve(keys(1), label=Label(tenant_of("alice"))).commit()
        return name(), name(UCM_SECRET="s" * 32)

    own, fleets = store_a_page()
    shutil.rmtree(next(host.ram.iterdir()))
    assert store_a_page() == (own, fleets)
    shutil.rmtree(next(host.ram.iterdir())), shutil.rmtree(host.ssd)
    other_hosts, same_fleets = store_a_page()
    assert same_fleets == fleets
    assert len({own, other_hosts, fleets, f"{tenant_of('alice'):012x}"}) == 4


def test_a_ram_size_waits_until_every_server_has_stopped(host):
    def waiting():
        return host.json("status", UCM_HOST_SIZE=None)["host"]["waiting_bytes"]

    with host.open():
        assert waiting() is None
        host.variables["UCM_HOST_SIZE"] = "12MiB"
        with host.open():
            assert waiting() == 12 << 20
            assert "12 MiB is waiting" in host.run("status").stdout
    with host.open():
        assert (waiting(), host.json("status")["host"]["capacity_bytes"]) == (None, 12 << 20)


def test_pages_that_were_not_stored_are_shown_by_reason(host):
    with host.open() as store:
        offered = keys(store.capacity_pages([FORMAT]) + 5)
        store.shelf("one", FORMAT).reserve(offered).abort()
    assert host.json("status")["host"]["dropped"] == {"no_room": 5}
    assert "not written to the RAM tier: 5 no_room" in host.run("status").stdout


def test_pages_that_never_reached_a_tier_are_shown_too(host, tmp_path):
    host.variables |= {"UCM_REMOTE_URL": tmp_path.as_uri(), "UCM_SECRET": "none"}
    with host.open() as store:
        store.drops.add("host", "queue_full", 93)
    assert host.json("status")["host"]["dropped"] == {"queue_full": 93}
    assert host.json("status")["remote"]["dropped"] == {}
    assert "not written to the RAM tier: 93 queue_full" in host.run("status").stdout
