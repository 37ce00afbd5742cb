"""A request that waits for staging must not upset SGLang's other scheduling decisions."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support import models
from tests.support.hits import assert_restored, store
from tests.support.shared_servers import on

# The staging of a prompt of exactly 75 pages ends only once the file named by GO exists.
HOLD = """
import os
from types import SimpleNamespace
from ucm.cache.context import Shelves
from ucm.store import Leg, Outcome, Query, Store, Tier

class Held:
    elapsed_ms, outcome, wanted_pages, staged_pages = 1.0, Outcome.WHOLE, 0, 0
    ram_pages = skipped = found_pages = 0
    legs = [Leg(SimpleNamespace(tier=Tier.DISK), Query([], [], None), range(0), 0.0)]

    def done(self):
        return os.path.exists(GO)

    def wait(self, timeout_s):
        pass

    def release(self):
        pass

def hold(store, query, *args, fetch=Store.fetch, **options):
    if len(query.keys) != 75:
        return fetch(store, query, *args, **options)
    print("HELD", flush=True)
    return Held()

patch(Store, "fetch", hold)
patch(Shelves, "may_read", lambda *_: True)
"""
HELD_TOKENS = 75 * 16 + 10


def test_best_effort_prefetch_takes_no_slots_promised_to_the_batch(new_server, tmp_path):
    config = json.dumps({"load_mode": "prefetch", "prefetch_policy": "best_effort"})
    flags = ["--unified-cache-external-linker-config", config, "--max-total-tokens", "2048"]
    server = new_server(flags=flags)
    assert server.log.events("CacheConfig")[0]["load_mode"] == "prefetch"
    server.inject(HOLD, GO=tmp_path / "never")
    held = models.prompt(HELD_TOKENS)
    server.generate(held[:1100], 1)
    server.flush()
    batch = {"input_ids": [models.prompt(1500), held], "sampling_params": {"max_new_tokens": 2}}
    assert server.post("/generate", batch).status_code == 200
    assert "HELD" in server.log.text


@on("priority")
def test_an_urgent_request_preempts_only_once_it_can_run(server, tmp_path):
    server.inject(HOLD, GO=tmp_path / "go")
    blocker = {"input_ids": [5], "rid": "blocker", "priority": 1}
    blocker["sampling_params"] = {"max_new_tokens": 5000, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        pool.submit(server.post, "/generate", blocker)
        server.log.wait("CacheMatch", request_id="blocker")
        urgent = pool.submit(server.generate, models.prompt(HELD_TOKENS), 2, priority=100)
        try:
            server.log.wait_text(r"(?s)HELD(.*?Decode batch){4}")
            assert server.log.events("CacheRematch") == []
            (tmp_path / "go").touch()
            assert len(urgent.result().output_ids) == 2
        finally:
            server.post("/abort_request", {"abort_all": True})


def test_several_samples_and_prompt_logprobs(tp1):
    ids, on_device = store(tp1)
    scored = tp1.generate(ids, logprob_start_len=100)
    assert (scored.external_tokens, scored.output_ids) == (96, on_device.output_ids)
    tp1.flush()
    sampling = {"n": 3, "temperature": 1.0, "top_k": 1, "max_new_tokens": 8, "ignore_eos": True}
    samples = tp1.post("/generate", {"input_ids": ids, "sampling_params": sampling}).json()
    assert [sample["output_ids"] for sample in samples] == [on_device.output_ids] * 3
    tp1.flush()
    assert_restored(tp1, tp1.generate(ids), on_device, "host")
