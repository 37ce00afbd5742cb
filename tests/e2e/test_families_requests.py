"""Requests whose KV depends on more than their tokens hit their own pages and no others."""

import pytest

from tests.support import models
from tests.support.restores import assert_same_answer, displace, reboot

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


def test_an_image_hits_only_with_the_same_image(new_server):
    server = new_server(models.vision())
    ids = [*models.prompt(40, seed=1), *models.IMAGE_TOKENS, *models.prompt(40, seed=2)]
    cold = server.generate(ids, image_data=models.image(1))
    assert cold.meta["prompt_tokens"] == 40 + 66 + 40

    displace(server)
    other = server.generate(ids, image_data=models.image(2))
    assert other.external_tokens <= 40
    assert other.output_ids != cold.output_ids

    reboot(server)
    again = server.generate(ids, image_data=models.image(1))
    assert_same_answer(server, again, cold, disk_tokens=144)
