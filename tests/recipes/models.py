"""The shapes of popular models: those numbers of each `config.json` that an engine needs to plan
its KV cache. Everything else is left to the engine's defaults.
"""

import json
from pathlib import Path

FULL, WINDOW, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def named(architecture, model_type):
    return {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"}


def body(layers, hidden, heads, kv_heads, mlp, vocabulary, context, **more):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        **more,
    }


def latent(query_rank=1536, key_dim=128, value_dim=128):
    """Multi-head latent attention."""
    return {
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": query_rank,
        "qk_nope_head_dim": key_dim,
        "v_head_dim": value_dim,
    }


def indexer(heads, top_k):
    return {"index_n_heads": heads, "index_head_dim": 128, "index_topk": top_k}


def routed_experts(count, width, per_token, dense_layers=0, groups=(1, 1)):
    """Experts as DeepSeek's models and their relatives name them."""
    return {
        "n_routed_experts": count,
        "moe_intermediate_size": width,
        "num_experts_per_tok": per_token,
        "first_k_dense_replace": dense_layers,
        "n_group": groups[0],
        "topk_group": groups[1],
        "n_shared_experts": 1,
        "moe_layer_freq": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }


def yarn(factor, trained=4096):
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained}
    return {"rope_scaling": scaling, "rope_theta": 10_000}


def fp8(**more):
    blocks = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return {"quantization_config": {"quant_method": "fp8", **blocks, **more}}


def four_bit_experts(kind, packing):
    weights = {"num_bits": 4, "type": kind, "strategy": "group", "group_size": 32}
    return {
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": packing,
            "config_groups": {"experts": {"targets": ["Linear"], "weights": weights}},
            "ignore": [r"re:^(?!.*\.experts).*"],
        }
    }


MTP = {"num_nextn_predict_layers": 1}
DEEPSEEK_V3 = {
    **body(61, 7168, 128, 128, 18_432, 129_280, 163_840),
    **latent(),
    **routed_experts(256, 2048, 8, dense_layers=3, groups=(8, 4)),
    **yarn(40),
    **MTP,
}
KIMI_K3_FULL_LAYERS = [*range(4, 93, 4), 93]  # counted from 1
MINIMAX_M3_SPARSE_LAYERS = [0] * 3 + [1] * 57
# M is a Mamba layer, E a layer of experts and * an attention layer.
NEMOTRON_LAYERS = "*E".join("E".join("M" * n) for n in (4, 4, 4, 5, 5, 5, 5, 4, 4)) + "E"

MODELS = {
    "DeepSeek-V3": named("DeepseekV3ForCausalLM", "deepseek_v3") | DEEPSEEK_V3 | fp8(),
    "DeepSeek-V3.2": {
        **named("DeepseekV32ForCausalLM", "deepseek_v32"),
        **DEEPSEEK_V3,
        **indexer(64, 2048),
        **fp8(scale_fmt="ue8m0"),
    },
    "DeepSeek-V4-Flash": {
        **named("DeepseekV4ForCausalLM", "deepseek_v4"),
        **body(43, 4096, 64, 1, 2048, 129_280, 1 << 20, head_dim=512),
        **routed_experts(256, 2048, 6),
        **indexer(64, 512),
        **yarn(16, trained=65_536),
        **fp8(scale_fmt="ue8m0"),
        **MTP,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
        "compress_rope_theta": 160_000,
        "sliding_window": 128,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1024,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "expert_dtype": "fp4",
        "scoring_func": "sqrtsoftplus",
        "norm_topk_prob": True,
        "swiglu_limit": 10.0,
        "num_hash_layers": 3,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
    },
    "Gemma 4 26B-A4B": {
        **named("Gemma4ForConditionalGeneration", "gemma4"),
        "text_config": {
            **body(30, 2816, 16, 8, 2112, 262_144, 262_144, head_dim=256),
            "layer_types": ([WINDOW] * 5 + [FULL]) * 5,
            "sliding_window": 1024,
            "global_head_dim": 512,
            "num_global_key_value_heads": 2,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "use_bidirectional_attention": "vision",
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
        },
        "vision_config": {"hidden_size": 1152, "num_attention_heads": 16, "head_dim": 72},
    },
    "GLM-5.2": {
        **named("GlmMoeDsaForCausalLM", "glm_moe_dsa"),
        **body(78, 6144, 64, 64, 12_288, 154_880, 1 << 20),
        **latent(query_rank=2048, key_dim=192, value_dim=256),
        **routed_experts(256, 2048, 8, dense_layers=3),
        **indexer(32, 2048),
        **fp8(),
        **MTP,
        # After the first three layers, only one in four has an indexer of its own.
        "index_topk_freq": 4,
        "index_skip_topk_offset": 3,
        "index_share_for_mtp_iteration": True,
    },
    "gpt-oss-120b": {
        **named("GptOssForCausalLM", "gpt_oss"),
        **body(36, 2880, 64, 8, 2880, 201_088, 131_072, head_dim=64),
        "layer_types": [WINDOW, FULL] * 18,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "Kimi-K2.5": {
        **named("KimiK25ForConditionalGeneration", "kimi_k25"),
        "text_config": {
            **named("DeepseekV3ForCausalLM", "kimi_k2"),
            **body(61, 7168, 64, 64, 18_432, 163_840, 262_144),
            **latent(),
            **routed_experts(384, 2048, 8, dense_layers=1),
            **yarn(64),
            **four_bit_experts("int", "pack-quantized"),
        },
        "vision_config": {"text_hidden_size": 7168},
    },
    "Kimi-K3": {
        **named("KimiK3ForConditionalGeneration", "kimi_k3"),
        "text_config": {
            **named("KimiLinearForCausalLM", "kimi_linear"),
            **body(93, 7168, 96, 96, 33_792, 163_840, 1 << 20, hidden_act="situ"),
            **latent(),
            **four_bit_experts("float", "mxfp4-pack-quantized"),
            "linear_attn_config": {
                "full_attn_layers": KIMI_K3_FULL_LAYERS,
                "kda_layers": [n for n in range(1, 94) if n not in KIMI_K3_FULL_LAYERS],
                "num_heads": 96,
                "head_dim": 128,
                "short_conv_kernel_size": 4,
                "use_full_rank_gate": True,
                "gate_lower_bound": -5.0,
            },
            "mla_use_nope": True,
            "mla_use_output_gate": True,
            "attn_res_block_size": 12,
            "activation_situ_beta": 4.0,
            "activation_situ_linear_beta": 25.0,
            "first_k_dense_replace": 1,
            "num_experts": 896,
            "num_experts_per_token": 16,
            "num_shared_experts": 2,
            "moe_intermediate_size": 3072,
            "routed_expert_hidden_size": 3584,
            "latent_moe_use_norm": True,
        },
        "vision_config": {"text_hidden_size": 7168},
    },
    "Llama 3.1 70B": {
        **named("LlamaForCausalLM", "llama"),
        **body(80, 8192, 64, 8, 28_672, 128_256, 131_072),
    },
    "Llama 4 Scout": {
        **named("Llama4ForConditionalGeneration", "llama4"),
        "text_config": {
            **body(48, 5120, 40, 8, 8192, 202_048, 10 << 20, head_dim=128),
            "attention_chunk_size": 8192,
            "num_local_experts": 16,
        },
    },
    "MiniMax-M2.7": {
        **named("MiniMaxM2ForCausalLM", "minimax_m2"),
        **body(62, 3072, 48, 8, 1536, 200_064, 204_800, head_dim=128),
        **fp8(),
        "rotary_dim": 64,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "MiniMax-M3": {
        **named("MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl"),
        "text_config": {
            "architectures": ["MiniMaxM3SparseForCausalLM"],
            **body(60, 6144, 64, 4, 3072, 200_064, 1 << 20, head_dim=128, hidden_act="swigluoai"),
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "moe_layer_freq": MINIMAX_M3_SPARSE_LAYERS,
            "sparse_attention_config": {
                "use_sparse_attention": True,
                "sparse_attention_freq": MINIMAX_M3_SPARSE_LAYERS,
                "sparse_disable_index_value": MINIMAX_M3_SPARSE_LAYERS,
                "sparse_index_dim": 128,
                "sparse_num_index_heads": 4,
                "sparse_block_size": 128,
                "sparse_topk_blocks": 16,
                "sparse_init_block": 0,
                "sparse_local_block": 1,
                "sparse_score_type": "max",
            },
        },
        "vision_config": {"hidden_size": 1280, "num_attention_heads": 16},
    },
    "Nemotron 3 Super": {
        **named("NemotronHForCausalLM", "nemotron_h"),
        **body(88, 4096, 32, 2, 2688, 131_072, 262_144, head_dim=128),
        **routed_experts(512, 2688, 22),
        **MTP,
        "hybrid_override_pattern": NEMOTRON_LAYERS,
        "mtp_hybrid_override_pattern": "*E",
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "chunk_size": 128,
        "mamba_ssm_cache_dtype": "float32",
        "moe_latent_size": 1024,
        "moe_shared_expert_intermediate_size": 5376,
    },
    "Qwen3-235B": {
        **named("Qwen3MoeForCausalLM", "qwen3_moe"),
        **body(94, 4096, 64, 4, 12_288, 151_936, 40_960, head_dim=128),
        **fp8(),
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
    },
    "Qwen3.5-397B": {
        **named("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"),
        "text_config": {
            **body(60, 4096, 32, 2, 1024, 248_320, 262_144, head_dim=256),
            "layer_types": ([LINEAR] * 3 + [FULL]) * 15,
            "full_attention_interval": 4,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 64,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "mamba_ssm_dtype": "float32",
            "mtp_num_hidden_layers": 1,
            "num_experts": 512,
            "num_experts_per_tok": 10,
            "moe_intermediate_size": 1024,
            "shared_expert_intermediate_size": 1024,
        },
        "vision_config": {"out_hidden_size": 4096},
    },
}


def write(config, folder):
    """Makes `folder` a checkpoint without weights, and returns it."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
