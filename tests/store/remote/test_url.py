import re
import sys
from pathlib import Path

import pytest

from ucm.config import SettingsError, load_settings
from ucm.store.options import StoreError
from ucm.store.remote import parse_url
from ucm.store.remote.url import FileUrl, MooncakeUrl, RedisUrl, S3Url, without_passwords


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file:///mnt/kv%20cache", FileUrl(Path("/mnt/kv cache"))),
        ("file://localhost/mnt/kv/", FileUrl(Path("/mnt/kv"))),
        ("s3://bucket", S3Url("bucket")),
        (
            "s3://bucket/a%20b/c/?endpoint=http://h:1&region=r",
            S3Url("bucket", "a b/c", "http://h:1", "r"),
        ),
        ("valkey://host", RedisUrl("valkey", "host")),
        ("rediss://me:p%2F@x@[::1]:1/2", RedisUrl("rediss", "::1", 1, 2, "me", "p/@x")),
        ("mooncake://m:1?failover=etcd://a:1;b:2", MooncakeUrl("m", 1, failover="etcd://a:1;b:2")),
        ("mooncake://master:50051", MooncakeUrl("master", 50051)),
        ("mooncake://[::1]:1/?metrics_port=9003", MooncakeUrl("::1", 1, metrics_port=9003)),
        (
            "mooncake://m:1?protocol=rdma&device=mlx5_0,mlx5_1&metadata_server=http://m:8080/metadata",
            MooncakeUrl("m", 1, "rdma", "mlx5_0,mlx5_1", "http://m:8080/metadata"),
        ),
    ],
)
def test_good_urls(text, expected):
    assert parse_url(text) == expected


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("/mnt/kv", "file:///shared/folder"),
        ("ftp://host:1", "mooncake://HOST:PORT or file:///shared/folder or s3://"),
        ("mooncake://master:1?failover=etcd://a", "etcd://HOST:PORT"),
        ("s3://", "name the bucket"),
        ("s3://bucket?endpoint=host:9000", "begin with http://"),
        ("s3://bucket?endpont=http://host", "endpoint, region"),
        ("redis://host/cache", "DATABASE"),
        ("redis://host?ca_file=/ca.pem", "rediss://"),
        ("file://server/export", "three slashes"),
        ("file:relative", "three slashes"),
        ("file:///mnt/kv?size=1", "no options"),
        ("mooncake://master", "10.0.0.1:50051"),
        ("mooncake://master:99999", "10.0.0.1:50051"),
        ("mooncake://master:1/path", "address alone"),
        ("mooncake://master:1?protocl=rdma", "protocol, device"),
        ("mooncake://master:1?device", "needs a value"),
        ("mooncake://master:1?metrics_port=x", "port number"),
    ],
)
def test_bad_urls_name_the_setting_and_the_way_out(text, advice):
    with pytest.raises(StoreError, match=f"UCM_REMOTE_URL.*{advice}"):
        parse_url(text)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("redis://me:1234?a=b@host", "redis://..."),
        ("rediss://me:p@[::1]:6379/2?ca_file=/ca.pem", "rediss://...@[::1]:6379/2?..."),
        ("mooncake://m:1?device=d&metadata_server=redis://:p@r", "mooncake://m:1?..."),
        ("redis://:1234", "redis://..."),
        ("s3://bucket/some%20prefix", "s3://bucket/some%20prefix"),
        ("file:///home/me@corp/a=b", "file:///home/me@corp/a=b"),
        ("10 GiBs", "10 GiBs"),
    ],
)
def test_what_is_shown_of_a_setting(text, shown):
    assert without_passwords(text) == shown


def test_options_are_never_printed():
    text = "mooncake://m:1?metadata_server=redis://:secret@r:6379"
    assert str(parse_url(text)) == "mooncake://m:1"
    with pytest.raises(StoreError) as error:
        parse_url(text + "&x=1")
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        *(f"redis://:sec{mark}ret@host" for mark in "/?#["),
        "redis://secret@host",
        "redis://:secret@host:port",
        "redis://me:secret@host?db=1",
        "redis:/:secret@host",
        "redi://:secret@host",
        "me:secret@host:6379",
        "redis://secret?a=b@host",
        "redis://me:12/secret?a=b@host",
        "redis://:secret",
        "redis://me:secret",
        "redis://host:6379#secret",
        "redis://host:6379,password=secret",
        "host:6379,password=secret",
        "me:sec://ret@host",
        "file://me:secret@server/share",
        "mooncake://me:sec/ret@host:1",
        "mooncake://secret:1?a=b@host:1",
        "mooncake://host:1?failover=etcd://me:sec;ret@host:1",
        "mooncake://host:1?metadata_server=redis://:a&secret@host",
        "s3://key:sec/ret@bucket",
        "s3://bucket?endpoint=http://key:secret@host",
    ],
)
def test_a_misspelt_url_shows_no_password(text, monkeypatch):
    monkeypatch.setenv("UCM_REMOTE_URL", text)
    for attempt in (lambda: parse_url(text), load_settings):
        with pytest.raises((StoreError, SettingsError)) as error:
            attempt()
        assert not re.search(r"\bsec|ret\b", str(error.value))


@pytest.mark.parametrize(
    ("module", "url"),
    [
        ("mooncake", "mooncake://127.0.0.1:1"),
        ("redis", "redis://127.0.0.1:1"),
        ("botocore", "s3://bucket?endpoint=http://127.0.0.1:1"),
    ],
)
def test_a_missing_client_package_names_the_command(monkeypatch, module, url):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(StoreError, match=rf"pip install '\.\[{url.partition(':')[0]}\]'"):
        parse_url(url).require_client()


@pytest.mark.parametrize(
    ("target", "advice"), [("absent:Url", "cannot be loaded"), ("json:loads", "not a subclass")]
)
def test_a_broken_entry_point_is_named(tmp_path, monkeypatch, target, advice):
    (installed := tmp_path / "broken-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: broken\n")
    (installed / "entry_points.txt").write_text(f"[ucm.remote]\nbroken = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(StoreError, match=f"{target} .*{advice}"):
        parse_url("broken://anything")
