"""How to start vLLM's server, and how to speak to it."""

import re
import time
from collections import Counter
from http import HTTPStatus

from ucm.cli.common import Failure
from ucm.cli.engines.client import Answer, Client, Refused, ServerInfo, new_request_id, read_stream
from ucm.cli.engines.launch import CpuPlatform, Engine

MAIN_MODULE = "vllm.entrypoints.cli.main"
_RESET = "/reset_prefix_cache"
_PROMPT_TOKENS = "vllm:prompt_tokens_by_source_total"


class VllmClient(Client):
    """A reply does not say where its hit came from, so this reads vLLM's counters around it."""

    wishes_field = "kv_transfer_params"
    id_field = "request_id"

    def server_info(self) -> ServerInfo:
        with self.connection.request("GET", "/v1/models") as response:
            model = response.json()["data"][0]
            path, max_tokens = model["root"], model["max_model_len"]
        engines = self._values(_PROMPT_TOKENS, "engine")
        if not engines:
            raise Failure(
                f"{self.connection.url}/metrics does not count prompt tokens, so a hit cannot be "
                "seen. Start vLLM without --disable-log-stats."
            )
        ranks = self._values("ucm:load_bytes_total", "tp_rank")
        return ServerInfo(path, len(ranks) or None, len(engines), max_tokens)

    def has_ucm(self) -> bool:
        """A server that has had no request gets a short one, as ucm's series come with a step."""
        if not self._values(_PROMPT_TOKENS, "source").total():
            self.prefill({"prompt": [110]})
        has_metrics = self._values(_PROMPT_TOKENS, "source")
        return bool(self._values("ucm:tier_healthy", "tier") or not has_metrics)

    def require_verifiable(self) -> None:
        try:
            # The route takes only POST, so this resets nothing.
            with self.connection.request("GET", _RESET):
                pass
        except Refused as error:
            if error.status == HTTPStatus.NOT_FOUND:
                raise Failure(
                    "vLLM can flush its device cache only if it is started with "
                    "VLLM_SERVER_DEV_MODE=1. That opens routes for administrators to anyone who "
                    "reaches the port, so use it on a server that takes no outside traffic."
                ) from error

    def flush(self) -> None:
        deadline_s = time.monotonic() + self.connection.timeout_s / 2
        while time.monotonic() < deadline_s:
            with self.connection.request("POST", _RESET) as response:
                if response.json()["success"]:
                    return
            time.sleep(0.1)
        raise self._never_idle()

    def generate(
        self,
        prompt: str | list[int],
        new_tokens: int,
        *,
        dp_rank: int | None = None,
        logprobs: bool = False,
        recheck: bool = False,
    ) -> Answer:
        body = {
            "model": self.model,
            "prompt": prompt,
            "request_id": new_request_id(recheck),
            "temperature": 0,
            "max_tokens": new_tokens,
            "ignore_eos": True,
            "logprobs": 0 if logprobs else None,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = {} if dp_rank is None else {"X-data-parallel-rank": str(dp_rank)}
        before = self._values(_PROMPT_TOKENS, "source")
        started_s = time.perf_counter()
        with self.connection.request("POST", "/v1/completions", body, headers=headers) as response:
            chunks, first_token_ms = read_stream(response, started_s)
            counted = self._values(_PROMPT_TOKENS, "source") - before
            last = chunks[-1]
            if counted.total() != last["usage"]["prompt_tokens"]:
                raise Failure(
                    "Another request ran beside this one, so vLLM's counters do not tell whose "
                    "hit it was. Take the server out of the load balancer, and try again."
                )
            pieces = [choice for chunk in chunks for choice in chunk["choices"]]
            entries = [piece["logprobs"] for piece in pieces if piece.get("logprobs")]
            return Answer(
                request_id=last["id"],
                text="".join(piece["text"] for piece in pieces),
                output_ids=[token for piece in pieces for token in piece.get("token_ids") or []],
                logprobs=[value for entry in entries for value in entry["token_logprobs"]],
                prompt_tokens=counted.total(),
                device_tokens=counted["local_cache_hit"],
                external_tokens=counted["external_kv_transfer"],
                first_token_ms=first_token_ms,
            )

    def _values(self, metric: str, label: str) -> Counter[str]:
        """The metric's sum for each value of `label`."""
        pattern = rf'^{metric}{{(?:.*,)?{label}="([^"]*)".*}} (\S+)$'
        sums: Counter[str] = Counter()
        with self.connection.request("GET", "/metrics") as response:
            for name, value in re.findall(pattern, response.read().decode(), re.MULTILINE):
                sums[name] += int(float(value))
        return sums


VLLM = Engine(
    name="vllm",
    title="vLLM",
    server=("-m", MAIN_MODULE, "serve"),
    model_flag=(),
    length_flag="--max-model-len",
    ready_line="Application startup complete",
    # The first offers the route that flushes the device cache. An empty key asks for none.
    demo_variables={"VLLM_SERVER_DEV_MODE": "1", "VLLM_API_KEY": "", "VLLM_NO_USAGE_STATS": "1"},
    plugin_group="vllm.general_plugins",
    plugins_variable="VLLM_PLUGINS",
    empty_list_allows_all=False,
    cpu=CpuPlatform(
        package="ucm_vllm_cpu_platform",
        entry_points={"vllm.platform_plugins": ":activate"},
        flags={
            "enforce-eager": None,
            "compilation-config": '{"custom_ops": ["none"]}',
            "block-size": "32",
            # vLLM would size its pool to most of the RAM, which the RAM tier needs too.
            "kv-cache-memory-bytes": str(1 << 30),
            "enable-prompt-tokens-details": None,
        },
        default_variables={
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            # With any value, replicas may share a NUMA node. Any other value would forbid "nobind".
            "VLLM_CPU_SIM_MULTI_NUMA": "0",
            # A single worker then shares the scheduler's process, as it does on a GPU.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            # A forked process need not import vLLM again, which is most of its start-up.
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        },
        # This hides every GPU. vLLM would take an empty value for a GPU that is yet to be assigned.
        forced_variables={"CUDA_VISIBLE_DEVICES": "-1"},
    ),
    client=VllmClient,
)
