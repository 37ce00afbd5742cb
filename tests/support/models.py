"""Tiny models with seeded random weights, built once and kept under build/test-models.

Their weights are large enough for attention to be sharp: wrong KV changes the output ids.
"""

import base64
import copy
import fcntl
import hashlib
import io
import json
import os
import random
import shutil
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / "build" / "test-models"
DEVICE = os.environ.get("UCM_TEST_DEVICE", "cpu")
VOCAB_SIZE = 512
SLIDING_WINDOW = 64
MAMBA_INTERVAL = 64
ORIGINAL_LENGTH = 512
IMAGE_TOKENS = [508, 509, 510]
LORA_FLAGS = ("--enable-lora", "--max-lora-rank", "8")
LORA_FLAGS += ("--lora-target-modules", "q_proj", "k_proj", "v_proj")
LORA_FLAGS += ("--lora-backend", "torch_native") if DEVICE == "cpu" else ()

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128 if DEVICE == "cpu" else 512,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 8192,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # In float32, rounding is too small to change an output id between batch shapes.
    # GPU attention kernels take neither that nor heads narrower than 64.
    "dtype": "float32" if DEVICE == "cpu" else "float16",
}
_WINDOWS = {
    "sliding_window": SLIDING_WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": _COMMON["hidden_size"] // 8,
}
_MLA = {
    "num_key_value_heads": 8,
    "q_lora_rank": 64,
    "kv_lora_rank": 64 if DEVICE == "cpu" else 512,
    "qk_nope_head_dim": 16 if DEVICE == "cpu" else 128,
    "qk_rope_head_dim": 16 if DEVICE == "cpu" else 64,
    "v_head_dim": 16 if DEVICE == "cpu" else 128,
    "first_k_dense_replace": 4,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "n_group": 1,
    "topk_group": 1,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 2.0,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}


@dataclass(frozen=True)
class Model:
    """A checkpoint folder, and the SGLang flags it needs. Usable as a path; never write to it."""

    path: Path
    flags: tuple = ()

    def __fspath__(self):
        return str(self.path)

    def __str__(self):
        return str(self.path)

    @property
    def config(self):
        return json.loads((self.path / "config.json").read_text())

    def copy_to(self, folder):
        """The same model at another path, free to be changed."""
        shutil.copytree(self.path, folder, dirs_exist_ok=True)
        return replace(self, path=Path(folder))


def prompt(tokens, seed=None):
    """Random token ids; without a seed, ones that no server has seen."""
    generator = random.Random(uuid.uuid4().int if seed is None else seed)
    return [generator.randrange(3, VOCAB_SIZE - 16) for _ in range(tokens)]


def llama(seed=0, **config):
    """Grouped-query attention: 4 layers, 8 heads, 4 KV heads. `config` overrides config.json."""
    return Model(build("llama", seed, **config))


def agent():
    """A llama that writes only letters, which come back as the same tokens when they are sent back.

    Its chat template shows tools and calls, and thinking only since the user's last message.
    """
    template = (
        "{% for m in messages %}{{ m.role }}: "
        "{% set later = messages[loop.index0:] | map(attribute='role') | list %}"
        "{% if m.reasoning_content and 'user' not in later %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
        "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
        "{% if loop.first and tools %}{{ tools | tojson }}{% endif %}{{ '\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )

    def write(folder):
        from safetensors.torch import load_file, save_file

        shutil.copytree(llama().path, folder, dirs_exist_ok=True)
        tokenizer, weights = byte_tokenizer(), load_file(folder / "model.safetensors")
        letters = tokenizer.encode("abcdefghijklmnopqrstuvwxyz")
        weights["lm_head.weight"][sorted({*range(VOCAB_SIZE)} - {*letters})] = 0
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)

    return Model(cached("agent", [template, _COMMON], write))


def mla(seed=0, **config):
    """DeepSeek-V3: one latent for all heads, and dense feed-forward layers."""
    return Model(build("deepseek_v3", seed, **_MLA | config))


def sliding_window(seed=0, **config):
    """Granite: layers 0 and 2 see the last SLIDING_WINDOW tokens, in a pool of their own."""
    shape = {
        "sliding_window": SLIDING_WINDOW,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "attention_multiplier": 0.25,
    }
    return Model(build("granite_swa", seed, **shape | config))


def mamba(seed=0, **config):
    """Granite 4: Mamba-2 in layers 0 and 2, attention in 1 and 3.

    SGLang keeps a state at the last multiple of MAMBA_INTERVAL tokens in each prefill chunk, and
    at each multiple while decoding.
    """
    shape = {
        "layer_types": ["mamba", "attention"] * 2,
        "position_embedding_type": "rope",
        "attention_multiplier": 0.25,
        "num_local_experts": 0,
        "shared_intermediate_size": 256,
        "mamba_n_heads": 8,
        "mamba_d_head": _COMMON["hidden_size"] // 4,
        "mamba_n_groups": 2,
        "mamba_d_state": 16,
        "mamba_chunk_size": MAMBA_INTERVAL,
    }
    flags = ("--max-mamba-cache-size", "128", "--mamba-track-interval", str(MAMBA_INTERVAL))
    return Model(build("granitemoehybrid", seed, **shape | config), flags)


def long_rope(seed=0):
    """Phi-3, whose RoPE has another table for sequences of more than ORIGINAL_LENGTH tokens."""
    pairs = _COMMON["hidden_size"] // _COMMON["num_attention_heads"] // 2
    factors = {"short_factor": [1.0] * pairs, "long_factor": [8.0] * pairs}
    shape = {
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 10000.0, **factors},
        "original_max_position_embeddings": ORIGINAL_LENGTH,
    }
    return Model(build("phi3", seed, **shape))


def nemotron(seed=0, pattern="M*M*"):
    """Mamba-2 in the layers marked M. Unlike `mamba`, SGLang can run it as a pipeline."""
    shape = {
        "layers_block_type": ["mamba" if kind == "M" else "attention" for kind in pattern],
        "head_dim": _COMMON["hidden_size"] // 8,
        "mamba_num_heads": 8,
        "mamba_head_dim": _COMMON["hidden_size"] // 4,
        "n_groups": 8,  # SGLang assumes this number.
        "ssm_state_size": 16,
        "chunk_size": MAMBA_INTERVAL,
    }
    flags = ("--max-mamba-cache-size", "128", "--mamba-track-interval", str(MAMBA_INTERVAL))
    return Model(build("nemotron_h", seed, **shape), flags)


def delta_net(seed=0, **config):
    """Qwen3-Next: a gated delta net in layers 0 and 2, attention in 1 and 3, and experts."""
    shape = {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "full_attention_interval": 2,
        "head_dim": _COMMON["hidden_size"] // 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": _COMMON["hidden_size"] // 4,
        "linear_value_head_dim": _COMMON["hidden_size"] // 4,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    }
    flags = ("--max-mamba-cache-size", "128", "--mamba-track-interval", str(MAMBA_INTERVAL))
    return Model(build("qwen3_next", seed, **shape | config), flags)


def gpt_oss(seed=0, **config):
    """Windows in layers 0 and 2, a sink in every layer, and experts."""
    shape = {**_WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 2}
    return Model(build("gpt_oss", seed, **shape | config))


def gemma3(seed=0, **config):
    """Windows in layers 0 and 2, with a RoPE base of their own."""
    shape = {**_WINDOWS, "query_pre_attn_scalar": 4, "tie_word_embeddings": True}
    return Model(build("gemma3_text", seed, **shape | config))


def sparse_attention(seed=0, **config):
    """DeepSeek-V3.2: each token attends to the 48 that its index keys pick. Pages hold 64."""
    shape = {"index_topk": 48, "index_n_heads": 8, "index_head_dim": 128}
    return Model(build("deepseek_v32", seed, **_MLA | shape | config), ("--page-size", "64"))


def short_conv(seed=0, **config):
    """LFM2: a convolution's state in layers 0 and 2. SGLang runs it only with pages of 1."""
    shape = {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}
    flags = ("--page-size", "1", "--max-mamba-cache-size", "128")
    return Model(build("lfm2", seed, **shape | config), flags)


def llama_with_eagle(seed=0):
    """`llama()` with a one-layer EAGLE draft, made from `seed`, that is rarely right."""

    def write(folder):
        shutil.copytree(llama(seed + 1, num_hidden_layers=1).path, folder, dirs_exist_ok=True)
        weights = _read_weights(folder)
        draft = {
            name.removeprefix("model."): weight
            for name, weight in weights.items()
            if ".layers." in name and "input_layernorm" not in name
        }
        joined = _joining_weight(weights)
        draft |= {"fc.weight": joined, "fc.bias": joined[:, 0].clone()}
        _rewrite(folder, draft, architectures=["LlamaForCausalLMEagle"])

    draft = cached("eagle", [seed, _COMMON], write)
    return replace(llama(), flags=_speculation_flags("EAGLE", draft))


def llama_drafting_for_itself():
    """`llama()` as its own draft model: most drafts are accepted, unless its KV is wrong."""
    return replace(llama(), flags=_speculation_flags("STANDALONE", llama()))


def mla_with_mtp(seed=0):
    """DeepSeek-V3 with its multi-token-prediction layer, which SGLang runs as an EAGLE draft."""

    def write(folder):
        shutil.copytree(mla(seed, num_hidden_layers=5).path, folder, dirs_exist_ok=True)
        weights = _read_weights(folder)
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            weights[f"model.layers.4.{norm}.weight"] = weights["model.norm.weight"].clone()
        weights["model.layers.4.eh_proj.weight"] = _joining_weight(weights)
        _rewrite(folder, weights, num_hidden_layers=4, num_nextn_predict_layers=1)

    folder = cached("deepseek_v3_mtp", [seed, _COMMON, _MLA], write)
    return Model(folder, _speculation_flags("EAGLE", folder))


def delta_net_with_mtp(seed=0, **config):
    """Qwen3-Next with its multi-token-prediction layer, which is a copy of its last one."""

    def write(folder):
        shutil.copytree(delta_net(seed, **config).path, folder, dirs_exist_ok=True)
        weights, last = _read_weights(folder), "model.layers.3."
        for name in [name for name in weights if name.startswith(last)]:
            weights[name.replace(last, "mtp.layers.0.")] = weights[name].clone()
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            weights[f"mtp.{norm}.weight"] = weights["model.norm.weight"].clone()
        weights["mtp.fc.weight"] = _joining_weight(weights)
        _rewrite(folder, weights, num_nextn_predict_layers=1)

    return Model(cached("qwen3_next_mtp", [seed, _COMMON, config], write))


def _speculation_flags(algorithm, draft):
    return (
        *("--speculative-algorithm", algorithm, "--speculative-draft-model-path", str(draft)),
        *("--speculative-num-steps", "2", "--speculative-eagle-topk", "1"),
        *("--speculative-num-draft-tokens", "3"),
    )


def _joining_weight(weights):
    """A random [hidden, 2 * hidden] matrix, for a draft's embedding and hidden state."""
    hidden = _COMMON["hidden_size"]
    return weights["lm_head.weight"].repeat(2, 1)[: 2 * hidden].T.contiguous()


def _read_weights(folder):
    from safetensors.torch import load

    return load((folder / "model.safetensors").read_bytes())


def _rewrite(folder, weights, **config):
    from safetensors.torch import save_file

    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(Model(folder).config | config))


def vision(seed=0):
    """Qwen2.5-VL. A prompt holds IMAGE_TOKENS once for each entry of `image_data`."""
    text = {
        **_COMMON,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "mrope_section": [n * _COMMON["hidden_size"] // 128 for n in (2, 3, 3)],
        },
    }
    tower = {
        "depth": 1,
        "fullatt_block_indexes": [0],
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_heads": 2,
        "out_hidden_size": text["hidden_size"],
        "initializer_range": 0.1,
    }
    start, image, end = IMAGE_TOKENS
    config = {
        "text_config": text,
        "vision_config": tower,
        "vision_start_token_id": start,
        "image_token_id": image,
        "vision_end_token_id": end,
        "video_token_id": end + 1,
        "tie_word_embeddings": False,
        "initializer_range": 0.1,
        "dtype": text["dtype"],
    }

    def write(folder):
        import transformers

        _save(folder, "qwen2_5_vl", seed, config, "AutoModelForImageTextToText")
        names = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
        tokenizer = byte_tokenizer(names)
        transformers.Qwen2_5_VLProcessor(
            image_processor=transformers.Qwen2VLImageProcessor(),
            video_processor=transformers.Qwen2VLVideoProcessor(),
            tokenizer=tokenizer,
            chat_template=tokenizer.chat_template,
        ).save_pretrained(folder)

    flags = ("--mm-attention-backend", "sdpa") if DEVICE == "cpu" else ()
    return Model(cached("qwen2_5_vl", [seed, config], write), flags)


def image(seed, side=224):
    """Noise as a data URL, for `image_data`. It takes (side / 28) ** 2 tokens."""
    from PIL import Image

    png = io.BytesIO()
    pixels = random.Random(seed).randbytes(3 * side * side)
    Image.frombytes("RGB", (side, side), pixels).save(png, "PNG")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def lora(seed=0):
    """The folder of an adapter for `llama()` that changes its KV. Serve it with LORA_FLAGS."""
    hidden, rank = _COMMON["hidden_size"], 8
    widths = {"q_proj": hidden, "k_proj": hidden // 2, "v_proj": hidden // 2}
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(widths)}

    def write(folder):
        import torch
        from safetensors.torch import save_file

        generator, tensors = torch.Generator().manual_seed(seed), {}
        for layer in range(_COMMON["num_hidden_layers"]):
            for module, width in widths.items():
                name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
                for half, shape in (("A", (rank, hidden)), ("B", (width, rank))):
                    weight = 0.2 * torch.randn(shape, generator=generator)
                    tensors[f"{name}.lora_{half}.weight"] = weight
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))

    return cached("lora", [seed, hidden, config], write)


def build(model_type, seed=0, **config):
    """The folder of a tiny causal model of any type that transformers knows."""
    config = {**_COMMON, **config}
    return cached(model_type, [seed, config], lambda to: _save(to, model_type, seed, config))


def cached(name, recipe, write):
    """The folder that `write(folder)` fills, made only if none exists for `recipe`."""
    key = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:12]
    folder = CACHE / f"{name}-{key}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(CACHE / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                partial = CACHE / f"{name}.partial"
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                write(partial)
                partial.rename(folder)
    return folder


def _save(folder, model_type, seed, config, auto_class="AutoModelForCausalLM"):
    import torch
    import transformers

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(config))
        model = getattr(transformers, auto_class).from_config(config)
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # As initialised, a Mamba state fades in a few tokens.
                weight.data.uniform_(-6, -3)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def byte_tokenizer(special_tokens=()):
    """A token for each byte, so that text and chat requests work. `special_tokens` come last."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"<{number}>" for number in range(len(tokens), VOCAB_SIZE - len(special_tokens))]
    vocabulary = {token: number for number, token in enumerate([*tokens, *special_tokens])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
    )
