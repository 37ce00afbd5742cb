"""The launch commands of SGLang's cookbook, with those flags that bear on the KV cache."""

from tests.recipes.recipe import Recipe

MTP = (
    "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1 "
    "--speculative-num-draft-tokens 4"
)
NO_PREFIX_CACHE = "--disable-radix-cache"
LARGE_PAGES = {"UCM_HOST_SIZE": "3.5GiB"}  # The small RAM tier of the others holds too few.

RECIPES = [
    Recipe("DeepSeek-V3", "--tp 8"),
    Recipe("DeepSeek-V3", f"--tp 8 {MTP}", "MTP"),
    Recipe("DeepSeek-V3", f"--tp 8 --attn-dp-size 8 --ep 8 {MTP}", "DP attention"),
    Recipe("DeepSeek-V3.2", f"--tp 8 --attn-dp-size 8 {MTP}", "MTP"),
    Recipe("DeepSeek-V4-Flash", "--tp 4"),
    Recipe("DeepSeek-V4-Flash", "--tp 4 --attn-dp-size 4", "DP attention"),
    Recipe(
        "DeepSeek-V4-Flash",
        f"--tp 4 {MTP} --chunked-prefill-size 4096 --swa-full-tokens-ratio 0.1",
        "MTP",
    ),
    Recipe("Gemma 4 26B-A4B", "--tp 2"),
    Recipe("GLM-5.2", "--tp 8"),
    Recipe("GLM-5.2", f"--tp 8 {MTP} --mem-fraction-static 0.8", "MTP"),
    Recipe("gpt-oss-120b", "--tp 8"),
    Recipe("Kimi-K2.5", "--tp 8"),
    Recipe("Kimi-K2.5", "--tp 8 --dcp-size 8", "context parallelism"),
    Recipe("Kimi-K3", "--tp 8", variables=LARGE_PAGES),
    Recipe("Kimi-K3", "--tp 8 --dcp-size 8", "context parallelism", ("B200",), LARGE_PAGES),
    Recipe("Llama 3.1 70B", "--tp 8"),
    Recipe("Llama 3.1 70B", "--tp 8 --kv-cache-dtype nvfp4", "NVFP4 KV", gpus=("B200",)),
    Recipe("Llama 4 Scout", "--tp 8 --context-length 65536 --enable-multimodal"),
    Recipe("MiniMax-M2.7", "--tp 8 --ep 8"),
    Recipe("MiniMax-M3", "--tp 8"),
    Recipe("Nemotron 3 Super", "--tp 4"),
    Recipe("Nemotron 3 Super", f"--tp 4 {MTP}", "MTP"),
    Recipe("Nemotron 3 Super", f"--tp 4 {MTP} {NO_PREFIX_CACHE}", "no prefix cache"),
    Recipe("Qwen3-235B", "--tp 8 --ep 2"),
    Recipe("Qwen3.5-397B", "--tp 8"),
    Recipe(
        "Qwen3.5-397B",
        f"--tp 8 {MTP} --mamba-radix-cache-strategy extra_buffer",
        "MTP",
        variables=LARGE_PAGES,
    ),
    Recipe("Qwen3.5-397B", f"--tp 8 {NO_PREFIX_CACHE}", "no prefix cache"),
]

# What `make test` tries. SGLang plans each of these in another way than most models.
QUICK = ("B200", ["GLM-5.2 with MTP", "MiniMax-M3", "Qwen3.5-397B"])
