"""Tiny models with seeded random weights, built once and kept under build/test-models.

Their weights are large enough for attention to be sharp: wrong KV changes the output ids.
"""

import fcntl
import hashlib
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
        with open(CACHE / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                partial = CACHE / "partial"
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                write(partial)
                partial.rename(folder)
    return folder


def _save(folder, model_type, seed, config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config))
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
