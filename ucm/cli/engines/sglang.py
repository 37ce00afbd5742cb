"""How to start SGLang's server, and how to speak to it."""

import time
from functools import cached_property
from http import HTTPStatus
from typing import Any

from ucm.cli.common import Failure
from ucm.cli.engines.client import Answer, Client, Refused, ServerInfo, new_request_id, read_stream
from ucm.cli.engines.launch import CPU_PLUGIN, CpuPlatform, Engine


class SglangClient(Client):
    wishes_field = "custom_params"
    id_field = "rid"

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        with self.connection.request("GET", "/server_info") as response:
            info = response.json()
            if not isinstance(info, dict) or "model_path" not in info:
                raise ValueError("no model_path")
            return info

    def has_ucm(self) -> bool:
        return bool(self._arguments.get("enable_unified_cache_external_linker"))

    def server_info(self) -> ServerInfo:
        info = self._arguments
        # `internal_states` has an entry for each replica, with or without DP attention.
        replicas = max(1, info.get("dp_size") or 1, len(info.get("internal_states") or ()))
        return ServerInfo(
            info["model_path"], info.get("tp_size"), replicas, info.get("max_req_input_len")
        )

    def require_verifiable(self) -> None:
        backend = self._arguments.get("unified_cache_external_linker_backend", "dynamic")
        if backend != "dynamic":
            raise Failure(f"This server uses the external linker {backend!r}, not ucm.")
        if (mode := self._arguments.get("disaggregation_mode")) not in (None, "null"):
            raise Failure(
                f"This is a {mode} server, which takes no request on its own. "
                "Use `ucm report` on the prefill server's log instead."
            )

    def flush(self) -> None:
        route = f"/flush_cache?timeout={self.connection.timeout_s / 2}"
        try:
            with self.connection.request("POST", route, admin=True):
                pass
        except Refused as error:
            if error.status != HTTPStatus.BAD_REQUEST:
                raise
            raise self._never_idle() from error

    def generate(
        self,
        prompt: str | list[int],
        new_tokens: int,
        *,
        dp_rank: int | None = None,
        logprobs: bool = False,
        recheck: bool = False,
    ) -> Answer:
        request_id = new_request_id(recheck)
        body = {
            "text" if isinstance(prompt, str) else "input_ids": prompt,
            "rid": request_id,
            "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True},
            "routed_dp_rank": dp_rank,
            "return_logprob": logprobs,
            "stream": True,
        }
        started_s = time.perf_counter()
        with self.connection.request("POST", "/generate", body) as response:
            return _answer(request_id, *read_stream(response, started_s))


def _answer(request_id: str, chunks: list[dict[str, Any]], first_token_ms: float) -> Answer:
    meta = chunks[-1]["meta_info"]
    # Each chunk holds the whole answer so far, unless the server is set to stream increments.
    if len(chunks[-1]["output_ids"]) >= meta["completion_tokens"]:
        chunks = chunks[-1:]
    entries = [e for chunk in chunks for e in chunk["meta_info"].get("output_token_logprobs") or []]
    # SGLang 1.0 counts a linker's hit as `storage`, 0.5.23 as `host`.
    tiers = meta.get("cached_tokens_details") or {}
    external_tokens = (tiers.get("storage") or 0) + (tiers.get("host") or 0)
    return Answer(
        request_id=request_id,
        text="".join(chunk.get("text") or "" for chunk in chunks),
        output_ids=[token for chunk in chunks for token in chunk["output_ids"]],
        logprobs=[entry[0] for entry in entries],
        prompt_tokens=meta["prompt_tokens"],
        device_tokens=meta["cached_tokens"] - external_tokens,
        external_tokens=external_tokens,
        first_token_ms=first_token_ms,
    )


SGLANG = Engine(
    name="sglang",
    title="SGLang",
    server=("-m", "sglang.launch_server"),
    model_flag=("--model-path",),
    length_flag="--max-total-tokens",
    ready_line="The server is fired up and ready to roll",
    demo_variables={},
    plugin_group="sglang.srt.plugins",
    plugins_variable="SGLANG_PLUGINS",
    empty_list_allows_all=True,
    cpu=CpuPlatform(
        package="ucm_cpu_platform",
        entry_points={
            "sglang.srt.platforms": ":activate",
            "sglang.srt.plugins": ".process_setup:register",
        },
        flags={
            "device": "cpu",
            "attention-backend": "torch_native",
            "grammar-backend": "none",
            # SGLang would size the device pool to most of the RAM, which the host tier needs too.
            "max-total-tokens": "16384",
            "enable-cache-report": None,
            "sleep-on-idle": None,
        },
        default_variables={
            "GLOO_SOCKET_IFNAME": "lo",
            "SGLANG_HOST_IP": "127.0.0.1",
            # That queue's file stays in /dev/shm after the server has gone.
            "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",
            # SGLang compiles helpers at their first use, which holds a request for many seconds.
            "TORCHDYNAMO_DISABLE": "1",
        },
        # Where a GPU exists, parts of SGLang would use it whatever the platform says.
        forced_variables={"SGLANG_PLATFORM": CPU_PLUGIN, "CUDA_VISIBLE_DEVICES": ""},
    ),
    client=SglangClient,
)
