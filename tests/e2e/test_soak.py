"""Mixed traffic on tiers far smaller than the working set: 20 minutes with --long, else seconds."""

import random
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support import models
from tests.support.logs import wait_until
from tests.support.server import Folders
from tests.support.stores import options_of
from ucm.store import admin

# A token takes 2 KiB: RAM holds about 1,500, the SSD 4,000, and the working set is 12,800.
FAMILIES, FAMILY_TOKENS, NEW_TOKENS = 40, 320, 24
CLIENTS = 4
RETRACT = """
from sglang.srt.managers import scheduler

def register():
    scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, 40
"""


class Traffic:
    def __init__(self, server):
        self.server = server
        self.families = [models.prompt(FAMILY_TOKENS) for _ in range(FAMILIES)]
        self.answers = {}
        self.counts = Counter()
        self.lock = threading.Lock()

    def client(self, seed, until):
        rng = random.Random(seed)
        while time.monotonic() < until:
            family = min(int(rng.expovariate(1 / 12)), FAMILIES - 1)
            ids = self.families[family][: rng.choice([70, 200, FAMILY_TOKENS])]
            action = rng.random()
            if action < 0.1:
                self.abort(ids, f"abort-{rng.getrandbits(60)}", rng.uniform(0, 0.03))
            else:
                self.ask(ids + (models.prompt(40) if action < 0.3 else []), known=action >= 0.3)

    def ask(self, ids, known):
        reply = self.server.generate(ids, NEW_TOKENS)
        [match] = self.server.log.wait("CacheMatch", request_id=reply.rid)
        retracted = reply.meta.get("num_retractions", 0) > 0
        assert retracted or match["hit_external_tokens"] == reply.external_tokens
        with self.lock:
            self.counts.update(requests=1, retracted=retracted)
            if known:
                assert self.answers.setdefault(tuple(ids), reply.output_ids) == reply.output_ids

    def abort(self, ids, rid, after_s):
        timer = threading.Timer(after_s, self.server.post, ["/abort_request", {"rid": rid}])
        timer.start()
        sampling = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        reply = self.server.post(
            "/generate", {"input_ids": ids, "rid": rid, "sampling_params": sampling}
        )
        timer.join()
        with self.lock:
            self.counts.update(aborted="abort" in reply.text.replace(rid, "").lower())

    def round(self, seed, seconds):
        self.server.log = self.server.log.from_now()
        until = time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS) as pool:
            for done in [pool.submit(self.client, f"{seed}/{n}", until) for n in range(CLIENTS)]:
                done.result()
        self.server.flush()
        log = self.server.log
        assert not log.events(level="E") and "Traceback" not in log.text, log.tail()
        for load in log.events("CacheLoad"):
            self.counts.update(host=load["host_tokens"], disk=load["disk_tokens"])


def test_soak(new_server, long_run):
    with Folders(host_size="4MiB", disk_size="10MiB") as folders:
        flags = ["--max-total-tokens", "1536", "--chunked-prefill-size", "256"]
        server = new_server(flags=flags, folders=folders, plugins=[RETRACT])
        [scheduler] = server.schedulers()
        traffic, samples = Traffic(server), []

        def no_pins():
            status = admin.status(options_of(folders))
            return status.host.pinned_pages == status.disk.pinned_pages == 0

        for seed in range(120 if long_run else 6):
            traffic.round(seed, 10 if long_run else 2.5)
            wait_until(no_pins, "the last pin to go")
            memory = scheduler.memory_info()
            samples.append(((memory.rss - memory.shared) / 2**20, scheduler.num_fds()))

        third = len(samples) // 3
        memory_mib, files = zip(*samples, strict=True)
        early, late = (statistics.median(memory_mib[at : at + third]) for at in (third, 2 * third))
        print(f"SOAK {dict(traffic.counts)}; {early:.1f} then {late:.1f} MiB; files {set(files)}")
        assert late - early < 16
        assert min(files[-third:]) <= min(files[:third])
        assert all(traffic.counts[what] for what in ("host", "disk", "retracted", "aborted"))
        assert [tier.bad_pages for tier in admin.check(options_of(folders)).values()] == [0, 0]
        assert server.stop() == 0
