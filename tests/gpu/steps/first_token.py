"""Time to the first token by where the prefix is found, and the speed of decoding beside copies.

A request is timed at the client, and its reply must show a hit of the right length from the right
place. Before a hit from RAM, other prompts push the prefix out of the GPU cache, for ucm and
HiCache alike. Decoding is timed alone, and while a thread in the scheduler's process copies a pool
of its own without a pause. That leaves out the prefill which a real hit would also bring.
"""

import json
import time
from dataclasses import dataclass
from functools import partial

import requests

from tests.gpu.plugins.copier import TRAFFIC_BEGAN, TRAFFIC_ENDED, TRAFFIC_VARIABLE
from tests.gpu.results import Skipped, first_line
from tests.gpu.servers import MAX_BATCH, PAGE_SIZE, assert_decodes_in_graphs, assert_loaded, serving
from tests.support import models

SUFFIX_TOKENS = 16
# Each one writes its whole prefix to the SSD again, and they vary little.
MOST_RECOMPUTES = 1
# HiCache's ways to load: its kernel, which is its default and reads any layout alike, and the copy
# engine from each layout that allows it.
HICACHE_SETTINGS = [
    ("kernel", "page_first"),
    ("direct", "page_first_direct"),
    ("direct", "layer_first"),
]


@dataclass(frozen=True)
class Size:
    """The defaults are the shape of Llama 3.1 8B, whose KV takes 128 KiB a token."""

    layers: int = 32
    hidden: int = 4096
    intermediate: int = 14336
    vocabulary: int = 128256
    dtype: str = "bfloat16"
    prefixes: tuple = (2048, 8192, 32768)
    chunk_tokens: int = 8192  # of a prefill; SGLang's default on an H100
    tier_gb: int = 16  # room for the longest prefix, and for the prompts that displace it
    repeats: int = 3
    decode_tokens: int = 256
    settle_s: float = 0.2

    @property
    def pool_tokens(self):
        return max(self.prefixes) + max(min(self.prefixes), 4 * PAGE_SIZE)


REHEARSAL_SIZE = Size(
    layers=2,
    hidden=512,
    intermediate=64,
    vocabulary=models.VOCAB_SIZE,
    dtype="float32",
    prefixes=(128, 256),
    chunk_tokens=128,
    tier_gb=1,
    repeats=1,
    decode_tokens=42,  # SGLang logs every 40th step, and whether it ran in a graph.
    settle_s=0.05,
)


def cases(run):
    size = REHEARSAL_SIZE if run.is_rehearsal else Size()
    return {
        "ucm": partial(measure_ucm, run, size),
        **{
            f"hicache-{backend}-{layout}": partial(measure_hicache, run, size, backend, layout)
            for backend, layout in HICACHE_SETTINGS
        },
    }


def write_model(run, size):
    """The model is a config.json alone: the engine makes up its weights."""
    folder = run.ssd / "model"
    folder.mkdir(exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": size.layers,
        "hidden_size": size.hidden,
        "intermediate_size": size.intermediate,
        "vocab_size": size.vocabulary,
        "dtype": size.dtype,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 2 * size.pool_tokens,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def serve_model(run, size, case, flags=(), **options):
    flags = ["--load-format", "dummy", "--skip-tokenizer-init", *flags]
    flags += ["--chunked-prefill-size", size.chunk_tokens]
    return serving(run, case, write_model(run, size), size.pool_tokens, flags, **options)


def measure_ucm(run, size, case):
    options = {"tier_bytes": size.tier_gb * 10**9, "env": {TRAFFIC_VARIABLE: 1}}
    with serve_model(run, size, case, **options) as server:
        time_ucm(server, size, case)
        measure_decoding(run, size, server, case)


def time_ucm(server, size, case):
    for tokens in size.prefixes:
        prefix = UcmPrefix(server, size, tokens)
        sources = {
            "recompute": prefix.recompute_ms,
            "device hit": prefix.device_ms,
            "ucm from RAM": prefix.ram_ms,
            "ucm from SSD": prefix.ssd_ms,
        }
        case.save(tokens, sample_each(sources, size.repeats))


def time_peer(server, size, case, name):
    for tokens in size.prefixes:
        prefix = Prefix(server, size, tokens)
        sources = {"recompute": prefix.recompute_ms, f"{name} from RAM": prefix.ram_ms}
        case.save(tokens, sample_each(sources, size.repeats))


def measure_hicache(run, size, backend, layout, case):
    flags = ["--enable-hierarchical-cache", "--hicache-size", size.tier_gb]
    flags += ["--hicache-io-backend", backend, "--hicache-mem-layout", layout]
    plugins = ["hicache_on_cpu"] if run.is_rehearsal else []
    try:
        with serve_model(run, size, case, flags, plugins=plugins) as server:
            info = server.get("/server_info").json()
            used = f"HiCache {info['hicache_io_backend']} {info['hicache_mem_layout']}"
            case.assert_path(used, f"HiCache {backend} {layout}")
            time_peer(server, size, case, "HiCache")
    except (AssertionError, requests.RequestException) as error:
        # No ucm runs in this server, so this is a gap in the comparison and no failure of ucm.
        raise Skipped(f"HiCache did not run ({first_line(error)}): see {case.log_path}") from error


def sample_each(sources, repeats):
    """The first request to each source compiles and allocates, so it is left out."""
    counts = dict.fromkeys(sources, repeats) | {"recompute": min(repeats, MOST_RECOMPUTES)}
    return {name: [sources[name]() for _ in range(1 + counts[name])][1:] for name in sources}


class Prefix:
    """A prompt on a server. Each method puts its prefix in one place, and times a request."""

    def __init__(self, server, size, tokens):
        self.server, self.tokens = server, tokens
        self._ids, self._size = models.prompt(tokens + SUFFIX_TOKENS), size

    def recompute_ms(self):
        self.forget()
        # The flush emptied torch's allocator. A chunk of another prompt fills it again.
        self.server.time_first_token(models.prompt(min(self.tokens, self._size.chunk_tokens)))
        return self.first_token_ms(0, 0)

    def device_ms(self):
        return self.first_token_ms(self.tokens, 0)

    def ram_ms(self):
        self.server.displace()
        return self.first_token_ms(0, self.tokens)

    def forget(self):
        """A flush need not empty a peer's RAM, so the prompt changes too."""
        self.server.flush()
        self._ids = models.prompt(len(self._ids))

    def settle(self):
        """Let the copies of earlier requests end, so that none runs beside the next."""
        time.sleep(self._size.settle_s)

    def first_token_ms(self, device_tokens, external_tokens):
        self.settle()
        self.reply, elapsed_s = self.server.time_first_token(self._ids)
        found = self.reply.device_tokens, self.reply.external_tokens
        assert found == (device_tokens, external_tokens), f"the wrong hit: {self.reply.details}"
        return 1000 * elapsed_s


class UcmPrefix(Prefix):
    def ram_ms(self):
        elapsed_ms = super().ram_ms()
        assert_loaded(self.server.log, self.reply, "host", self.tokens)
        return elapsed_ms

    def ssd_ms(self):
        self.server.clear("host")
        elapsed_ms = self.first_token_ms(0, self.tokens)
        assert_loaded(self.server.log, self.reply, "disk", self.tokens)
        return elapsed_ms

    def forget(self):
        self.server.clear("host", "disk")

    def settle(self):
        super().settle()
        self.server.wait_until_written()


def measure_decoding(run, size, server, case):
    """A full batch decodes alone, and while ucm's copies keep the link full in one direction."""
    server.flush()
    prompts = [models.prompt(8) for _ in range(MAX_BATCH)]

    def tokens_per_s():
        answers, elapsed_s = server.time_generation(prompts, size.decode_tokens)
        return sum(each["meta_info"]["completion_tokens"] for each in answers) / elapsed_s

    log = server.log.from_now()
    tokens_per_s()
    assert_decodes_in_graphs(run, log)
    rates, speeds = {"alone": [], "load": [], "offload": []}, {"load": [], "offload": []}
    for _ in range(size.repeats):
        rates["alone"].append(tokens_per_s())
        for direction in speeds:
            log = server.log.from_now()
            server.set_mode(direction)
            log.wait_text(TRAFFIC_BEGAN)
            rates[direction].append(tokens_per_s())
            server.set_mode("")
            path, speed = log.wait_text(rf"{TRAFFIC_ENDED}: (\S+) (\d+)").groups()
            case.assert_path(path)
            speeds[direction].append(int(speed))
    case.save("decode_tokens_per_s", rates)
    case.save("bytes_per_s_beside_decoding", speeds)
