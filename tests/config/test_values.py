from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ucm.config.settings import NAMES
from ucm.config.sources import Layer
from ucm.units import GIB, MIB, format_size


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("host_size", "64GiB", 64 * GIB),
        ("host_size", "64 GB", 64 * 10**9),
        ("host_size", "64\u00a0gb", 64 * 10**9),
        ("host_size", "64Gi", 64 * GIB),
        ("host_size", "512m", 512 * MIB),
        ("host_size", "1.5G", 3 * GIB // 2),
        ("host_size", "1_073_741_824", GIB),
        ("host_size", GIB, GIB),
        ("host_size", 1e9, 10**9),
        ("disk_size", 0, 0),
        ("disk_size", "0%", 0),
        ("disk_size", "off", 0),
        ("disk_write_budget", "2TB", 2 * 10**12),
        ("disk_write_budget", "off", None),
        ("disk_path", "/a b/c:/d:", (Path("/a b/c"), Path("/d"))),
        ("disk_path", ["/a", "/b"], (Path("/a"), Path("/b"))),
        ("io_direct", "No", False),
        ("io_direct", 0, False),
        ("trust_weight_version", "ON", True),
        ("io_threads", "08", 8),
        ("stage_timeout_ms", "1,500", 1500),
        ("stage_timeout_ms", "250 ms", 250),
        ("stage_timeout_ms", 2000.0, 2000),
        ("stage_timeout_ms", "auto", None),
        ("audit_rate", "1%", 0.01),
        ("ttl", "90s", 90),
        ("ttl", "1.5 H", 5400),
        ("ttl", "1h30m", 5400),
        ("ttl", "7 days", 7 * 86400),
        ("ttl", "off", None),
        ("keep_share", "off", 0),
        ("tenant_share", "25%", 0.25),
        ("audit_rate", 1e-5, 0.00001),
        ("on_error", "Bypass", "bypass"),
        ("log_level", "WARN", "warning"),
        ("log_level", "err", "error"),
        ("log_max_size", "7", 7 * MIB),
        ("log_max_size", "64KiB", 65536),
        ("weight_version", 12, "12"),
        ("old_pages_engine", "v0.5.23.post1", "0.5.23.post1"),
        ("remote_url", "mooncake://[::1]:50051", "mooncake://[::1]:50051"),
        ("remote_url", "file:///shared/kv", "file:///shared/kv"),
    ],
)
def test_a_value_means_what_it_says(read, name, written, meant):
    assert getattr(read({name: written}), name) == meant


@pytest.mark.parametrize(
    ("name", "written", "advice"),
    [
        ("host_size", "64", "as in 64GiB"),
        ("host_size", "-1GiB", "such as 64GiB"),
        ("host_size", "1,5 GB", "comma is ambiguous"),
        ("host_size", "64 gigs", "'gigs' is not a unit"),
        ("host_size", "120%", "0% to 100%"),
        ("host_size", "9999999PiB", "more than any file system"),
        ("disk_size", "0.5", "less than one byte"),
        ("disk_size", True, "such as 64GiB"),
        ("disk_write_budget", "0", "write off"),
        ("disk_path", "/a,/b", "with ':'"),
        ("disk_path", "/a:/b/../a", "twice"),
        ("disk_path", "file:///a", "UCM_REMOTE_URL"),
        ("disk_path", "$SCRATCH/kv", "not expanded"),
        ("disk_path", "D:\\kv", "Windows"),
        ("disk_path", [], "UCM_DISK_SIZE=0"),
        ("host_path", "\u201c/a\u201d", "curly quotes"),
        ("host_path", "~no-such-user-here/a", "not known"),
        ("namespace", "a\nb", "line break"),
        ("namespace", {"a": 1}, "single value"),
        ("old_pages_engine", "1", "such as 1.0.1"),
        ("io_threads", "0", "from 1 to 256"),
        ("stage_timeout_ms", "1.000", "whole number of milliseconds"),
        ("stage_timeout_ms", "2s", "whole number of milliseconds"),
        ("ttl", 3600, "with its unit"),
        ("ttl", "-1h", "with its unit"),
        ("ttl", "500ms", "with its unit"),
        ("ttl", "0s", "from 1s"),
        ("tenant_share", "0%", "write off"),
        ("tenant_share", "25", "from 0 to 1"),
        ("audit_rate", "nan", "from 0 to 1"),
        ("audit_rate", 5, "from 0 to 1"),
        ("on_error", "bypas", "did you mean bypass?"),
        ("log_level", "debgu", "did you mean debug?"),
        ("io_direct", "maybe", "true or false"),
        ("remote_url", "moncake://h:1", "did you mean mooncake://?"),
        ("remote_url", "mooncake://h", "as in mooncake://"),
        ("remote_url", "mooncake://h:1?protocl=tcp", "unknown option"),
        ("remote_url", "file://shared/kv", "file:///shared/folder"),
        ("remote_url", "/shared/kv", "did you mean file:///shared/kv?"),
    ],
)
def test_a_bad_value_is_refused_with_its_name_source_and_way_out(refusal, name, written, advice):
    message = refusal({name: written})
    assert message.startswith(f"{name} is ")
    assert "(linker_extra_config)" in message
    assert advice in message


@pytest.mark.parametrize("url", ["mooncake://u:secret@h:1", "mooncake://h?metadata_server=secret"])
def test_a_refused_url_is_shown_without_its_password(refusal, url):
    assert "secret" not in refusal({"remote_url": url})


JSON = st.recursive(
    st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.text("019.,_%eGiB /:~[-", min_size=1),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=60, deadline=None)
@given(JSON.filter(lambda value: str(value).strip()))
def test_any_json_value_is_accepted_or_refused_on_one_line(value):
    for name in NAMES:
        layer = Layer()
        layer.add(name, value, name, "here")
        assert len(layer.given) + len(layer.problems) == 1
        assert "\n" not in "".join(layer.problems)


def test_sizes_are_printed_in_the_unit_that_fits():
    sizes = (0, 1023, 1536, GIB - 1, 100 * GIB)
    assert [format_size(n) for n in sizes] == ["0 B", "1,023 B", "1.5 KiB", "1 GiB", "100 GiB"]
