"""Requests whose KV depends on more than their tokens hit their own pages and no others."""

import pytest

from tests.support import models
from tests.support.hub import REPOSITORY, Hub
from tests.support.restores import assert_same_answer, displace, hits_twice, reboot
from tests.support.server import OLD_SGLANG
from tests.support.shared_servers import ADMIN_KEY

TOKENS, RESTORED = 200, 192


def test_a_cache_salt_keeps_tenants_apart(tp1):
    ids = models.prompt(TOKENS)
    cold = tp1.generate(ids, cache_salt="first")
    for other in ("second", None):
        tp1.flush()
        assert tp1.generate(ids, cache_salt=other).cached_tokens == 0
    displace(tp1)
    assert_same_answer(tp1, tp1.generate(ids, cache_salt="first"), cold, host_tokens=RESTORED)


@pytest.mark.long
def test_each_adapter_hits_its_own_pages(new_server):
    adapters = ["--lora-paths", f"a={models.lora(1)}", f"b={models.lora(2)}"]
    server = new_server(flags=[*models.LORA_FLAGS, *adapters])
    ids = models.prompt(TOKENS, seed=1)
    cold = {}
    for adapter in ("a", "b", None):
        cold[adapter] = server.generate(ids, lora_path=adapter)
        assert cold[adapter].cached_tokens == 0
        server.flush()
    assert len({tuple(reply.output_ids) for reply in cold.values()}) == 3

    reboot(server)
    for adapter, reference in cold.items():
        reply = server.generate(ids, lora_path=adapter)
        assert_same_answer(server, reply, reference, disk_tokens=RESTORED)


@pytest.mark.long
def test_an_adapter_by_hub_id_hits_only_its_own_commit(new_server, tmp_path):
    ids, answers = models.prompt(TOKENS, seed=1), []
    with Hub(tmp_path) as hub:
        flags = [*models.LORA_FLAGS, "--lora-paths", f"a={REPOSITORY}"]
        server = new_server(flags=flags, plugins=[hub.plugin], start=False)
        for seed, first_hit in ((1, 0), (2, 0), (1, RESTORED)):
            hub.publish(models.lora(seed))
            assert hits_twice(server.start(), ids, lora_path="a") == (first_hit, RESTORED)
            answers.append(server.generate(ids, lora_path="a").output_ids)
            server.kill()
    assert answers[0] == answers[2] != answers[1]


@pytest.mark.parametrize("version", [None, pytest.param(OLD_SGLANG, marks=pytest.mark.long)])
def test_an_image_hits_only_with_the_same_image_and_weights(new_server, version):
    def ask(seed, **fields):
        server.flush()
        return server.generate(ids, image_data=models.image(seed), **fields)

    flags, env = ["--admin-api-key", ADMIN_KEY], {"UCM_TRUST_WEIGHT_VERSION": 1}
    server = new_server(models.vision(), flags, version=version, env=env)
    server.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
    ids = [*models.prompt(40, seed=1), *models.IMAGE_TOKENS, *models.prompt(40, seed=2)]
    cold = server.generate(ids, image_data=models.image(1))
    assert cold.meta["prompt_tokens"] == 40 + 66 + 40

    displace(server)
    other = server.generate(ids, image_data=models.image(2))
    assert other.external_tokens <= 40
    assert other.output_ids != cold.output_ids

    ask(3, mm_hashes=["abc"])
    ask(5)
    update = {"model_path": str(models.vision(1)), "weight_version": "1"}
    assert server.post("/update_weights_from_disk", update).ok
    assert ask(5).cached_tokens == 0

    reboot(server)
    assert_same_answer(server, ask(1), cold, disk_tokens=144)
    reused_id = ask(4, mm_hashes=["abc"])
    assert reused_id.external_tokens <= 40
    assert reused_id.output_ids == ask(4, cache_salt="right").output_ids

    # This server has computed no features of image 5 before it takes the same update.
    assert server.post("/update_weights_from_disk", update).ok
    right = ask(5, cache_salt="right")
    assert_same_answer(server, ask(5), right, disk_tokens=144)
