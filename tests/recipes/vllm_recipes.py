"""The launch commands that vLLM's recipes recommend, with those flags that bear on the KV cache."""

import json

from tests.recipes.recipe import Recipe

EXPERTS = "--enable-expert-parallel"
FP8_KV = "--kv-cache-dtype fp8"
THROUGHPUT = "--async-scheduling --no-enable-prefix-caching --max-num-batched-tokens 8192"
DEEPSEEK_V4 = f"-tp 4 {EXPERTS} {FP8_KV} --block-size 256"
KIMI_K3 = "--max-model-len 32768"
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def drafting(method, tokens):
    """For any method but MTP, `vllm_launch` makes up a draft with a window of 2,048 tokens."""
    options = {"method": method, "num_speculative_tokens": tokens}
    return f"--speculative-config '{json.dumps(options)}'"


RECIPES = [
    Recipe("DeepSeek-V3", f"-tp 8 {EXPERTS}"),
    Recipe("DeepSeek-V3", f"-dp 8 {EXPERTS}", "DP attention"),
    Recipe("DeepSeek-V3.2", f"-tp 8 {drafting('mtp', 3)}", "MTP"),
    Recipe("DeepSeek-V4-Flash", DEEPSEEK_V4),
    Recipe("DeepSeek-V4-Flash", f"{DEEPSEEK_V4} {drafting('mtp', 2)}", "MTP"),
    Recipe("Gemma 4 26B-A4B", ""),
    Recipe("GLM-5.2", f"-tp 8 {FP8_KV} --max-model-len 131072"),
    Recipe("gpt-oss-120b", "-tp 8"),
    Recipe("gpt-oss-120b", f"-tp 8 {drafting('dflash', 7)}", "DFlash"),
    Recipe("Kimi-K2.5", "-tp 8"),
    Recipe("Kimi-K2.5", "-tp 8 -dcp 8", "context parallelism"),
    Recipe("Kimi-K3", f"-tp 8 {KIMI_K3}", variables=EXPANDABLE),
    Recipe("Kimi-K3", f"-tp 8 -dcp 8 {KIMI_K3}", "context parallelism", gpus=("B200",)),
    Recipe("Kimi-K3", f"-tp 8 {KIMI_K3} {drafting('dspark', 7)}", "DSpark"),
    Recipe("Kimi-K3", f"-tp 16 --nnodes 2 {KIMI_K3}", "two hosts"),
    Recipe("Llama 3.1 70B", f"-tp 8 {THROUGHPUT} {FP8_KV}"),
    Recipe("Llama 3.1 70B", "-tp 8 --kv-cache-dtype nvfp4", "NVFP4 KV", gpus=("B200",)),
    Recipe("Llama 4 Scout", f"-tp 8 {THROUGHPUT} --max-model-len 131072"),
    Recipe("MiniMax-M2.7", "-tp 4"),
    Recipe("MiniMax-M3", "-tp 8 --block-size 128 --max-model-len 131072"),
    Recipe("Nemotron 3 Super", f"-tp 4 {FP8_KV}"),
    Recipe("Nemotron 3 Super", f"-tp 4 {FP8_KV} {drafting('mtp', 3)}", "MTP"),
    Recipe("Qwen3-235B", f"-tp 8 {EXPERTS}"),
    Recipe("Qwen3.5-397B", "-tp 8"),
    Recipe("Qwen3.5-397B", "-tp 8 --no-enable-prefix-caching", "no prefix cache"),
    Recipe("Qwen3.5-397B", f"-tp 8 --language-model-only {drafting('mtp', 3)}", "MTP"),
]
QUICK = (
    "H200",
    [
        "gpt-oss-120b with DFlash",
        "Llama 4 Scout",
        "MiniMax-M3",
        "Qwen3.5-397B with MTP",
        "Qwen3.5-397B with no prefix cache",
    ],
)
