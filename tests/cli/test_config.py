import json
import re

from ucm.config.settings import NAMES
from ucm.units import GIB, MIB


def test_json_has_sizes_in_bytes_and_sources(host):
    found = host.json("config", UCM_DISK_SIZE="1.5GiB")
    assert list(found) == [*NAMES, "sources", "warnings"]
    assert (found["host_size"], found["disk_size"]) == (8 * MIB, 3 * GIB // 2)
    assert found["disk_path"] == [str(host.ssd)]
    assert (found["sources"]["host_size"], found["sources"]["on_error"]) == (
        "environment",
        "default",
    )
    assert not host.ssd.exists()
    assert list(host.ram.iterdir()) == []


def test_the_table_speaks_in_words(host):
    out = host.run("config", UCM_DISK_SIZE="0", UCM_NAMESPACE="[bold]a").stdout
    rows = {name: rest for name, *rest in map(re.compile(r"\s{2,}").split, out.splitlines())}
    assert rows["UCM_HOST_SIZE"][:2] == ["8 MiB", "environment"]
    assert rows["UCM_DISK_SIZE"][0] == rows["UCM_REMOTE_URL"][0] == "off"
    assert rows["UCM_STAGE_TIMEOUT_MS"][0] == "auto"
    assert rows["UCM_NAMESPACE"][0] == "[bold]a"
    assert "None" not in out


def test_warnings_stay_out_of_stdout(host):
    result = host.run("config", "--json", UCM_HOST_SIZE="1PiB", UCM_LOG_TO_FILE="true")
    ignored, too_large = json.loads(result.stdout)["warnings"]
    assert "UCM_LOG_TO_FILE" in ignored
    assert "Lower UCM_HOST_SIZE" in too_large
    assert result.stderr.count("[UC][W]") == 2


def test_a_remote_password_is_not_printed(host):
    url = "mooncake://127.0.0.1:1?metadata_server=redis://u:secret@127.0.0.1"
    assert host.json("config", UCM_REMOTE_URL=url)["remote_url"] == "mooncake://127.0.0.1:1?..."
    assert "secret" not in host.run("config", UCM_REMOTE_URL=url).output
