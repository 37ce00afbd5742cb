import sys
from pathlib import Path

import pytest

from ucm.store.options import StoreError
from ucm.store.remote import parse_url, probe
from ucm.store.remote.url import FileUrl, MooncakeUrl


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file:///mnt/kv%20cache", FileUrl(Path("/mnt/kv cache"))),
        ("file://localhost/mnt/kv/", FileUrl(Path("/mnt/kv"))),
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
        ("redis://host:1", "mooncake://HOST:PORT"),
        ("file://server/export", "three slashes"),
        ("file:relative", "three slashes"),
        ("file:///mnt/kv?size=1", "no options"),
        ("mooncake://master", "10.0.0.1:50051"),
        ("mooncake://master:99999", "out of range"),
        ("mooncake://master:1/path", "address alone"),
        ("mooncake://master:1?protocl=rdma", "protocol, device"),
        ("mooncake://master:1?device", "needs a value"),
        ("mooncake://master:1?metrics_port=x", "port number"),
    ],
)
def test_bad_urls_name_the_setting_and_the_way_out(text, advice):
    with pytest.raises(StoreError, match=f"UCM_REMOTE_URL.*{advice}"):
        parse_url(text)


def test_options_are_never_printed():
    text = "mooncake://m:1?metadata_server=redis://:secret@r:6379"
    assert str(parse_url(text)) == "mooncake://m:1"
    with pytest.raises(StoreError) as error:
        parse_url(text + "&x=1")
    assert "secret" not in str(error.value)


def test_a_missing_client_package_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake", None)
    with pytest.raises(StoreError, match=r"pip install '\.\[mooncake\]'"):
        probe("mooncake://127.0.0.1:1")
