"""Picks the arguments and variables of SGLang that decide the bytes of a page.

Settings that only change rounding (parallel sizes, GPU, batch shapes, GEMM kernels) are left out,
so servers that differ only in those share pages. They count when SGLang promises bit-exact results.
"""

import re
from collections.abc import Mapping
from typing import Any

from ucm.identity.ingredients import as_json, chosen, dtype_name, spell
from ucm.identity.namespace import digest
from ucm.integration.sglang.identity.sources import format_name

_ARGUMENTS = {
    "quantization": (
        "quantization", "modelopt_quant", "quantize_and_serve", "rl_quant_profile",
        "enable_w4a4_mxfp4_megamoe", "flashinfer_mxfp4_moe_precision",
        "enable_quant_communications", "deepep_dispatcher_output_dtype",
        "flashinfer_a2a_dispatch_type",
    ),
    "attention": (
        "attention_backend", "prefill_attention_backend", "decode_attention_backend",
        "prefill_kv_cache_dequant_dtype", "dsv4_attn_backend", "enable_deepseek_v4_fp4_indexer",
        "enable_fp4_indexer", "enable_dsa_fp4_indexer", "enable_flashindexer", "enable_hisparse",
        "hisparse_config", "enable_mis", "enable_encoder_swa_bounded_replay",
        "enable_decoder_swa_bounded_replay", "dllm_algorithm", "dllm_algorithm_config",
    ),
    "state": (
        "mamba_ssm_dtype", "enable_mamba_cache_stochastic_rounding",
        "enable_int8_mamba_checkpoint", "enable_linear_replayssm",
    ),
    "speculation": (
        "speculative_algorithm", "speculative_draft_model_quantization",
        "speculative_draft_kv_cache_dtype", "speculative_draft_attention_backend",
        "speculative_draft_window_size", "speculative_draft_sink_size", "enable_multi_layer_eagle",
    ),
    "multimodal": (
        "enable_multimodal", "disable_multimodal", "mm_process_config", "image_processor_backend",
        "disable_fast_image_processor", "enable_precise_embedding_interpolation",
        "enable_token_space_processor",
    ),
}  # fmt: skip
_CPU_EXPERTS = ("kt_method", "kt_num_gpu_experts", "kt_max_deferred_experts_per_token")
_ROUNDING = (
    "device", "tp_size", "attn_dp_size", "attn_cp_size", "dcp_size", "ep_size", "moe_dp_size",
    "moe_runner_backend", "moe_a2a_backend", "fp8_gemm_runner_backend", "fp4_gemm_runner_backend",
    "bf16_gemm_backend", "lora_backend", "enable_tf32_matmul", "enable_torch_compile",
    "triton_attention_split_tile_size", "rl_on_policy_target",
)  # fmt: skip
# Every other argument of SGLang's "model" group counts, also those that a later version adds.
_COUNTED_ELSEWHERE_OR_HARMLESS = re.compile(
    r"model_path|revision|load_format|dtype|kv_cache_dtype|json_model_override_args|context_length"
    r"|trust_remote_code|download_dir|model_checksum|model_loader_extra_config|model_config_parser"
    r"|disable_normalize_embedding|startup_weight_load_mode|custom_weight_loader"
    r"|delete_ckpt_after_loading|checkpoint_engine_wait_weights_before_ready|modelexpress_config"
    r"|engine_info_bootstrap_port|inkling2_tool_call_author_name_mode|quantization_param_path"
    r"|(weight_loader|remote_instance|weight_cache|decrypted)_.*|modelopt_.*_path"
)
# These formats pick other files from a folder than the default does, or convert what they read.
_SELECTIVE_FORMATS = ("pt", "mistral", "bitsandbytes", "flash_rl", "sharded_state")
_NUMERIC_VARIABLE = re.compile(
    r"(SGLANG|FLASHINFER|VIDEO)_.*(QUANT|FP[48]|INT[48]|W[48]A|BF16|FP32|DTYPE|ROPE|LAYOUT|KVCACHE"
    r"|KV_FORMAT|SKIP_SOFTMAX|SPARSE|DENSE_ATTN|TOPK_FREQ|PIXELS|RESIZE|IMAGE_PRE|_EXPERTS"
    r"|BOUNDARY_KV|EXTERNAL_M)"
)
_DIAGNOSTIC_VARIABLE = re.compile(r"_(DEBUG|LOG|TEST|TRACE)_|_(DIR|MB)$")


def from_arguments(args: Mapping[str, Any], model_group: list[str]) -> dict[str, str]:
    """`args` are the resolved server arguments. Ingredients with nothing set are left out."""
    listed = {name for names in _ARGUMENTS.values() for name in names}
    unlisted = tuple(
        name
        for name in model_group
        if name not in listed and not _COUNTED_ELSEWHERE_OR_HARMLESS.fullmatch(name)
    )
    groups = {**_ARGUMENTS, "model_options": (*unlisted, "language_model_only")}
    if args.get("kt_weight_path"):
        groups["cpu_experts"] = _CPU_EXPERTS
    if not args.get("speculative_algorithm"):
        del groups["speculation"]  # SGLang fills in the draft's defaults even without one.
    found = {group: spell(chosen(args, names)) for group, names in groups.items()}
    if format_name(args["load_format"]) in _SELECTIVE_FORMATS:
        found["load_format"] = format_name(args["load_format"])
    if args.get("forward_hooks"):
        found["forward_hooks"] = digest(as_json(args["forward_hooks"]))
    return {name: value for name, value in found.items() if value}


def changes_kv(variable: str) -> bool:
    return bool(_NUMERIC_VARIABLE.match(variable)) and not _DIAGNOSTIC_VARIABLE.search(variable)


def from_determinism(args: Mapping[str, Any]) -> dict[str, str]:
    if not (args.get("enable_deterministic_inference") or args.get("rl_on_policy_target")):
        return {}
    import sglang
    import torch

    return {
        "deterministic": spell(chosen(args, _ROUNDING)),
        "versions": f"sglang={sglang.__version__},torch={torch.__version__}",
        "gpu": torch.cuda.get_device_name() if args["device"] == "cuda" else str(args["device"]),
    }


def kv_dtype(requested: str, stored: object) -> str:
    """Some formats, such as FP4 or MXFP8, share their element type with another."""
    name = dtype_name(stored)
    plain = ("auto", "bf16", "bfloat16", name, name.replace("float8", "fp8").removesuffix("fn"))
    return name if requested in plain else f"{name}({requested})"
