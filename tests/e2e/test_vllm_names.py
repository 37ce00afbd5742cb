"""Under vLLM, a page is named by the adapter, the image and the weights that really ran."""

import contextlib
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.support import models
from tests.support.hits import HIT, PROMPT, metric
from tests.support.hub import REPOSITORY, Hub
from tests.support.logs import wait_until
from tests.support.restores import assert_same_answer, displace, hits_twice
from tests.support.vllm_server import VllmServer, reply_of


def unshared():
    return {"cache_salt": uuid.uuid4().hex}


class TestAdapters:
    @pytest.fixture(scope="class")
    @classmethod
    def hub(cls, tmp_path_factory):
        with Hub(tmp_path_factory.mktemp("hub")) as hub:
            hub.publish(models.lora(1))
            hub.fill_cache()
            yield hub

    @pytest.fixture(scope="class")
    @classmethod
    def running(cls, hub):
        """Its workers hold one adapter at a time, and read any other again."""
        flags = ["--enable-lora", "--max-loras", "1", "--dtype", "bfloat16", "--lora-modules"]
        flags += [f"hub={REPOSITORY}", f"other={models.lora(4)}"]
        env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": 1}
        with VllmServer(flags=flags, env=env, plugins=[hub.plugin]) as server:
            yield server

    @pytest.fixture
    def lora(self, running):
        running.flush()
        running.log = running.log.from_now()
        yield running
        print(running.log.tail())  # Shown only on failure.

    def load(self, server, name, folder):
        body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        return server.post("/v1/load_lora_adapter", body).ok

    def assert_computed_then_restored(self, server, ids, name):
        """Returns the answer, which is also that without any cache."""
        server.flush()
        first = server.generate(ids, model=name)
        assert first.cached_tokens == 0
        assert first.output_ids == server.generate(ids, model=name, **unshared()).output_ids
        on_device = server.generate(ids, model=name)
        displace(server)
        assert_same_answer(server, server.generate(ids, model=name), on_device, host_tokens=HIT)
        return tuple(first.output_ids)

    @contextlib.contextmanager
    def slot_taken(self, server):
        body = {"model": "other", "prompt": [5], "max_tokens": 4000, "ignore_eos": True}
        with requests.Session() as session:
            session.trust_env = False
            url = server.url + "/v1/completions"
            with session.post(url, json=body | {"stream": True}, stream=True, timeout=60) as reply:
                lines = reply.iter_lines()
                next(lines)
                yield

    @pytest.mark.long
    def test_a_hub_id_hits_only_the_commit_that_the_worker_downloaded(self, lora, hub):
        ids = models.prompt(PROMPT, seed=1)
        names = ("tiny", "other", "hub")
        answers = {self.assert_computed_then_restored(lora, ids, name) for name in names}

        hub.publish(models.lora(2))
        lora.kill()
        answers.add(self.assert_computed_then_restored(lora.start(), ids, "hub"))
        assert hits_twice(lora, ids, model="other") == (HIT, HIT)

        # The worker has dropped it for the other, so it downloads again in the middle of serving.
        hub.publish(models.lora(3))
        refused = lora.generate(ids, model="hub")
        assert refused.cached_tokens == 0
        lora.log.expect_errors(f"load_failed request_id={refused.rid}")
        answers.add(self.assert_computed_then_restored(lora, ids, "hub"))
        assert len(answers) == 5

    @pytest.mark.parametrize("name", ["new", "has-pages"])
    def test_an_adapter_replaced_while_a_request_waits_for_the_slot(self, lora, name):
        def submit(ids, waiting):
            reply = pool.submit(lora.generate, ids, model=name)
            wait_until(lambda: metric(lora, "vllm:num_requests_waiting") == waiting, "the queue")
            return reply

        stored, ids = models.prompt(PROMPT, seed=2), models.prompt(PROMPT, seed=3)
        if name == "has-pages":
            assert self.load(lora, name, models.lora(2))
            self.assert_computed_then_restored(lora, stored, name)
        assert self.load(lora, name, models.lora(1))
        old = lora.generate(ids, model=name, **unshared())
        lora.flush()
        with ThreadPoolExecutor() as pool:
            with self.slot_taken(lora):
                submit(models.prompt(PROMPT), waiting=1)
                assert self.load(lora, name, models.lora(2))
                lora.generate([5], 2, model="other")  # This pushes the new version out again.
                behind = submit(stored, waiting=2)
            behind.result()
        # vLLM now runs the old version under the new path.
        stray = lora.generate(ids, model=name)
        assert stray.output_ids == old.output_ids

        assert self.load(lora, name, models.lora(2))
        assert self.assert_computed_then_restored(lora, ids, name) != tuple(old.output_ids)
        assert behind.result().cached_tokens == 0
        # The worker refuses pages of another adapter than the one that it would run.
        lora.log.expect_errors(f"load_failed request_id={behind.result().rid}")

    def test_files_that_change_under_one_path_are_cached_after_a_reset(self, lora, tmp_path):
        ids = models.prompt(PROMPT, seed=4)
        assert self.load(lora, "rewritten", shutil.copytree(models.lora(1), tmp_path / "a"))
        old = self.assert_computed_then_restored(lora, ids, "rewritten")
        shutil.copytree(models.lora(2), tmp_path / "a", dirs_exist_ok=True)
        assert self.load(lora, "rewritten", tmp_path / "a")

        # vLLM itself goes on from the old KV. Neither version may get what it makes of that.
        longer = ids + models.prompt(64)
        assert lora.generate(longer, model="rewritten").device_tokens == HIT
        lora.log.wait("CacheIdentity", kind="uncached", adapter="rewritten")
        assert self.assert_computed_then_restored(lora, ids, "rewritten") != old
        lora.flush()
        assert lora.generate(longer, model="rewritten").external_tokens == HIT

        shutil.copytree(models.lora(1), tmp_path / "a", dirs_exist_ok=True)
        assert self.load(lora, "rewritten", tmp_path / "a")
        lora.flush()
        assert lora.generate(longer, model="rewritten").external_tokens == HIT

    @pytest.mark.parametrize("between", ["rollback", "failed load"])
    def test_unchanged_files_are_still_cached(self, lora, between, tmp_path):
        ids, new_ids, name = models.prompt(PROMPT), models.prompt(PROMPT), between[:4]
        assert self.load(lora, name, models.lora(1))
        assert hits_twice(lora, ids, model=name) == (0, HIT)
        lora.generate(models.prompt(PROMPT))  # vLLM's cache is not empty from here on.
        if between == "rollback":
            assert self.load(lora, name, models.lora(2))
            assert lora.generate(ids, model=name).cached_tokens == 0
            assert self.load(lora, name, models.lora(1))
        else:
            assert not self.load(lora, name, tmp_path / "missing")
        assert lora.generate(ids, model=name).external_tokens == HIT
        assert hits_twice(lora, new_ids, model=name) == (0, HIT)


class TestImages:
    TEXT_TOKENS, ALL_TOKENS = 32, 144  # in whole pages: before the image, and of the prompt

    @pytest.fixture(scope="class")
    @classmethod
    def running(cls):
        template = (
            "{% for part in messages[0].content %}{{ part.text if part.type == 'text' else "
            "'<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}"
        )
        flags = ["--chat-template", template, "--chat-template-content-format", "openai"]
        flags += ["--limit-mm-per-prompt", '{"image": 1, "video": 0}', "--skip-mm-profiling"]
        flags += ["--trust-request-mm-kwargs"]
        with VllmServer(models.vision(), flags) as server:
            yield server

    @pytest.fixture
    def vision(self, running):
        running.log, self.salt = running.log.from_now(), unshared()
        yield running
        print(running.log.tail())  # Shown only on failure.
        running.reset()

    def ask(self, server, seed, image_id=None, **fields):
        text = {"type": "text", "text": "a" * 40}
        image = {"type": "image_url", "image_url": {"url": models.image(seed)}, "uuid": image_id}
        body = {"messages": [{"role": "user", "content": [text, image, text]}], "max_tokens": 8}
        body |= {"temperature": 0, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
        response = server.post("/v1/chat/completions", body | self.salt | fields)
        assert response.ok, response.text
        answer = response.json()
        logprobs = [token["logprob"] for token in answer["choices"][0]["logprobs"]["content"]]
        displace(server)
        return reply_of(answer, answer["id"], logprobs)

    def forget_images(self, server):
        """What another host, or this one after a restart, does not know."""
        assert server.post("/reset_mm_cache").ok and server.post("/reset_encoder_cache").ok

    def test_an_image_hits_only_with_the_same_image(self, vision):
        cold, other = self.ask(vision, 1), self.ask(vision, 2)
        assert cold.meta["prompt_tokens"] == 40 + 66 + 40
        assert other.external_tokens == self.TEXT_TOKENS
        assert other.logprobs != pytest.approx(cold.logprobs, abs=1e-2)
        assert_same_answer(vision, self.ask(vision, 1), cold, host_tokens=self.ALL_TOKENS)

    def test_clients_cannot_send_embeddings(self, vision):
        embeddings = [{"type": "image_embeds", "image_embeds": "AAAA"}]
        body = {"messages": [{"role": "user", "content": embeddings}]}
        assert "--enable-mm-embeds" in vision.post("/v1/chat/completions", body).text

    # With options, vLLM hashes the id and labels the result as a hash of content.
    @pytest.mark.parametrize("options", [None, {"do_resize": True}], ids=["plain", "with options"])
    def test_a_reused_id_does_not_restore_another_image(self, vision, options):
        right = self.ask(vision, 2, **unshared())
        self.ask(vision, 1, "reused", mm_processor_kwargs=options)
        self.forget_images(vision)
        reply = self.ask(vision, 2, "reused", mm_processor_kwargs=options)
        assert_same_answer(vision, reply, right, host_tokens=self.TEXT_TOKENS)

    def test_ids_hit_if_the_operator_vouches_for_them(self, vision):
        vision.reopen(UCM_TRUST_MEDIA_IDS=1)
        cold, again = self.ask(vision, 3, "vouched"), self.ask(vision, 3, "vouched")
        assert_same_answer(vision, again, cold, host_tokens=self.ALL_TOKENS)

    @pytest.mark.parametrize(("seed", "resets_first"), [(1, False), (2, True)])
    def test_features_from_before_an_update_are_not_stored(self, vision, seed, resets_first):
        old = self.ask(vision, 1)
        if not resets_first:
            vision.generate(models.prompt(PROMPT))
        update = {"method": "reload_weights", "kwargs": {"weights_path": str(models.vision(seed))}}
        assert vision.post("/collective_rpc", update).ok
        if not resets_first:
            vision.flush()
        assert self.ask(vision, 1).cached_tokens == 0
        self.forget_images(vision)
        right = self.ask(vision, 1, **unshared())
        assert right.logprobs != pytest.approx(old.logprobs, abs=1e-2)
        assert_same_answer(vision, self.ask(vision, 1), right, host_tokens=self.ALL_TOKENS)


TWO_ENGINES = """
import atexit, os
from vllm import LLM, SamplingParams

def start(model):
    return LLM(
        model, dtype="float32", enforce_eager=True, block_size=16, max_model_len=512,
        kv_cache_memory_bytes=8 << 20, compilation_config={"custom_ops": ["none"]},
    )

def ask(name, llm):
    (reply,) = llm.generate([list(range(3, 203))], SamplingParams(temperature=0, max_tokens=8))
    print(f"\\n{name}: {reply.num_cached_tokens} {list(reply.outputs[0].token_ids)};", flush=True)
    assert llm.reset_prefix_cache()

if __name__ == "__main__":
    # vLLM's own handler is as early as this one, but a forked server has lost it.
    atexit.register(lambda: later.llm_engine.engine_core.shutdown())
    first = start(os.environ["FIRST"])
    ask("cold", first)
    try:
        second = start(os.environ["SECOND"])
    except SystemExit as refusal:
        print(refusal)
    ask("restored", first)
    first.llm_engine.engine_core.shutdown()
    later = start(os.environ["SECOND"])
    ask("later cold", later)
    ask("later restored", later)
"""


@pytest.mark.long
def test_a_second_engine_in_one_process_is_refused_until_the_first_has_ended(new_vllm):
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": 0, "FIRST": models.llama(), "SECOND": models.llama(1)}
    run = new_vllm(script=TWO_ENGINES, env=env, start=False).launch()
    status = run.wait(timeout_s=400)
    names = ("cold", "restored", "later cold", "later restored")
    replies = (run.log.wait_text(f"\n{name}: (\\d+) (.*);", 0).groups() for name in names)
    cached, answers = zip(*replies, strict=True)
    assert answers[0] == answers[1] != answers[2] == answers[3]
    assert (status, *map(int, cached)) == (0, 0, HIT, 0, HIT)
    assert "ucm cannot start: another engine" in run.log.text
    assert "Traceback" not in run.log.text
