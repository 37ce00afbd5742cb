"""Live weight updates and memory release, by every route that SGLang has."""

import base64
import json
import pickle

import pytest

from tests.support import models
from tests.support.server import OLD_SGLANG, Server
from tests.support.steering import HELD_OFFLOADS

FULL = 96
ADMIN = "test-admin-key"
K_PROJ = "model.layers.0.self_attn.k_proj.weight"

MEMORY_SAVER = """
    def register():
        "Acts as the memory saver does on a GPU: released memory comes back with other contents."
        from sglang.srt.model_executor.model_runner import ModelRunner
        from sglang.srt.utils import torch_memory_saver_adapter as module

        runners = []

        def load_model(self, original=ModelRunner.load_model):
            runners.append(self)
            return original(self)

        class Saver(module._TorchMemorySaverAdapterNoop):
            def pause(self, tag):
                if tag == "kv_cache":
                    for buffer in runners[0].token_to_kv_pool.v_buffer:
                        buffer.fill_(9)
                if tag == "weights":
                    for weight in runners[0].model.parameters():
                        weight.data.fill_(0.01)

        ModelRunner.load_model = load_model
        module.TorchMemorySaverAdapter.create = staticmethod(lambda enable: Saver())
"""


class Trainer(Server):
    """A server, with the calls that a trainer makes."""

    def __init__(self, flags=(), env=None, **options):
        super().__init__(
            flags=[*flags, "--admin-api-key", ADMIN],
            plugins=[HELD_OFFLOADS, MEMORY_SAVER],
            **options,
        )
        self.hold = self.work / "hold"
        self.env = {"_UCM_HOLD": self.hold, **(env or {})}
        self.headers["Authorization"] = f"Bearer {ADMIN}"

    def call(self, route, **body):
        response = self.post(f"/{route}", body)
        assert response.ok, response.text

    def from_disk(self, seed, **body):
        self.call("update_weights_from_disk", model_path=str(models.llama(seed)), **body)

    def from_tensor(self, seed, **body):
        import torch

        width = models.llama().config["hidden_size"]
        weight = torch.randn(width // 2, width, generator=torch.Generator().manual_seed(seed))
        # A pickle of the bytes themselves, so that nothing is shared with this process.
        payload = base64.b64encode(pickle.dumps([(K_PROJ, 0.1 * weight)])).decode()
        self.call("begin_weight_update")
        self.call(
            "update_weights_from_tensor", serialized_named_tensors=[payload] * self.tp, **body
        )
        self.call("end_weight_update")

    def cached(self):
        """A new prompt whose pages are in the store only."""
        ids = models.prompt(100)
        assert self.hits(ids) == (0, FULL)
        return ids

    def hits(self, ids):
        """External tokens at first sight and after a flush. The two answers must be equal."""
        first = self.generate(ids)
        self.flush()
        second = self.generate(ids)
        self.flush()
        assert first.output_ids == second.output_ids
        return first.external_tokens, second.external_tokens

    def states(self):
        return [event.kind for event in self.log.events("CacheIdentity") if event.kind != "private"]


KINDS = {"tp1": {}, "tp2": {"tp": 2}, "old": {"version": OLD_SGLANG}}


def on(*always):
    """Runs a test on these kinds of server, and on the others with --long."""
    kinds = [pytest.param(kind, marks=() if kind in always else pytest.mark.long) for kind in KINDS]
    return pytest.mark.parametrize("running", kinds, indirect=True, scope="module")


@pytest.fixture(scope="module")
def running(request):
    env = {"UCM_TRUST_WEIGHT_VERSION": request.param == "tp2"}
    with Trainer(["--enable-memory-saver"], env, **KINDS[request.param]) as server:
        yield server


@pytest.fixture
def server(running):
    running.hold.unlink(missing_ok=True)
    running.flush()
    running.log = running.log.from_now()
    yield running
    print(running.log.tail())  # Shown only on failure.


@pytest.mark.parametrize("route", ["from_disk", "from_tensor"])
@on("tp1", "tp2")
def test_an_update_with_an_offload_in_flight_leaves_no_hit(server, route):
    old, in_flight = server.cached(), models.prompt(100)
    server.hold.touch()
    before = server.generate(in_flight).output_ids
    getattr(server, route)(seed=1)
    server.hold.unlink()
    assert server.states() == ["suspended", "active"]
    assert server.hits(old) == server.hits(in_flight) == (0, FULL)
    assert server.generate(in_flight).output_ids != before


@on("tp1")
def test_without_a_flush_old_device_pages_are_not_stored_under_the_new_name(server):
    stored, on_device = server.cached(), models.prompt(100)
    server.generate(on_device)
    server.from_disk(seed=2, flush_cache=False)
    assert server.log.events("CacheIdentity", level="W", reason="not_flushed")

    # SGLang itself goes on using the old pages, and computes new ones on top of them.
    longer = on_device + models.prompt(100)
    assert server.generate(longer).device_tokens == FULL
    assert server.generate(stored).external_tokens == 0
    assert "active" not in server.states()

    server.flush()
    assert server.states()[-1] == "active"
    assert server.hits(longer) == (0, 2 * FULL)
    assert server.hits(stored) == (0, FULL)


@on("tp1", "tp2")
def test_a_flush_before_the_update_is_enough_if_nothing_ran_since(server):
    old = server.cached()
    server.from_tensor(seed=3, flush_cache=False)
    assert server.states() == ["suspended", "active"]
    assert server.hits(old) == (0, FULL)


@on("tp1")
def test_a_session_alone_is_an_update(server):
    """Peer-to-peer transports write the weights without any other call."""
    old = server.cached()
    server.call("begin_weight_update")
    assert server.hits(old) == (0, 0)
    server.call("end_weight_update")
    assert server.hits(old) == (0, FULL)


FAILING = {
    "update_weights_from_disk": {"model_path": str(models.ROOT / "ucm")},
    "update_weights_from_distributed": {"names": [], "dtypes": [], "shapes": []},
    "update_weights_from_tensor": {},
    "update_weights_from_ipc": {"zmq_handles": {}},
    "plugin_weight_update": {"handler": "none"},
}


@pytest.mark.parametrize("route", FAILING)
@on("tp1")
def test_a_failed_update_leaves_no_hit(server, route):
    if route == "plugin_weight_update" and server.version == OLD_SGLANG:
        pytest.skip("0.5.23 has no such route")
    old = server.cached()
    body = {**FAILING[route], "weight_version": "v1"}
    if route == "update_weights_from_tensor":
        body["serialized_named_tensors"] = ["AA=="] * server.tp
    assert server.post(f"/{route}", body).status_code == 400
    assert server.log.events("CacheIdentity", kind="suspended", level="W", reason=route)
    assert server.hits(old) == (0, FULL)
    (active,) = server.log.events("CacheIdentity", kind="active")
    assert active["weights"].startswith("private-")


@on("tp1", "tp2")
def test_releasing_the_pool_drains_offloads_and_keeps_the_pages(server):
    ids = models.prompt(100)
    server.hold.touch()
    before = server.generate(ids).output_ids
    server.call("release_memory_occupation", tags=["kv_cache"])
    server.hold.unlink()
    server.call("resume_memory_occupation", tags=["kv_cache"])
    reply = server.generate(ids)
    assert (reply.external_tokens, reply.output_ids) == (FULL, before)
    assert server.states() == []


@pytest.mark.parametrize("how", ["release", "reset_tensors"])
@on("tp1")
def test_dropped_weights_cache_nothing_until_they_are_updated(server, how):
    old = server.cached()
    if how == "release":
        server.call("release_memory_occupation")
        server.call("resume_memory_occupation")
    else:
        server.call("weights_checker", action="reset_tensors")
    assert server.states() == ["suspended"]
    assert server.generate(old, 1, return_logprob=False).external_tokens == 0
    server.flush()
    server.from_disk(seed=0)
    assert server.states() == ["suspended", "active"]
    assert server.hits(old) == (0, FULL)


@on("tp1")
def test_an_update_while_detached_is_remembered(server):
    if server.version == OLD_SGLANG:
        pytest.skip("0.5.23 cannot detach a linker")
    old, on_device = server.cached(), models.prompt(100)
    assert server.request("DELETE", "/unified-cache/external-linker").ok
    assert server.request("PUT", "/unified-cache/external-linker").ok
    assert server.hits(old) == (FULL, FULL)

    assert server.request("DELETE", "/unified-cache/external-linker").ok
    server.generate(on_device)
    server.from_disk(seed=4, flush_cache=False)
    assert server.request("PUT", "/unified-cache/external-linker").ok
    assert server.generate(on_device).device_tokens == FULL
    assert server.generate(old).external_tokens == 0
    server.flush()
    assert server.hits(old) == server.hits(on_device) == (0, FULL)


@pytest.mark.long
def test_replicas_share_pages_after_updates_that_have_a_name(folders):
    trust = {"UCM_TRUST_WEIGHT_VERSION": "1"}
    with Trainer(env=trust, folders=folders) as a, Trainer(env=trust, folders=folders) as b:

        def shared():
            ids = a.cached()
            return b.hits(ids)[0] == FULL

        a.from_disk(seed=1)
        assert not shared()
        b.from_disk(seed=1)
        assert shared()

        for replica in (a, b):
            replica.from_tensor(seed=2)
        assert not shared()
        for replica in (a, b):
            replica.call("update_weight_version", new_version="step 2")
        assert shared()

        a.from_disk(seed=3, weight_version="step 3")
        assert not shared()
        b.from_tensor(seed=9, weight_version="step 2b")
        b.from_disk(seed=3, weight_version="step 3")
        assert shared()

        # A replica that joins later.
        b.kill()
        b.model, b.env["UCM_WEIGHT_VERSION"] = models.llama(3), "step 3"
        b.start()
        assert shared()


ENGINE = """
    import json, os, sys
    import sglang, torch
    from sglang.srt.server_args import prepare_server_args

    def main():
        engine = sglang.Engine(server_args=prepare_server_args(sys.argv[1:]))
        ids, seen = list(range(3, 103)), []

        def run():
            reply = engine.generate(input_ids=ids, sampling_params={"max_new_tokens": 1})
            seen.append(reply["meta_info"]["cached_tokens"])

        def cycle():
            engine.release_memory_occupation()
            engine.resume_memory_occupation()

        run(), cycle(), run()
        engine.begin_weight_update()
        ok, _ = engine.update_weights_from_tensor([("model.norm.weight", torch.ones(WIDTH))])
        engine.end_weight_update()
        run(), cycle(), run()
        os.write(1, f"SEEN {json.dumps([ok, seen])};".encode())
        engine.shutdown()

    if __name__ == "__main__":
        main()
"""


@pytest.mark.long
def test_the_offline_engine_updates_releases_and_resumes(new_server):
    script = ENGINE.replace("WIDTH", str(models.llama().config["hidden_size"]))
    server = new_server(script=script, start=False).launch()
    server.wait()
    assert json.loads(server.log.wait_text(r"SEEN (.*?);", 1)[1]) == [True, [0, FULL, 0, FULL]]
