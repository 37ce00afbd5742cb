import pytest

from ucm.config import load_settings
from ucm.store import TierStats
from ucm.telemetry.config_line import EngineFacts, log_config


@pytest.mark.parametrize(
    ("replicas", "warnings"),
    [
        (1, []),
        (4, []),
        (5, ["host tier holds 4096 tokens, fewer than the 5120 in the device pools of 5 replicas"]),
        (9, ["host tier holds 4096 tokens", "SSD tier holds 8192 tokens, fewer than the 9216"]),
    ],
)
def test_a_tier_is_compared_with_the_pools_of_all_replicas(tmp_path, capsys, replicas, warnings):
    log_config(
        load_settings({"host_path": str(tmp_path / "ram"), "disk_path": str(tmp_path / "ssd")}),
        EngineFacts("engine", "1", 1024, "async", "background", ""),
        {"host": TierStats(capacity_bytes=64 << 20), "disk": TierStats(capacity_bytes=128 << 20)},
        namespace=None,
        pools=["kv"],
        page_size=64,
        page_bytes=1 << 20,
        host_pages=64,
        copy_path="native",
        load_bytes_per_s=1e9,
        replicas_on_host=replicas,
    )
    output = capsys.readouterr().out
    assert "[CacheConfig]" in output and output.count("adds few hits") == len(warnings)
    assert all(warning in output for warning in warnings)
