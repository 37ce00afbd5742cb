"""A server's own trace predicts its hit rate, and can be taken without a cache."""

import json
import random

import pytest
from click.testing import CliRunner

from tests.support import models
from tests.support.logs import wait_until
from tests.support.server import Folders
from tests.support.shared_servers import on
from tests.support.stores import options
from ucm.cli.main import cli
from ucm.store import admin


def simulate(folder, requests, pages):
    def asked():
        texts = [path.read_text() for path in folder.glob("*.jsonl")]
        return sum(text.count("\n") - text.count("output_length") for text in texts)

    wait_until(lambda: asked() >= requests, "the trace")
    flags = ["simulate", str(folder), "--json", "--capacity-blocks", str(pages)]
    result = json.loads(CliRunner().invoke(cli, flags, catch_exceptions=False).stdout)
    assert result["requests"] == requests
    return result


def converse(server, requests):
    """Conversations of which two tenants' begin alike. Returns the server's hit rate."""
    chance, talks, hits, tokens = random.Random(1), [], 0, 0
    system = models.prompt(70, seed=0)
    for number in range(requests):
        if chance.random() < 0.4 or not talks:
            talks.append((chance.choice("ab"), system + models.prompt(500, seed=number + 1)))
        salt, ids = talks.pop(chance.randrange(len(talks)))
        reply = server.generate(ids, chance.choice([1, 1, 20]), cache_salt=salt)
        hits, tokens = hits + reply.cached_tokens, tokens + len(ids)
        talks.append((salt, ids + reply.output_ids + models.prompt(9, seed=-number)))
    return hits / tokens


@on("tp1")
@pytest.mark.long
def test_simulate_is_within_two_points_of_the_server(server, tmp_path):
    with Folders(host_size="52MiB", disk_size=0) as folders:
        server.reopen(folders=folders, UCM_TRACE_PATH=tmp_path)
        hit_rate = converse(server, 120)
        tier = admin.status(options(folders.host)).host
        pages = tier.pages
        server.reset()
    result = simulate(tmp_path, 120, pages)
    print(f"{pages} pages: the server hit {hit_rate:.4f}, the simulation {result['hit_rate']:.4f}")
    assert result["hit_rate"] == pytest.approx(hit_rate, abs=0.02)
    assert result["capacity_bytes"] == tier.used_bytes


@on("tp2", "vllm_tp1")
def test_with_no_ram_tier_ucm_only_traces(server, tmp_path):
    ids, (config,) = models.prompt(200), server.whole_log.events("CacheConfig")[:1]
    with Folders(host_size=0) as folders:
        server.reopen(folders=folders, UCM_TRACE_PATH=tmp_path)
        first = server.generate(ids, 40)
        server.flush()
        assert server.generate(ids + first.output_ids, 1).cached_tokens == 0
        assert not server.log.events("CacheMatch", miss="tier_error")
        assert not [*folders.host.iterdir(), *folders.disk.iterdir()]
        server.reset()
    # The second prompt would have hit the first one's output too.
    result = simulate(tmp_path, 2, 100)
    assert result["hit_rate"] == pytest.approx(224 / 440)
    assert result["capacity_bytes"] == 100 * config["page_bytes"]
